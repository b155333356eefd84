package load

import (
	"context"
	"errors"
	"math"
	"testing"
	"testing/synctest"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// report is what one poll finds of a worker. A report without an incarnation makes the poll fail.
type report struct {
	incarnation  string
	worked, cost float64
}

type scriptedPolls struct {
	transport
	left []report
}

func (s *scriptedPolls) listWorkers(context.Context) ([]*batonv1.Worker, error) {
	next := s.left[0]
	s.left = s.left[1:]
	if next.incarnation == "" {
		return nil, errors.New("no answer")
	}
	return []*batonv1.Worker{{
		Incarnation: next.incarnation, Counters: &batonv1.Counters{EngineSeconds: next.worked},
		Costs: &batonv1.Costs{ChunkToken: next.cost, StepSequence: next.cost},
	}}, nil
}

func TestCostsAreTheMeanOverTheWorkThatWasWatched(t *testing.T) {
	for name, c := range map[string]struct {
		reports []report
		want    float64
	}{
		"a quick end counts for its share": {[]report{{"a", 0, 9}, {"a", 1, 8}, {"a", 3, 8}, {"a", 4, 4}}, 7},
		"earlier work is left out":         {[]report{{"a", 100, 9}, {"a", 101, 2}, {"a", 102, 4}}, 3},
		"idle time is left out":            {[]report{{"a", 0, 9}, {"a", 1, 2}, {"a", 1, 2}, {"a", 1, 2}, {"a", 2, 4}}, 3},
		"without work, the latest":         {[]report{{"a", 0, 9}, {"a", 0, 5}}, 5},
		"a failed poll loses nothing":      {[]report{{"a", 0, 9}, {"a", 1, 1}, {}, {"a", 4, 5}}, 4},
		"a stale report is left out":       {[]report{{"a", 0, 9}, {"a", 2, 2}, {"a", 1, 9}, {"a", 4, 4}}, 3},
		"a restart begins anew":            {[]report{{"a", 0, 9}, {"a", 9, 9}, {"b", 0, 9}, {"b", 1, 2}}, 2},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				target := &Target{transport: &scriptedPolls{left: c.reports}}
				before := target.RefreshWorkers(t.Context())
				stop := target.WatchCosts(t.Context())
				// This sleep takes no real time: it advances synctest's clock past all polls but the first and the last.
				time.Sleep(time.Duration(len(c.reports)-2)*pollInterval + pollInterval/2)
				stop()
				if err := errors.Join(before, target.RefreshWorkers(t.Context())); err != nil {
					t.Fatal(err)
				}
				got := target.Workers[0].GetCosts()
				if math.Abs(got.GetChunkToken()-c.want)+math.Abs(got.GetStepSequence()-c.want) > 1e-9 {
					t.Errorf("the costs are %v, and should be %v", got, c.want)
				}
			})
		})
	}
}
