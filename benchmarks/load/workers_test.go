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

// sight is a worker at one look. Without an incarnation, the look fails.
type sight struct {
	incarnation  string
	worked, cost float64
}

type sights struct {
	protocol
	left []sight
}

func (s *sights) workers(context.Context) ([]*batonv1.Worker, error) {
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
		sights []sight
		want   float64
	}{
		"a quick end counts for its share": {[]sight{{"a", 0, 9}, {"a", 1, 8}, {"a", 3, 8}, {"a", 4, 4}}, 7},
		"earlier work is left out":         {[]sight{{"a", 100, 9}, {"a", 101, 2}, {"a", 102, 4}}, 3},
		"idle time is left out":            {[]sight{{"a", 0, 9}, {"a", 1, 2}, {"a", 1, 2}, {"a", 1, 2}, {"a", 2, 4}}, 3},
		"without work, the latest":         {[]sight{{"a", 0, 9}, {"a", 0, 5}}, 5},
		"a failed look loses nothing":      {[]sight{{"a", 0, 9}, {"a", 1, 1}, {}, {"a", 4, 5}}, 4},
		"a stale report is left out":       {[]sight{{"a", 0, 9}, {"a", 2, 2}, {"a", 1, 9}, {"a", 4, 4}}, 3},
		"a restart begins anew":            {[]sight{{"a", 0, 9}, {"a", 9, 9}, {"b", 0, 9}, {"b", 1, 2}}, 2},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				target := &Target{protocol: &sights{left: c.sights}}
				before := target.Survey(t.Context())
				stop := target.Watch(t.Context())
				// The clock is synctest's.
				time.Sleep(time.Duration(len(c.sights)-2)*watchInterval + watchInterval/2)
				stop()
				if err := errors.Join(before, target.Survey(t.Context())); err != nil {
					t.Fatal(err)
				}
				if got := target.Workers[0].GetCosts(); math.Abs(got.GetChunkToken()-c.want)+math.Abs(got.GetStepSequence()-c.want) > 1e-9 {
					t.Errorf("the costs are %v, and should be %v", got, c.want)
				}
			})
		})
	}
}
