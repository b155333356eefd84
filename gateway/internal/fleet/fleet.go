// Package fleet is what one gateway knows of the workers: their latest presence, their
// caches, the work that it has given them, and how many of them that load needs.
package fleet

import (
	"cmp"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/bus"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/route"
)

// Config is what a Fleet works with.
type Config struct {
	Log *slog.Logger
	// Expected models count as loading until they have a decode worker.
	Expected   []string
	Split      route.Split
	Objectives policy.Objectives
	// Changed, which must not use the fleet, is called when workers join, drain or leave.
	Changed func(workers []*batonv1.Worker)
}

// Fleet is safe for concurrent use.
type Fleet struct {
	config Config
	log    *slog.Logger

	mu      sync.Mutex
	members []*member // by id
	// known are the models that have ever had a worker, and expected those whose first decode worker is yet to come.
	known, expected []string
	// These are by known model.
	sizings map[string]*sizing
	turns   map[string]int
	// rivals has the silent beats of each other gateway.
	rivals map[string]int
	// stirred is closed, and replaced, when workers join or leave.
	stirred chan struct{}
}

type member struct {
	*batonv1.Worker
	work    *batonv1.Work
	cache   kvtransfer.Index
	heard   time.Time
	askedAt time.Time // for a snapshot
	liveness
	loading bool
	// requests is what this gateway has in flight there, and unseen those of them that no report has shown, by ticket.
	requests int
	unseen   map[uint64]route.Claim
}

// New returns an empty fleet.
func New(c Config) *Fleet {
	return &Fleet{
		config: c, log: c.Log, known: slices.Clone(c.Expected), expected: slices.Clone(c.Expected),
		sizings: map[string]*sizing{}, turns: map[string]int{}, rivals: map[string]int{}, stirred: make(chan struct{}),
	}
}

func (f *Fleet) stir() {
	f.config.Changed(f.workers())
	close(f.stirred)
	f.stirred = make(chan struct{})
}

// See takes in a worker's presence, and reports whether to ask it for a snapshot of its cache.
func (f *Fleet) See(presence *batonv1.Presence) (askSnapshot bool) {
	worker := presence.GetWorker()
	if worker.GetRole() != roles.Prefill && worker.GetRole() != roles.Decode {
		return false
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	same := func(m *member) bool { return m.GetIncarnation() == worker.GetIncarnation() }
	if presence.GetLeaving() {
		f.remove("it shut down", same)
		return false
	}
	i := slices.IndexFunc(f.members, same)
	if i >= 0 && f.members[i].loading == presence.GetLoading() {
		f.members[i].unheard, f.members[i].unreached = 0, 0
		return f.hear(f.members[i], presence)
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
	m := &member{Worker: worker, loading: presence.GetLoading(), unseen: map[uint64]route.Claim{}}
	f.members = append(f.members, m)
	slices.SortStableFunc(f.members, func(a, b *member) int { return cmp.Compare(a.GetId(), b.GetId()) })
	defer f.stir()
	return f.hear(m, presence)
}

func (f *Fleet) hear(m *member, presence *batonv1.Presence) (askSnapshot bool) {
	if reason := presence.GetWorker().GetDraining(); reason != m.GetDraining() {
		f.log.Warn("worker is draining", "id", m.GetId(), "reason", reason)
		defer f.stir()
	}
	m.Worker, m.heard = presence.GetWorker(), time.Now()
	if m.loading {
		return false
	}
	f.noteDemand(m, presence.GetWork().GetTotals())
	m.work = presence.GetWork()
	for _, pending := range m.work.GetPending() {
		delete(m.unseen, pending.GetTicket())
	}
	if presence.GetCache() == nil || m.cache.Apply(presence.GetCache()) || m.heard.Sub(m.askedAt) < bus.Heartbeat {
		return false
	}
	m.askedAt = m.heard
	return true
}

// SeeRival takes in another gateway's presence.
func (f *Fleet) SeeRival(incarnation string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(f.rivals) < maxKnown {
		f.rivals[incarnation] = 0
	}
}

func (f *Fleet) warnOfMismatches(joined *batonv1.Worker) {
	for _, m := range f.members {
		if m.loading || m.GetModel() != joined.GetModel() || m.GetRole() == joined.GetRole() {
			continue
		}
		prefill, decode := joined, m.Worker
		if joined.GetRole() == roles.Decode {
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
