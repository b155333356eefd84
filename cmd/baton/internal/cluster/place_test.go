package cluster

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/baton/baton/services/host/cores"
	"github.com/baton/baton/services/testkit"
)

// machine has two hardware threads on each core: core n has the CPUs n and n+100.
func machine(physical, gpus int) Machine {
	return Machine{GPUs: gpus, CanPin: true, Cores: func(chosen cores.List) (grouped []cores.List) {
		for core := range physical {
			excluded := func(cpu int) bool { return chosen != nil && !slices.Contains(chosen, cpu) }
			threads := slices.DeleteFunc(cores.List{core, core + 100}, excluded)
			if len(threads) > 0 {
				grouped = append(grouped, threads)
			}
		}
		return grouped
	}}
}

func TestPlacements(t *testing.T) {
	one := Role{Count: 1}
	for name, c := range map[string]struct {
		machine         Machine
		prefill, decode Role
		want, note      string
	}{
		"an odd core goes to prefill": {machine(3, 0), one, one, "2 on 0-1,100-101 []; 1 on 2,102 []", ""},
		"colocated takes all":         {machine(2, 0), Role{}, one, "2 on 0-1,100-101 []", ""},
		"chosen cores are left alone": {machine(3, 0), one, Role{Count: 1, Cores: cores.List{0}}, "2 on 1-2,101-102 []; 1 on 0 []", ""},
		"more threads than a share":   {machine(2, 0), Role{Count: 1, Threads: 2}, one, "2 on  []; 1 on 1,101 []", "3 threads share 2 cores"},
		"a GPU each":                  {machine(2, 2), one, one, "1 on  [0]; 1 on  [1]", ""},
		"chosen GPUs are left alone":  {machine(2, 4), Role{Count: 1, GPUs: []int{3, 1}}, one, "1 on  [3 1]; 1 on  [0 2]", ""},
		"decode on the CPU":           {machine(2, 1), one, Role{Count: 1, GPUs: []int{}}, "1 on  [0]; 1 on 1,101 []", ""},
		"one GPU for both":            {machine(2, 1), one, one, "1 on  [0]; 1 on  [0]", "share a GPU"},
	} {
		placements, notes := Place(c.machine, c.prefill, c.decode)
		var got []string
		for _, p := range placements {
			got = append(got, fmt.Sprintf("%d on %s %d", p.Threads, p.Cores, p.GPUs))
			if (p.GPUShare == 0.5) != (c.note == "share a GPU") {
				t.Errorf("%s: a worker counts on %g of its GPUs", name, p.GPUShare)
			}
		}
		said := strings.Join(notes, "")
		if strings.Join(got, "; ") != c.want || !strings.Contains(said, c.note) || (said == "") != (c.note == "") {
			t.Errorf("%s: got %q with %q", name, got, notes)
		}
	}
}

func TestNothingIsSharedWithoutANote(t *testing.T) {
	testkit.Property(t, func(t *rapid.T) {
		physical, gpus := rapid.IntRange(1, 12).Draw(t, "cores"), rapid.IntRange(0, 8).Draw(t, "GPUs")
		prefills, decodes := rapid.IntRange(0, 4).Draw(t, "prefill"), rapid.IntRange(1, 4).Draw(t, "decode")
		placements, notes := Place(machine(physical, gpus), Role{Count: prefills}, Role{Count: decodes})
		var used []int
		for _, p := range placements {
			used = slices.Concat(used, p.Cores, p.GPUs)
			if p.Threads < 1 || len(p.Cores)+len(p.GPUs) == 0 {
				t.Fatalf("a worker got %+v", p)
			}
		}
		shared := len(slices.Compact(slices.Sorted(slices.Values(used)))) < len(used)
		enough := gpus >= len(placements) || gpus == 0 && physical >= len(placements)
		if shared == enough || shared != (len(notes) > 0) {
			t.Fatalf("got %+v with %q", placements, notes)
		}
	})
}

func TestWorkersOnOneDeviceBecomePartners(t *testing.T) {
	prefill, decode := Role{Name: "prefill", Count: 1}, Role{Name: "decode", Count: 1}
	with := func(r Role, change func(*Role)) Role {
		change(&r)
		return r
	}
	for name, c := range map[string]struct {
		gpus            int
		prefill, decode Role
		partners        bool
	}{
		"the CPU":           {0, prefill, decode, true},
		"one GPU":           {1, prefill, decode, true},
		"a GPU each":        {2, prefill, decode, false},
		"chosen cores":      {0, with(prefill, func(r *Role) { r.Cores = cores.List{0} }), decode, false},
		"decode on the CPU": {1, prefill, with(decode, func(r *Role) { r.GPUs = []int{} }), false},
	} {
		m := machine(2, c.gpus)
		m.Pairs = true
		placements, notes := Place(m, c.prefill, c.decode)
		p, d := placements[0], placements[1]
		if (p.Partner == d.ID && d.Partner == p.ID) != c.partners {
			t.Errorf("%s: got %+v", name, placements)
		}
		if c.partners && (p.Threads != 2 || d.Threads != 2 || d.GPUShare != 1 || len(notes) > 0) {
			t.Errorf("%s: partners do not have the whole device: %+v, %q", name, placements, notes)
		}
	}
}
