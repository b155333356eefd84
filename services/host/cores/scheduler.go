package cores

import (
	"runtime"
	"sync"
	"sync/atomic"
)

// yielded is the number of processors that YieldTo took from the Go runtime and Parallel may use, or 0 if it took none.
var yielded atomic.Int64

// YieldTo sets GOMAXPROCS to 1 if the engine's compute threads occupy all of this process's CPUs.
//
// While the Go runtime has a second, idle processor, its monitor polls a long C call dozens of times, and each poll
// preempts a compute thread. With a single processor, the monitor retakes it from the C call at once and goes to sleep.
func YieldTo(threads int) {
	if cpus := len(allowed()); threads >= cpus {
		previous := runtime.GOMAXPROCS(1)
		yielded.Store(int64(min(cpus, previous)))
	}
}

// Parallel calls work for each i from 0 to count-1, on all CPUs of this process, and waits for the calls to return.
// Use it between two engine calls, when the compute threads are idle: it undoes YieldTo while it runs.
func Parallel(count int, work func(i int)) {
	processors := max(runtime.GOMAXPROCS(0), int(yielded.Load()))
	helpers := min(count, processors) - 1
	if helpers > 0 && yielded.Load() > 1 {
		runtime.GOMAXPROCS(processors)
		defer runtime.GOMAXPROCS(1)
	}
	var next atomic.Int64
	takeWork := func() {
		for i := next.Add(1) - 1; i < int64(count); i = next.Add(1) - 1 {
			work(int(i))
		}
	}
	var running sync.WaitGroup
	for range helpers {
		running.Go(takeWork)
	}
	takeWork()
	running.Wait()
}
