// Package load is the load generator of every benchmark.
//
// [Drive] sends requests of any kind in an open or a closed loop. On top of it, a [Schedule] sends a workload to a [Target],
// which is Baton over gRPC or any OpenAI endpoint, and returns a scored run.
package load

import (
	"context"
	"slices"
	"time"

	"github.com/baton/baton/benchmarks/internal/wait"
	"github.com/baton/baton/benchmarks/workload"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

const (
	// queryTimeout bounds a call that lists models or workers.
	queryTimeout = 30 * time.Second
	pollInterval = time.Second
)

// These are the values of RequestOptions.API.
const (
	// Auto is Completions, unless the workload has real text or the server lacks that route.
	Auto = "auto"
	// Completions sends prompts as token ids.
	Completions = "completions"
	// Chat sends prompts as text.
	Chat = "chat"
)

// RequestOptions has the options that all requests to a target share.
type RequestOptions struct {
	Model       string  `json:"model"`
	API         string  `json:"api"`
	Temperature float64 `json:"temperature"`
	IgnoreEOS   bool    `json:"ignore_eos"`
	// Vocabulary is the size of the model's vocabulary, or 0 if that is not known.
	Vocabulary int `json:"vocabulary,omitempty"`
}

// Target is a server that load is sent to.
type Target struct {
	// Address is safe to show and to store: it has no password and no query.
	Address  string `json:"address"`
	Protocol string `json:"protocol"`
	RequestOptions
	// Workers are those that the latest RefreshWorkers found. Their engine costs are means since the first call.
	Workers Workers `json:"workers,omitempty"`

	transport transport
	costs     map[workerProcess]meanCosts
}

// workerProcess tells a worker apart from its own restarts.
type workerProcess struct{ id, incarnation string }

// transport is gRPC or HTTP.
type transport interface {
	// prepare builds a request's body, so that sending it later takes as little time as possible.
	prepare(a RequestOptions, r workload.Request, salt uint64) call
	// listWorkers returns nothing for a server other than Baton.
	listWorkers(context.Context) ([]*batonv1.Worker, error)
	close()
}

// Close closes the connections that the target opened.
func (t *Target) Close() { t.transport.close() }

func (t *Target) prepare(r workload.Request, salt uint64) call {
	return t.transport.prepare(t.RequestOptions, r, salt)
}

// RefreshWorkers sets Workers to those that serve the model, and Vocabulary to the smallest among them.
func (t *Target) RefreshWorkers(ctx context.Context) error {
	workers, err := t.poll(ctx)
	if err != nil {
		return err
	}
	// If the model's name is an alias, no worker has it, and all workers are kept.
	if slices.ContainsFunc(workers, func(w *batonv1.Worker) bool { return w.GetModel() == t.Model }) {
		workers = slices.DeleteFunc(workers, func(w *batonv1.Worker) bool { return w.GetModel() != t.Model })
	}
	for _, w := range workers {
		if size := int(w.GetVocabularySize()); t.Vocabulary == 0 || size > 0 && size < t.Vocabulary {
			t.Vocabulary = size
		}
	}
	t.Workers = workers
	return nil
}

// WatchCosts polls the workers' costs until stop is called, which must happen before the next RefreshWorkers. A worker's own costs
// follow its last few engine calls, so on a shared or throttled machine a single poll can be far from its usual speed.
func (t *Target) WatchCosts(ctx context.Context) (stop func()) {
	if len(t.Workers) == 0 {
		return func() {}
	}
	// A failed poll is ignored: its weight goes to the next poll, and a lasting failure shows in RefreshWorkers.
	return wait.Every(ctx, pollInterval, func(ctx context.Context) { _, _ = t.poll(ctx) })
}

// poll lists the workers, and replaces each one's costs with their mean so far.
func (t *Target) poll(ctx context.Context) ([]*batonv1.Worker, error) {
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	workers, err := t.transport.listWorkers(ctx)
	if err != nil {
		return nil, err
	}
	costs := make(map[workerProcess]meanCosts, len(workers))
	for _, w := range workers {
		if w.GetCosts() != nil {
			process := workerProcess{w.GetId(), w.GetIncarnation()}
			costs[process] = t.costs[process].update(w.GetCosts(), w.GetCounters().GetEngineSeconds())
		}
	}
	t.costs = costs
	return workers, nil
}
