package main

import (
	"os"
	"runtime"
	"runtime/debug"
)

const (
	// garbagePercent is GOGC. Most of a large heap is the block store or open streams, which at Go's default of 100
	// would take twice their size.
	garbagePercent = 40
	// heapFloor keeps the collector from running many times a second while the heap is small, which shows in the
	// tail of TTFT. This ballast is never written to, so it takes no physical memory.
	heapFloor = 128 << 20
)

// withTunedHeap runs a command with the garbage collector tuned for serving, unless the user has set GOGC.
func withTunedHeap(run func() error) error {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(garbagePercent)
		defer runtime.KeepAlive(make([]byte, heapFloor))
	}
	return run()
}
