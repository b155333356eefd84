// Package fleet is what one gateway knows about the workers, as three types:
//
//   - [Registry] has each worker's latest presence, its cached blocks and whether it can be reached, and the models that they serve.
//   - [Reservations] counts the work that this gateway has routed to each worker, and gives the router its view of the fleet.
//   - [Autoscaler] turns the load in the workers' reports into replica advice.
//
// All three are safe for concurrent use, start no goroutine, and expect a call of Tick at each heartbeat. The last two read the
// registry, and always take its lock before their own.
package fleet

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/baton/baton/gateway/internal/observe"
	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/bus"
	"github.com/baton/baton/services/cluster/roles"
)

// Liveness is counted in ticks and not in time, so that a pause of the gateway is not held against a worker.
const (
	// offBusTicks without a presence mean that NATS does not reach a worker, or that the worker is gone.
	offBusTicks = 3
	// forgetTicks is how long a worker or a peer gateway may give no sign of life before it is forgotten.
	forgetTicks = 5
)

// maxModels is how many model names are remembered before the names without a worker are forgotten.
const maxModels = 1024

// Registry has the workers that have announced themselves.
type Registry struct {
	log     *slog.Logger
	changed func(workers []*batonv1.Worker)
	// Lends makes elastic prefill workers count as workers that can decode. It is set before the registry is used.
	Lends bool
	// Restarts keeps a model expected after its decode worker has joined. It too is set before the registry is used.
	Restarts bool
	// Observer, which may be nil, is told what happens to the warm workers. It too is set before the registry is used.
	Observer *observe.Fleet

	mu      sync.Mutex
	members []*member // sorted by id
	// known are the models that have, had or expect a worker.
	known []string
	// expected are the models for which a decode worker is about to be started.
	expected []string
	// listeners are called under the lock with each report of a warm worker.
	listeners []reportListener
	// wake is closed, and replaced, at each change that could end an AwaitLoaded.
	wake chan struct{}
}

// reportListener takes a worker's two latest reports of its work. The previous one is nil at first.
type reportListener func(w *batonv1.Worker, previous, current *batonv1.Work)

// member is one incarnation of a worker.
type member struct {
	*batonv1.Worker
	loading bool
	work    *batonv1.Work
	cache   kvtransfer.Index
	// reportedAt is when work arrived, and snapshotAskedAt when the gateway last asked for a snapshot of the cache.
	reportedAt, snapshotAskedAt time.Time

	// ticksSincePresence counts from the last presence over NATS, and ticksSinceContact from that or the last answer to a ping.
	ticksSincePresence, ticksSinceContact int
	// suspect is set from a failed call until the worker answers a ping.
	suspect bool
	// pinged is set once the worker has answered a ping, which proves the address that it advertises.
	pinged bool
	// refusedAsDraining is set once the worker has said so to a request, which can be before its presence does.
	refusedAsDraining bool
}

func (m *member) takesWork() bool { return !m.loading && m.GetDraining() == "" && !m.refusedAsDraining }

func (m *member) offBus() bool { return m.ticksSincePresence >= offBusTicks }

// NewRegistry returns a registry without workers. The expected models count as loading until they have a decode worker.
// changed gets the warm workers whenever one joins, drains or leaves. It is called under the lock, so it must not use the registry.
func NewRegistry(log *slog.Logger, expected []string, changed func(workers []*batonv1.Worker)) *Registry {
	return &Registry{log: log, changed: changed, known: slices.Clone(expected), expected: slices.Clone(expected), wake: make(chan struct{})}
}

func (r *Registry) listen(listener reportListener) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.listeners = append(r.listeners, listener)
}

func (r *Registry) notify() {
	r.changed(r.workers())
	close(r.wake)
	r.wake = make(chan struct{})
}

