package cores

import (
	"runtime"
	"sync"
	"sync/atomic"
)

// yielded is the number of processors that the Go runtime had before YieldTo took them, or 0.
var yielded atomic.Int64

// YieldTo keeps Go's scheduler out of the way of so many compute threads, if they leave it no CPU.
//
// While a second processor is idle, the runtime polls a long C call dozens of times, and
// each poll stops a compute thread. With one, it takes the processor back at once and sleeps.
func YieldTo(threads int) {
	if cpus := len(allowed()); threads >= cpus {
		yielded.Store(int64(min(cpus, runtime.GOMAXPROCS(1))))
	}
}

// Parallel calls work for each number below count, on all the CPUs of this process, and returns when all calls have.
// It is for the time between two engine calls, when the compute threads that YieldTo made room for are idle.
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
