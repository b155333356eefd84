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
	// The sim engine makes up for a wake-up that is at most this late.
	mostTimerDelay  = 5 * time.Millisecond
	mostBusyPercent = 85
	// mostSenderDelay is in the profile's time.
	mostSenderDelay = ttftObjective / 10
)

// strain is how hard this machine worked. Its delays count, times the speed, as the simulated fleet's.
type strain struct {
	busyPercent     float64
	timers, senders []time.Duration
}

// watch measures the strain during work.
func watch(ctx context.Context, work func() error) (s strain, err error) {
	// Each call gives the use since the one before.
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

// watchedLoop is an open loop with its strain.
func (f *fleet) watchedLoop(ctx context.Context, arrivals []time.Duration, requests requestAt) (outcomes []outcome, s strain, err error) {
	s, err = watch(ctx, func() (err error) {
		outcomes, err = f.openLoop(ctx, arrivals, requests)
		return err
	})
	for _, o := range outcomes {
		s.senders = append(s.senders, o.late)
	}
	return outcomes, s, err
}

func (s strain) describe(speed float64) string {
	timers, senders := stats.Percentiles(s.timers).GetP95(), stats.Percentiles(s.senders).GetP95()
	text := fmt.Sprintf("CPU %.0f%% busy, timers %.1f ms late at p95", s.busyPercent, timers)
	if len(s.senders) > 0 {
		text += fmt.Sprintf(", sends %.1f ms", senders)
	}
	if s.busyPercent > mostBusyPercent || timers > stats.Milliseconds(mostTimerDelay) {
		text += "; THIS MACHINE FELL BEHIND"
	}
	if senders*speed > stats.Milliseconds(mostSenderDelay) {
		text += "; THE LOAD GENERATOR FELL BEHIND"
	}
	return text
}