// Update takes a worker's presence from NATS, and reports whether to ask that worker for a snapshot of its cache.
func (r *Registry) Update(presence *batonv1.Presence) (askSnapshot bool) {
	worker := presence.GetWorker()
	if worker.GetRole() != roles.Prefill && worker.GetRole() != roles.Decode {
		return false
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	m := r.find(worker.GetIncarnation())
	if presence.GetLeaving() {
		r.remove(observe.Stopped, "it shut down", func(other *member) bool { return other == m })
		return false
	}
	if m == nil || m.loading != presence.GetLoading() {
		m = r.join(presence)
		defer r.notify()
	}
	m.ticksSincePresence = 0
	m.ticksSinceContact = 0
	return r.applyReport(m, presence)
}

// join adds a worker that is new, or that has finished loading.
func (r *Registry) join(presence *batonv1.Presence) *member {
	worker := presence.GetWorker()
	r.members = slices.DeleteFunc(r.members, func(m *member) bool { return m.GetIncarnation() == worker.GetIncarnation() })
	r.remove(observe.Died, "a new process has its address", func(m *member) bool { return m.GetAddress() == worker.GetAddress() })
	r.Observer.Left(worker, observe.Lost, "it is loading again")
	event := "worker is loading"
	if !presence.GetLoading() {
		event = "worker joined"
		r.warnOfMismatches(worker)
		r.Observer.Joined(worker, r.CanDecode(worker))
	}
	r.log.Info(event, "id", worker.GetId(), "role", worker.GetRole(), "model", worker.GetModel(), "address", worker.GetAddress())
	r.rememberModel(worker)
	m := &member{Worker: worker, loading: presence.GetLoading()}
	r.members = append(r.members, m)
	slices.SortStableFunc(r.members, func(a, b *member) int { return cmp.Compare(a.GetId(), b.GetId()) })
	return m
}

func (r *Registry) warnOfMismatches(joined *batonv1.Worker) {
	for _, m := range r.members {
		if m.loading || m.GetModel() != joined.GetModel() || m.GetRole() == joined.GetRole() {
			continue
		}
		prefill, decode := joined, m.Worker
		if joined.GetRole() == roles.Decode {
			prefill, decode = decode, prefill
		}
		if err := kvtransfer.Compatible(prefill.GetFingerprint(), decode.GetFingerprint()); err != nil {
			r.log.Warn("these workers will not be paired", "prefill", prefill.GetId(), "decode", decode.GetId(), "reason", err)
		}
	}
}

func (r *Registry) rememberModel(worker *batonv1.Worker) {
	if len(r.known) >= maxModels {
		r.known = slices.DeleteFunc(r.known, func(name string) bool {
			return !slices.ContainsFunc(r.members, func(m *member) bool { return m.GetModel() == name })
		})
	}
	if !slices.Contains(r.known, worker.GetModel()) {
		r.known = append(r.known, worker.GetModel())
	}
	if worker.GetRole() == roles.Decode && !r.Restarts {
		r.stopExpecting(worker.GetModel())
	}
}

func (r *Registry) applyReport(m *member, presence *batonv1.Presence) (askSnapshot bool) {
	if reason := presence.GetWorker().GetDraining(); reason != m.GetDraining() {
		r.log.Warn("worker is draining", "id", m.GetId(), "reason", reason)
		defer r.notify()
	}
	m.Worker = presence.GetWorker()
	m.reportedAt = time.Now()
	if m.loading {
		return false
	}
	for _, listener := range r.listeners {
		listener(m.Worker, m.work, presence.GetWork())
	}
	m.work = presence.GetWork()
	r.Observer.Reported(m.Worker, m.work)
	if presence.GetCache() == nil {
		return false
	}
	// Cache reports are numbered, and Apply fails after one was missed. A snapshot is large, so it is asked for once in a heartbeat.
	applied := m.cache.Apply(presence.GetCache())
	if applied || m.reportedAt.Sub(m.snapshotAskedAt) < bus.Heartbeat {
		return false
	}
	m.snapshotAskedAt = m.reportedAt
	return true
}

// find returns nil for an incarnation that is not a member.
func (r *Registry) find(incarnation string) *member {
	if i := slices.IndexFunc(r.members, func(m *member) bool { return m.GetIncarnation() == incarnation }); i >= 0 {
		return r.members[i]
	}
	return nil
}

func (r *Registry) remove(how observe.Departure, reason string, gone func(*member) bool) {
	before := len(r.members)
	r.members = slices.DeleteFunc(r.members, func(m *member) bool {
		if !gone(m) {
			return false
		}
		r.log.Info("worker left", "id", m.GetId(), "reason", reason)
		r.Observer.Left(m.Worker, how, reason)
		return true
	})
	if len(r.members) < before {
		r.notify()
	}
}

// Forget drops a worker whose process is known to have ended.
func (r *Registry) Forget(id string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.remove(observe.Died, "its process ended", func(m *member) bool { return m.GetId() == id })
}

// Tick forgets the workers that have been silent for too long. It returns the workers to ping: the new ones, the suspects,
// and the ones whose presence NATS does not bring.
func (r *Registry) Tick() (toPing []*batonv1.Worker) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, m := range r.members {
		m.ticksSincePresence++
		m.ticksSinceContact++
	}
	r.remove(observe.Lost, "it fell silent", func(m *member) bool { return m.ticksSinceContact > forgetTicks })
	for _, m := range r.members {
		if !m.loading && (m.suspect || !m.pinged || m.offBus()) {
			toPing = append(toPing, m.Worker)
		}
	}
	return toPing
}

