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
	// known are the models that have ever had a worker, and expected those whose first decode worker is yet to come.
	known, expected []string
	// stirred is closed, and replaced, when workers join or leave.
	stirred chan struct{}
}

type member struct {
	policy.Candidate
	silentBeats int
	loading     bool
}

// New returns an empty fleet. It calls changed, which must not use the fleet, when workers join or leave.
// The expected models count as loading until they have a decode worker.
func New(log *slog.Logger, expected []string, changed func([]*batonv1.Worker)) *Fleet {
	return &Fleet{log: log, changed: changed, known: slices.Clone(expected), expected: slices.Clone(expected), stirred: make(chan struct{})}
}

func (f *Fleet) stir() {
	f.changed(f.workers())
	close(f.stirred)
	f.stirred = make(chan struct{})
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
	i := slices.IndexFunc(f.members, same)
	if i >= 0 && f.members[i].loading == presence.GetLoading() {
		f.members[i].Worker, f.members[i].silentBeats = worker, 0
		return
	}
	f.members = slices.DeleteFunc(f.members, same)
	f.remove("a new process has its address", func(m *member) bool { return m.GetAddress() == worker.GetAddress() })
	event := "worker is loading"
	if !presence.GetLoading() {
		event = "worker joined"
		f.warnOfMismatches(worker)
	}
	f.log.Info(event, "id", worker.GetId(), "role", worker.GetRole(), "model", worker.GetModel(), "address", worker.GetAddress())
	f.noteModel(presence)
	f.members = append(f.members, &member{Candidate: policy.Candidate{Worker: worker}, loading: presence.GetLoading()})
	slices.SortStableFunc(f.members, func(a, b *member) int { return cmp.Compare(a.GetId(), b.GetId()) })
	f.stir()
}

func (f *Fleet) warnOfMismatches(joined *batonv1.Worker) {
	for _, m := range f.members {
		if m.loading || m.GetModel() != joined.GetModel() || m.GetRole() == joined.GetRole() {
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
		f.stir()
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

// Workers returns every warm worker's latest account, which must not be changed.
func (f *Fleet) Workers() []*batonv1.Worker {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.workers()
}

func (f *Fleet) workers() []*batonv1.Worker {
	var workers []*batonv1.Worker
	for _, m := range f.members {
		if !m.loading {
			workers = append(workers, m.Worker)
		}
	}
	return workers
}

// View is the workers of one model at one moment.
type View struct{ Prefillers, Decoders []policy.Candidate }

// View returns a model's warm workers.
func (f *Fleet) View(model string) View {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.view(model)
}

func (f *Fleet) view(model string) (view View) {
	for _, m := range f.members {
		switch {
		case m.loading || m.GetModel() != model:
		case m.GetRole() == bus.Prefill:
			view.Prefillers = append(view.Prefillers, m.Candidate)
		default:
			view.Decoders = append(view.Decoders, m.Candidate)
		}
	}
	return view
}

// Claim counts a request of so many prompt tokens against the worker that choose picks, until release.
// Choosing and counting are one step, so a burst spreads out. release may be called twice.
func (f *Fleet) Claim(model string, tokens int, choose func(View) (policy.Candidate, error)) (chosen policy.Candidate, release func(), err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if chosen, err = choose(f.view(model)); err != nil {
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
