package cluster

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/baton/baton/services/host/cores"
)

// Machine is what there is to share.
type Machine struct {
	// Cores groups CPUs into physical cores; without a list, all of them.
	Cores  func(cores.List) []cores.List
	GPUs   int
	CanPin bool
}

// Role is the workers of one role, and whatever the user has chosen for them.
type Role struct {
	Name    string
	Count   int
	Threads int
	Cores   cores.List // nil leaves the choice open
	GPUs    []int      // nil leaves the choice open
}

// Placement is one worker's part of the machine.
type Placement struct {
	ID, Role string
	Threads  int
	Cores    cores.List // empty if it is not pinned
	GPUs     []int
	GPUShare float64
}

// Place gives each worker GPUs and cores of its own as far as there are enough.
// The notes say where there were not.
func Place(machine Machine, roles ...Role) (placements []Placement, notes []string) {
	roles = slices.DeleteFunc(slices.Clone(roles), func(r Role) bool { return r.Count == 0 })
	allGPUs := make([][]int, machine.GPUs)
	for i := range allGPUs {
		allGPUs[i] = []int{i}
	}
	gpus := deal(roles, allGPUs, func(r Role) ([][]int, bool) { return slices.Collect(slices.Chunk(r.GPUs, 1)), r.GPUs != nil })
	cpus := deal(roles, machine.Cores(nil), func(r Role) ([]cores.List, bool) { return machine.Cores(r.Cores), r.Cores != nil })

	onCPU := 0
	for _, role := range roles {
		for i := range role.Count {
			index := len(placements)
			p := Placement{ID: fmt.Sprintf("%s-%d", role.Name, i), Role: role.Name, GPUs: slices.Concat(gpus[index]...)}
			p.Threads = cmp.Or(role.Threads, len(cpus[index]))
			// A worker on a GPU needs little CPU, and one with more threads than its share needs the others' cores.
			if role.Cores != nil || machine.CanPin && len(p.GPUs) == 0 && p.Threads <= len(cpus[index]) {
				p.Cores = slices.Sorted(slices.Values(slices.Concat(cpus[index]...)))
			}
			if len(p.GPUs) == 0 {
				onCPU += p.Threads
			}
			placements = append(placements, p)
		}
	}

	if shareGPUs(placements) {
		notes = append(notes, "Some workers share a GPU, so prefill will slow decode; a split pays with a GPU for each.")
	}
	if available := len(machine.Cores(nil)); onCPU > available {
		notes = append(notes, fmt.Sprintf("The workers' %d threads share %d cores, so they will slow each other.", onCPU, available))
	}
	return placements, notes
}

// deal gives each role's workers the things chosen for it, and divides the rest among the other workers.
func deal[Thing ~[]int](roles []Role, all []Thing, chosen func(Role) ([]Thing, bool)) (shares [][]Thing) {
	rest, open := slices.Clone(all), 0
	for _, role := range roles {
		if things, ok := chosen(role); ok {
			taken := slices.Concat(things...)
			rest = slices.DeleteFunc(rest, func(t Thing) bool {
				return slices.ContainsFunc(t, func(i int) bool { return slices.Contains(taken, i) })
			})
		} else {
			open += role.Count
		}
	}
	if len(rest) == 0 {
		rest = all
	}
	restShares := divide(rest, open)
	for _, role := range roles {
		if things, ok := chosen(role); ok {
			shares = append(shares, divide(things, role.Count)...)
		} else {
			shares, restShares = append(shares, restShares[:role.Count]...), restShares[role.Count:]
		}
	}
	return shares
}

// divide deals things out in runs, which are disjoint if there are enough; otherwise workers take turns.
// What is left over goes to the earlier workers, since prefill gains most from it.
func divide[Thing any](things []Thing, workers int) [][]Thing {
	shares := make([][]Thing, workers)
	next := 0
	for worker := range shares {
		size := len(things) / workers
		if worker < len(things)%workers || size == 0 && len(things) > 0 {
			size++
		}
		for range size {
			shares[worker] = append(shares[worker], things[next%len(things)])
			next++
		}
	}
	return shares
}

func shareGPUs(placements []Placement) (shared bool) {
	users := map[int]int{}
	for _, p := range placements {
		for _, gpu := range p.GPUs {
			users[gpu]++
		}
	}
	for i, p := range placements {
		most := 1
		for _, gpu := range p.GPUs {
			most = max(most, users[gpu])
		}
		placements[i].GPUShare = 1 / float64(most)
		shared = shared || most > 1
	}
	return shared
}