// Pinged takes a worker's answer to a ping. The presence in the answer, which may be nil, is used while NATS brings none.
func (r *Registry) Pinged(incarnation string, presence *batonv1.Presence) {
	r.mu.Lock()
	defer r.mu.Unlock()
	m := r.find(incarnation)
	if m == nil {
		return
	}
	if m.suspect {
		r.Observer.Reachable(m.Worker)
		defer r.notify()
	}
	m.suspect = false
	m.pinged = true
	m.ticksSinceContact = 0
	if presence != nil && m.offBus() {
		r.applyReport(m, presence)
	}
}

// Suspect notes that a call did not get through to a worker. Other workers are preferred until this one answers a ping.
func (r *Registry) Suspect(incarnation string, reason error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	m := r.find(incarnation)
	if m == nil || m.suspect {
		return
	}
	if m.GetDraining() == "" {
		r.log.Warn("cannot reach a worker; if it runs, check its --advertise and any firewall",
			"id", m.GetId(), "address", m.GetAddress(), "error", reason)
	}
	m.suspect = true
	r.Observer.Unreachable(m.Worker, reason)
	r.notify()
}

// MarkDraining notes that a worker has told a request that it is draining.
func (r *Registry) MarkDraining(incarnation string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if m := r.find(incarnation); m != nil {
		m.refusedAsDraining = true
	}
}

// MarkOffBus notes that NATS did not bring a job to a prefill worker. The worker gets no other job until its next presence.
func (r *Registry) MarkOffBus(incarnation string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if m := r.find(incarnation); m != nil {
		m.ticksSincePresence = max(m.ticksSincePresence, offBusTicks)
	}
}

// Suspects returns the incarnations of the workers that have not answered a ping since a call to them failed.
func (r *Registry) Suspects() (incarnations []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, m := range r.members {
		if m.suspect {
			incarnations = append(incarnations, m.GetIncarnation())
		}
	}
	return incarnations
}

// Workers returns the latest description of every warm worker, draining or not. The descriptions must not be changed.
func (r *Registry) Workers() []*batonv1.Worker {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.workers()
}

func (r *Registry) workers() (workers []*batonv1.Worker) {
	for _, m := range r.members {
		if !m.loading {
			workers = append(workers, m.Worker)
		}
	}
	return workers
}

// Work returns a worker's latest report of its load, or nil if there is none. It must not be changed.
func (r *Registry) Work(incarnation string) *batonv1.Work {
	r.mu.Lock()
	defer r.mu.Unlock()
	if m := r.find(incarnation); m != nil {
		return m.work
	}
	return nil
}

