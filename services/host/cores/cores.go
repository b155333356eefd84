// Package cores finds the CPU cores that this process may use, pins the process to some of them,
// and keeps Go's scheduler from disturbing the engine's compute threads.
package cores

import (
	"fmt"
	"runtime"
	"slices"
	"strconv"
	"strings"
)

// maxIndex is the highest CPU number that the kernel's usual affinity mask holds.
const maxIndex = 1023

// List is a list of CPU or GPU numbers. Its text form is like "0-3,8".
type List []int

// UnmarshalText parses the text form. It keeps the given order, and refuses a number that appears twice.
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
		parts = append(parts, part)
		start = end
	}
	return strings.Join(parts, ",")
}

// Physical groups logical CPUs by physical core, because two hyperthreads of one core multiply matrices no faster than one.
// Given nil, it groups all CPUs that this process may use, and returns no more cores than the container's CPU quota.
func Physical(cpus List) []List {
	limit := len(cpus)
	if cpus == nil {
		cpus = allowed()
		limit = runtime.GOMAXPROCS(0)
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

// firstN returns the numbers from 0 to count-1.
func firstN(count int) List {
	list := make(List, count)
	for i := range list {
		list[i] = i
	}
	return list
}
