package main

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/shirou/gopsutil/v4/cpu"

	"github.com/baton/baton/benchmarks/internal/wait"
	"github.com/baton/baton/services/telemetry/stats"
)

const (
	probePause = 20 * time.Millisecond
	// maxTimerDelay is the latest wake-up that the sim engine makes up for.
	maxTimerDelay  = 5 * time.Millisecond
	maxBusyPercent = 85
	// maxSenderDelay is in simulated time.
	maxSenderDelay = ttftObjective / 10
)

// hostLoad is how hard this machine worked during a simulated trial. It matters because a delay on this machine,
// multiplied by the sim speed, looks like a delay of the simulated fleet.
type hostLoad struct {
	busyPercent float64
	// timers has how late each of a probe's timers fired, and senders how late each request was sent.
	timers, senders []time.Duration
}

// measureHostLoad measures the machine's load while work runs.
func measureHostLoad(ctx context.Context, work func() error) (s hostLoad, err error) {
	// Each call of PercentWithContext gives the CPU's use since the previous call, so this one only starts the measurement.
	if _, err := cpu.PercentWithContext(ctx, 0, false); err != nil {
		return s, fmt.Errorf("read the CPU's use: %w", err)
	}
	probing, stop := context.WithCancel(ctx)
	var probe sync.WaitGroup
	probe.Go(func() {
		for began := time.Now(); wait.Sleep(probing, probePause) == nil; began = time.Now() {
			s.timers = append(s.timers, time.Since(began)-probePause)
		}
	})
	err = work()
	stop()
	probe.Wait()
	if err != nil {
		return s, err
	}
	busy, err := cpu.PercentWithContext(ctx, 0, false)
	if err != nil {
		return s, fmt.Errorf("read the CPU's use: %w", err)
	}
	s.busyPercent = busy[0]
	return s, nil
}

// watchedOpenLoop runs an open loop, and measures the machine's load meanwhile.
func watchedOpenLoop(ctx context.Context, f *fleet, arrivals []time.Duration, at requestAt) (outcomes []outcome, s hostLoad, err error) {
	s, err = measureHostLoad(ctx, func() (err error) {
		outcomes, err = openLoop(ctx, f, arrivals, at)
		return err
	})
	for _, o := range outcomes {
		s.senders = append(s.senders, o.late)
	}
	return outcomes, s, err
}

func (s hostLoad) describe(speed float64) string {
	timers, senders := stats.Percentiles(s.timers).GetP95(), stats.Percentiles(s.senders).GetP95()
	text := fmt.Sprintf("CPU %.0f%% busy, timers %.1f ms late at p95", s.busyPercent, timers)
	if len(s.senders) > 0 {
		text += fmt.Sprintf(", sends %.1f ms", senders)
	}
	if s.busyPercent > maxBusyPercent || timers > stats.Milliseconds(maxTimerDelay) {
		text += "; THIS MACHINE FELL BEHIND"
	}
	if senders*speed > stats.Milliseconds(maxSenderDelay) {
		text += "; THE LOAD GENERATOR FELL BEHIND"
	}
	return text
}
