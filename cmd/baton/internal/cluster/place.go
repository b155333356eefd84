package cluster

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/baton/baton/services/host/cores"
)

// Machine is the cores and GPUs that the workers share.
type Machine struct {
	// Cores groups logical CPUs into physical cores. Given nil, it takes all of the machine's CPUs.
	Cores  func(cores.List) []cores.List
	GPUs   int
	CanPin bool
	// Pairs is set if each model has one prefill and one decode worker, which can then share a process.
	Pairs bool
}

// Role is the workers of one role, and whatever the user has chosen for them.
type Role struct {
	Name    string
	Count   int
	Threads int
	Cores   cores.List // nil leaves the choice to Place
	GPUs    []int      // nil leaves the choice to Place
}

// Placement is one worker's part of the machine.
type Placement struct {
	ID, Role string
	Threads  int
	Cores    cores.List // empty if the worker is not pinned
	GPUs     []int
	// GPUShare is the fraction of its GPUs' memory that the worker's process may use.
	GPUShare float64
	// Partner is the id of the worker that shares this one's process, if there is one. Both then have the same cores and GPUs.
	Partner string
}

// Place gives each worker GPUs and cores of its own as far as there are enough.
// A model's prefill and decode worker become partners if they would be on one device.
// The notes, which are for the user, say what has to be shared.
func Place(machine Machine, roles ...Role) (placements []Placement, notes []string) {
	roles = slices.DeleteFunc(slices.Clone(roles), func(r Role) bool { return r.Count == 0 })
	allGPUs := make([][]int, machine.GPUs)
	for i := range allGPUs {
		allGPUs[i] = []int{i}
	}
	gpus := assign(roles, allGPUs, func(r Role) ([][]int, bool) { return slices.Collect(slices.Chunk(r.GPUs, 1)), r.GPUs != nil })
	cpus := assign(roles, machine.Cores(nil), func(r Role) ([]cores.List, bool) { return machine.Cores(r.Cores), r.Cores != nil })

	partners := map[int]int{}
	if machine.Pairs && len(roles) == 2 && roles[0].Cores == nil && roles[1].Cores == nil {
		partners = pairUp(gpus, cpus)
	}

	for _, role := range roles {
		for i := range role.Count {
			index := len(placements)
			p := Placement{ID: fmt.Sprintf("%s-%d", role.Name, i), Role: role.Name, GPUs: slices.Concat(gpus[index]...)}
			p.Threads = cmp.Or(role.Threads, len(cpus[index]))
			// A worker on a GPU needs little CPU, and a worker with more threads than its share needs the others' cores.
			pinningHelps := machine.CanPin && len(p.GPUs) == 0 && p.Threads <= len(cpus[index])
			if role.Cores != nil || pinningHelps {
				p.Cores = slices.Sorted(slices.Values(slices.Concat(cpus[index]...)))
			}
			placements = append(placements, p)
		}
	}
	onCPU := 0
	for i, p := range placements {
		partner, paired := partners[i]
		if paired {
			placements[i].Partner = placements[partner].ID
		}
		// Partners take turns, so their threads count once.
		if len(p.GPUs) == 0 && (!paired || partner < i) {
			onCPU += p.Threads
		}
	}

	shared := setGPUShares(placements)
	if shared {
		notes = append(notes, "Some workers share a GPU, so prefill will slow decode; a split pays with a GPU for each.")
	}
	if available := len(machine.Cores(nil)); onCPU > available {
		notes = append(notes, fmt.Sprintf("The workers' %d threads share %d cores, so they will slow each other.", onCPU, available))
	}
	return placements, notes
}

// pairUp finds the models whose two workers have the same single GPU or none, and gives each such worker its partner's cores too.
// The shares are those of all prefill workers, and then those of all decode workers. The result maps each partner's index to the other's.
func pairUp(gpus [][][]int, cpus [][]cores.List) (partners map[int]int) {
	partners = map[int]int{}
	models := len(gpus) / 2
	for prefill := range models {
		decode := prefill + models
		if len(gpus[prefill]) > 1 || !slices.EqualFunc(gpus[prefill], gpus[decode], slices.Equal) {
			continue
		}
		partners[prefill] = decode
		partners[decode] = prefill
		both := slices.Concat(cpus[prefill], cpus[decode])
		slices.SortFunc(both, slices.Compare)
		cpus[prefill] = slices.CompactFunc(both, slices.Equal)
		cpus[decode] = cpus[prefill]
	}
	return partners
}

// assign returns each worker's share of the units, which are GPUs or physical cores, each given as a list of indexes.
// The units that the user has chosen for a role are divided among that role's workers, and the rest among all other workers.
func assign[Unit ~[]int](roles []Role, all []Unit, chosen func(Role) ([]Unit, bool)) (shares [][]Unit) {
	rest := slices.Clone(all)
	otherWorkers := 0
	for _, role := range roles {
		if units, ok := chosen(role); ok {
			taken := slices.Concat(units...)
			rest = slices.DeleteFunc(rest, func(u Unit) bool {
				return slices.ContainsFunc(u, func(i int) bool { return slices.Contains(taken, i) })
			})
		} else {
			otherWorkers += role.Count
		}
	}
	if len(rest) == 0 {
		rest = all
	}
	restShares := divide(rest, otherWorkers)
	for _, role := range roles {
		if units, ok := chosen(role); ok {
			shares = append(shares, divide(units, role.Count)...)
		} else {
			shares = append(shares, restShares[:role.Count]...)
			restShares = restShares[role.Count:]
		}
	}
	return shares
}

// divide gives each worker a contiguous run of units. With fewer units than workers, it assigns them round-robin.
// The remainder goes to the first workers, which are prefill workers and gain most from more compute.
func divide[Unit any](units []Unit, workers int) [][]Unit {
	shares := make([][]Unit, workers)
	next := 0
	for worker := range shares {
		size := len(units) / workers
		if worker < len(units)%workers || size == 0 && len(units) > 0 {
			size++
		}
		for range size {
			shares[worker] = append(shares[worker], units[next%len(units)])
			next++
		}
	}
	return shares
}

// setGPUShares sets each worker's GPUShare by the most crowded of its GPUs, and reports whether any GPU is shared.
func setGPUShares(placements []Placement) (shared bool) {
	// Each of two partners counts as half a process.
	processes := map[int]float64{}
	for _, p := range placements {
		for _, gpu := range p.GPUs {
			processes[gpu]++
			if p.Partner != "" {
				processes[gpu] -= 0.5
			}
		}
	}
	for i, p := range placements {
		most := 1.0
		for _, gpu := range p.GPUs {
			most = max(most, processes[gpu])
		}
		placements[i].GPUShare = 1 / most
		shared = shared || most > 1
	}
	return shared
}
