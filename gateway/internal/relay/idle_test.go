package relay

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestAnIdleTimerCountsFromItsLatestRestart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began := time.Now()
		calls := make(chan time.Duration, 16)
		s := newIdleTimer(10*time.Second, func(time.Duration) { calls <- time.Since(began) / time.Second })
		time.Sleep(9 * time.Second)
		s.restart(0)
		time.Sleep(21 * time.Second)
		s.restart(30 * time.Second)
		time.Sleep(31 * time.Second)
		s.stop()
		time.Sleep(time.Hour)
		var got []time.Duration
		for len(calls) > 0 {
			got = append(got, <-calls)
		}
		if want := []time.Duration{19, 29, 60}; !slices.Equal(got, want) {
			t.Fatalf("called at seconds %d, want %d", got, want)
		}
	})
}