// Sequences returns how many sequences a worker last said that it had, from all gateways.
func (r *Registry) Sequences(incarnation string) int {
	r.mu.Lock()
	defer r.mu.Unlock()
	if m := r.find(incarnation); m != nil {
		return int(m.GetLoad().GetRunning() + m.GetLoad().GetWaiting())
	}
	return 0
}

// CanDecode reports whether a worker may be given streams.
func (r *Registry) CanDecode(w *batonv1.Worker) bool {
	return w.GetRole() == roles.Decode || r.Lends && w.GetElastic()
}

// Decoders returns a model's workers that can decode and take new work.
func (r *Registry) Decoders(model string) []*batonv1.Worker {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.decoders(model)
}

func (r *Registry) decoders(model string) []*batonv1.Worker {
	workers := make([]*batonv1.Worker, 0, len(r.members))
	for _, m := range r.members {
		if m.takesWork() && m.GetModel() == model && r.CanDecode(m.Worker) {
			workers = append(workers, m.Worker)
		}
	}
	return workers
}

// ready returns the workers that are warm and not draining.
func (r *Registry) ready(model, role string) (workers []*batonv1.Worker) {
	for _, m := range r.members {
		if m.takesWork() && m.GetModel() == model && m.GetRole() == role {
			workers = append(workers, m.Worker)
		}
	}
	return workers
}

// Known returns the sorted names of the models that have, had or expect a worker.
func (r *Registry) Known() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Sorted(slices.Values(r.known))
}

// Knows reports whether a model is among the Known ones.
func (r *Registry) Knows(model string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Contains(r.known, model)
}

// Models returns the models that have a decode worker or are loading one, sorted by name.
func (r *Registry) Models() (models []*batonv1.Model) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, name := range slices.Sorted(slices.Values(r.known)) {
		decoders := r.decoders(name)
		model := &batonv1.Model{
			Id:             name,
			PrefillWorkers: int32(len(r.ready(name, roles.Prefill))),
			DecodeWorkers:  int32(len(r.ready(name, roles.Decode))),
			Loading:        r.loading(name),
		}
		for _, decoder := range decoders {
			model.ContextTokens = max(model.ContextTokens, decoder.GetCapacity().GetContextTokens())
		}
		if len(decoders) > 0 || model.GetLoading() {
			models = append(models, model)
		}
	}
	return models
}

// Expect says whether a decode worker of a model is about to be started.
func (r *Registry) Expect(model string, coming bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.stopExpecting(model)
	if coming {
		r.expected = append(r.expected, model)
	}
	r.notify()
}

func (r *Registry) stopExpecting(model string) {
	r.expected = slices.DeleteFunc(r.expected, func(name string) bool { return name == model })
}

// Loading reports whether a model has no usable decode worker, and has one on its way.
func (r *Registry) Loading(model string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.loading(model)
}

func (r *Registry) loading(model string) bool {
	coming := slices.Contains(r.expected, model)
	for _, m := range r.members {
		if m.GetModel() != model || !r.CanDecode(m.Worker) {
			continue
		}
		if m.takesWork() && !m.suspect {
			return false
		}
		coming = coming || m.loading
	}
	return coming
}

// AwaitLoaded waits until one of the models has a decode worker, or none of them is loading any more.
// It reports false if the limit passes or ctx is done first.
func (r *Registry) AwaitLoaded(ctx context.Context, limit time.Duration, models ...string) bool {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	loaded := func(model string) bool { return len(r.decoders(model)) > 0 && !r.loading(model) }
	for {
		r.mu.Lock()
		done := slices.ContainsFunc(models, loaded) || !slices.ContainsFunc(models, r.loading)
		wake := r.wake
		r.mu.Unlock()
		if done {
			return true
		}
		select {
		case <-wake:
		case <-ctx.Done():
			return false
		}
	}
}
