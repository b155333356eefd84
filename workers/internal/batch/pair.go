package batch

import (
	"time"

	"github.com/baton/baton/services/policy/sched"
)

// RunPair is Run for a prefill and a decode worker that share a device. It returns when both have stopped.
//
// One goroutine makes both engines' calls, so that they never compete, and on a CPU use the same pool of threads.
// The prefill worker goes first, and the decode worker runs inside its pauses. sched/device.go says what it does there.
func RunPair(prefill, decode *Worker) {
	prefill.engine.OnPause(func(next float64) {
		if prefill.ctx.Err() == nil {
			runInPause(decode, &sched.Pause{Began: time.Now(), Next: next, Priority: prefill.queue.Priority()})
		}
	})
	// A step comes early by half a part on average, so a chunk is sized for several parts to fit between two steps.
	const partsInGap = 6
	gapsInChunk := max(1, float64(prefill.engine.Info().Pauses)/partsInGap)
	for prefill.ctx.Err() == nil && decode.ctx.Err() == nil {
		prefill.queue.SetChunkTime(gapsInChunk * decode.queue.TimeBetweenSteps())
		if !prefill.perform() && !decode.perform() {
			decode.idle(prefill)
		}
	}

	// Each worker drains in its own time.
	stopped, remaining := prefill, decode
	if decode.ctx.Err() != nil {
		stopped, remaining = decode, prefill
	}
	stopped.stop()
	remaining.Run()
}

func runInPause(decode *Worker, pause *sched.Pause) {
	decode.queue.SetPause(pause)
	defer decode.queue.SetPause(nil)
	for busy := true; busy && decode.ctx.Err() == nil; {
		busy = decode.perform()
	}
}
