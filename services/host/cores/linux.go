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

// allowed returns the CPUs in this process's affinity mask.
func allowed() List {
	var set unix.CPUSet
	if err := unix.SchedGetaffinity(0, &set); err != nil {
		return firstN(runtime.NumCPU())
	}
	return slices.DeleteFunc(firstN(maxIndex+1), func(cpu int) bool { return !set.IsSet(cpu) })
}

// siblingsOf returns the hyperthreads of a CPU's physical core, or nil if the kernel does not say.
func siblingsOf(cpu int) (siblings List) {
	text, err := os.ReadFile(fmt.Sprintf("/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu))
	if err == nil {
		err = siblings.UnmarshalText(text)
	}
	if err != nil {
		return nil
	}
	return siblings
}

// Pin restricts every present and future thread of this process to cpus.
func Pin(cpus List) error {
	var set unix.CPUSet
	usable := allowed()
	for _, cpu := range cpus {
		if !slices.Contains(usable, cpu) {
			return fmt.Errorf("this process may use cores %s, not %d", usable, cpu)
		}
		set.Set(cpu)
	}
	// Affinity is set per thread, and a thread that is not pinned yet may start another meanwhile. So make several passes.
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
