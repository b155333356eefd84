// Package cores finds the CPU cores that this process may use, and keeps it to some of them.
package cores

import (
	"fmt"
	"runtime"
	"slices"
	"strconv"
	"strings"
)

// maxIndex is the size of the kernel's usual CPU mask.
const maxIndex = 1023

// List is the numbers of CPUs or GPUs, written as in "0-3,8".
type List []int

// UnmarshalText keeps the order given, and refuses a number that comes twice.
func (l *List) UnmarshalText(text []byte) error {
	*l = nil
	for part := range strings.SplitSeq(string(text), ",") {
		from, to, isRange := strings.Cut(part, "-")
		if !isRange {
			to = from
		}
		first, firstErr := strconv.Atoi(strings.TrimSpace(from))
		last, lastErr := strconv.Atoi(strings.TrimSpace(to))
		if firstErr != nil || lastErr != nil || last < first || last > maxIndex {
			return fmt.Errorf("%q is not a list of numbers such as 0-3,8", text)
		}
		for i := first; i <= last; i++ {
			if slices.Contains(*l, i) {
				return fmt.Errorf("%q names %d twice", text, i)
			}
			*l = append(*l, i)
		}
	}
	return nil
}

func (l List) String() string {
	var parts []string
	for start := 0; start < len(l); {
		end := start + 1
		for end < len(l) && l[end] == l[end-1]+1 {
			end++
		}
		part := strconv.Itoa(l[start])
		if end-start > 1 {
			part += "-" + strconv.Itoa(l[end-1])
		}
		parts, start = append(parts, part), end
	}
	return strings.Join(parts, ",")
}

// Physical groups CPUs into cores. Two threads of one core are no faster than one at matrix products.
// Without a list, it takes all that this process may use, up to its container's quota.
func Physical(cpus List) []List {
	limit := len(cpus)
	if cpus == nil {
		cpus, limit = allowed(), runtime.GOMAXPROCS(0)
	}
	var cores []List
	for _, cpu := range cpus {
		siblings := siblingsOf(cpu)
		if i := slices.IndexFunc(cores, func(core List) bool { return slices.Contains(siblings, core[0]) }); i >= 0 {
			cores[i] = append(cores[i], cpu)
		} else {
			cores = append(cores, List{cpu})
		}
	}
	return cores[:min(len(cores), limit)]
}

func numbered(count int) List {
	list := make(List, count)
	for i := range list {
		list[i] = i
	}
	return list
}
