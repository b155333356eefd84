package main

import (
	"os"
	"runtime"
	"runtime/debug"
)

const (
	// Most of a large heap is a block store or open streams, which would otherwise take twice their size.
	garbagePercent = 40
	// heapFloor keeps the collector from running many times a second while the heap is small, which shows in the
	// tail of TTFT. It is never written to, so it takes no memory itself.
	heapFloor = 128 << 20
)

// withTunedHeap is for the whole of a command. GOGC overrides it.
func withTunedHeap(run func() error) error {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(garbagePercent)
		defer runtime.KeepAlive(make([]byte, heapFloor))
	}
	return run()
}
