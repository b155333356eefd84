package load

import (
	"context"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"

	"github.com/baton/baton/benchmarks/internal/wait"
)

const watchInterval = time.Second

// Watch looks at the workers' costs until stop is called, which must be before the next Survey. A worker's own costs follow
// its last few calls, so on a shared or throttled machine one look can be far from its usual speed.
func (t *Target) Watch(ctx context.Context) (stop func()) {
	if len(t.Workers) == 0 {
		return func() {}
	}
	// The time of a look that fails falls to the next one, and a lasting failure shows in Survey.
	return wait.Every(ctx, watchInterval, func(ctx context.Context) { _, _ = t.look(ctx) })
}

// look lists the workers, with their mean costs.
func (t *Target) look(ctx context.Context) ([]*batonv1.Worker, error) {
	ctx, cancel := context.WithTimeout(ctx, askLimit)
	defer cancel()
	workers, err := t.workers(ctx)
	if err != nil {
		return nil, err
	}
	present := make(map[process]speed, len(workers))
	for _, w := range workers {
		if w.GetCosts() != nil {
			p := process{w.GetId(), w.GetIncarnation()}
			present[p] = t.speeds[p].average(w.GetCosts(), w.GetCounters().GetEngineSeconds())
		}
	}
	t.speeds = present
	return workers, nil
}

type process struct{ id, incarnation string }

// speed is the mean of a worker's engine costs. Each look weighs as much as the engine worked since the one before.
type speed struct {
	mean []float64
	// first and latest are the engine's seconds of work at those looks.
	first, latest float64
}

// average takes in the costs, and overwrites them with the mean.
func (s speed) average(c *batonv1.Costs, worked float64) speed {
	terms := []*float64{&c.Chunk, &c.ChunkToken, &c.ChunkPair, &c.Step, &c.StepSequence, &c.StepContextToken, &c.StepDraft, &c.StepDraftPair,
		&c.StepForeignPair, &c.SampleSequence, &c.ExportToken, &c.ExportFixed}
	if s.mean == nil {
		s = speed{make([]float64, len(terms)), worked, worked}
	}
	// Gateways behind one address may differ in how recent their reports are.
	worked = max(worked, s.latest)
	share := 1.0
	if worked > s.first {
		share = (worked - s.latest) / (worked - s.first)
	}
	for i, term := range terms {
		s.mean[i] += share * (*term - s.mean[i])
		*term = s.mean[i]
	}
	s.latest = worked
	return s
}
