//go:build linux

package cores

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"
)

// CanPin reports whether this system lets a process choose its cores.
const CanPin = true

func allowed() List {
	var set unix.CPUSet
	if unix.SchedGetaffinity(0, &set) != nil {
		return numbered(runtime.NumCPU())
	}
	return slices.DeleteFunc(numbered(maxIndex+1), func(cpu int) bool { return !set.IsSet(cpu) })
}

func siblingsOf(cpu int) (siblings List) {
	text, err := os.ReadFile(fmt.Sprintf("/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu))
	if err != nil || siblings.UnmarshalText(text) != nil {
		return nil
	}
	return siblings
}

// Pin keeps every thread of this process, present and future, on cpus.
func Pin(cpus List) error {
	var set unix.CPUSet
	usable := allowed()
	for _, cpu := range cpus {
		if !slices.Contains(usable, cpu) {
			return fmt.Errorf("this process may use cores %s, not %d", usable, cpu)
		}
		set.Set(cpu)
	}
	// A thread that is not pinned yet may start another meanwhile, so go round again.
	for range 3 {
		threads, err := os.ReadDir("/proc/self/task")
		if err != nil {
			return fmt.Errorf("pin to cores %s: %w", cpus, err)
		}
		for _, thread := range threads {
			id, _ := strconv.Atoi(thread.Name())
			if err := unix.SchedSetaffinity(id, &set); err != nil && !errors.Is(err, unix.ESRCH) {
				return fmt.Errorf("pin to cores %s: %w", cpus, err)
			}
		}
	}
	return nil
}
