// Package fleet is what one gateway knows of the workers: their latest presence,
// and the work that it has given them.
package fleet

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/bus"
	"github.com/baton/baton/services/policy"
)

// missedBeats is how many heartbeats a worker may miss before it is forgotten.
const missedBeats = 5

// Fleet is safe for concurrent use.
type Fleet struct {
	log     *slog.Logger
	changed func(workers []*batonv1.Worker)

	mu      sync.Mutex
	members []*member // by id
}

type member struct {
	policy.Candidate
	silentBeats int
}

// New returns an empty fleet. It calls changed, which must not use the fleet, when workers join or leave.
func New(log *slog.Logger, changed func([]*batonv1.Worker)) *Fleet {
	return &Fleet{log: log, changed: changed}
}

// See takes in a worker's presence.
func (f *Fleet) See(presence *batonv1.Presence) {
	worker := presence.GetWorker()
	if worker.GetRole() != bus.Prefill && worker.GetRole() != bus.Decode {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	same := func(m *member) bool { return m.GetIncarnation() == worker.GetIncarnation() }
	if presence.GetLeaving() {
		f.remove("it shut down", same)
		return
	}
	if i := slices.IndexFunc(f.members, same); i >= 0 {
		f.members[i].Worker, f.members[i].silentBeats = worker, 0
		return
	}
	f.remove("a new process has its address", func(m *member) bool { return m.GetAddress() == worker.GetAddress() })
	f.log.Info("worker joined", "id", worker.GetId(), "role", worker.GetRole(), "model", worker.GetModel(), "address", worker.GetAddress())
	f.warnOfMismatches(worker)
	f.members = append(f.members, &member{Candidate: policy.Candidate{Worker: worker}})
	slices.SortStableFunc(f.members, func(a, b *member) int { return cmp.Compare(a.GetId(), b.GetId()) })
	f.changed(f.workers())
}

func (f *Fleet) warnOfMismatches(joined *batonv1.Worker) {
	for _, m := range f.members {
		if m.GetModel() != joined.GetModel() || m.GetRole() == joined.GetRole() {
			continue
		}
		prefill, decode := joined, m.Worker
		if joined.GetRole() == bus.Decode {
			prefill, decode = decode, prefill
		}
		if err := kvtransfer.Compatible(prefill.GetFingerprint(), decode.GetFingerprint()); err != nil {
			f.log.Warn("these workers will not be paired", "prefill", prefill.GetId(), "decode", decode.GetId(), "reason", err)
		}
	}
}

func (f *Fleet) remove(reason string, gone func(*member) bool) {
	before := len(f.members)
	f.members = slices.DeleteFunc(f.members, func(m *member) bool {
		if !gone(m) {
			return false
		}
		f.log.Info("worker left", "id", m.GetId(), "reason", reason)
		return true
	})
	if len(f.members) < before {
		f.changed(f.workers())
	}
}

// Forget drops a worker that is known to have ended.
func (f *Fleet) Forget(id string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.remove("its process ended", func(m *member) bool { return m.GetId() == id })
}

// Expire forgets silent workers until ctx is done. Silence counts only while heartbeats could arrive.
func (f *Fleet) Expire(ctx context.Context, listening func() bool) {
	beats := time.NewTicker(bus.Heartbeat)
	defer beats.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-beats.C:
		}
		if listening() {
			f.mu.Lock()
			for _, m := range f.members {
				m.silentBeats++
			}
			f.remove("it fell silent", func(m *member) bool { return m.silentBeats > missedBeats })
			f.mu.Unlock()
		}
	}
}

// Workers returns every worker's latest account, which must not be changed.
func (f *Fleet) Workers() []*batonv1.Worker {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.workers()
}

func (f *Fleet) workers() []*batonv1.Worker {
	workers := make([]*batonv1.Worker, len(f.members))
	for i, m := range f.members {
		workers[i] = m.Worker
	}
	return workers
}

// Models returns the models that have a decode worker, by name.
func (f *Fleet) Models() []*batonv1.Model {
	var models []*batonv1.Model
	for _, worker := range f.Workers() {
		i, found := slices.BinarySearchFunc(models, worker.GetModel(), func(m *batonv1.Model, id string) int {
			return cmp.Compare(m.GetId(), id)
		})
		if !found {
			models = slices.Insert(models, i, &batonv1.Model{Id: worker.GetModel()})
		}
		if worker.GetRole() == bus.Prefill {
			models[i].PrefillWorkers++
		} else {
			models[i].DecodeWorkers++
			models[i].ContextTokens = max(models[i].ContextTokens, worker.GetCapacity().GetContextTokens())
		}
	}
	return slices.DeleteFunc(models, func(m *batonv1.Model) bool { return m.GetDecodeWorkers() == 0 })
}

// View is the workers of one model at one moment.
type View struct{ Prefillers, Decoders []policy.Candidate }

// Claim counts a request of so many prompt tokens against the worker that choose picks, until release.
// Choosing and counting are one step, so a burst spreads out. release may be called twice.
func (f *Fleet) Claim(model string, tokens int, choose func(View) (policy.Candidate, error)) (chosen policy.Candidate, release func(), err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	var view View
	for _, m := range f.members {
		switch {
		case m.GetModel() != model:
		case m.GetRole() == bus.Prefill:
			view.Prefillers = append(view.Prefillers, m.Candidate)
		default:
			view.Decoders = append(view.Decoders, m.Candidate)
		}
	}
	if chosen, err = choose(view); err != nil {
		return chosen, nil, err
	}
	m := f.members[slices.IndexFunc(f.members, func(m *member) bool { return m.Worker == chosen.Worker })]
	m.Requests++
	m.Tokens += tokens
	return chosen, sync.OnceFunc(func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		m.Requests--
		m.Tokens -= tokens
	}), nil
}
