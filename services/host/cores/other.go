//go:build !linux

package cores

import (
	"errors"
	"runtime"
)

// CanPin reports whether this system lets a process choose its cores.
const CanPin = false

func allowed() List { return firstN(runtime.NumCPU()) }

func siblingsOf(int) List { return nil }

// Pin always fails on this system.
func Pin(List) error {
	return errors.New("only Linux pins a process to cores; set the number of threads instead")
}
