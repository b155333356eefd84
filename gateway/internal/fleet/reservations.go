package fleet

import (
	"maps"
	"slices"
	"sync"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy/route"
)

// maxPeers bounds the peer gateways that are counted.
const maxPeers = 1024

// Reservations counts the work that this gateway has routed to each worker. A worker's own reports include every gateway's work,
// but come late, so without this count a burst of requests would all go to the worker that looked idle.
type Reservations struct {
	registry *Registry

	mu sync.Mutex
	// loads has, by incarnation, only the workers that have a request from this gateway.
	loads map[string]*inFlightLoad
	// turns counts each model's reservations, for round-robin routing.
	turns map[string]int
	// peers has the ticks since each other gateway's heartbeat. The router spreads its choices more when there are peers.
	peers map[string]int
}

// inFlightLoad is this gateway's work on one worker.
type inFlightLoad struct {
	// jobs counts the prefill jobs among the requests.
	requests, jobs int
	// unreported are the requests that no report of the worker has shown yet, by ticket.
	unreported map[uint64]route.InFlightLoad
}

// NewReservations returns an empty count for the registry's workers.
func NewReservations(registry *Registry) *Reservations {
	r := &Reservations{registry: registry, loads: map[string]*inFlightLoad{}, turns: map[string]int{}, peers: map[string]int{}}
	registry.listen(r.dropReported)
	return r
}

// dropReported keeps a request from counting twice, once its worker's report shows it.
func (r *Reservations) dropReported(w *batonv1.Worker, _, work *batonv1.Work) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if load := r.loads[w.GetIncarnation()]; load != nil {
		for _, pending := range work.GetPending() {
			delete(load.unreported, pending.GetTicket())
		}
	}
}

// Reserve calls plan with the current view of a model's workers, and counts the result against the workers that it names. Planning and
// counting are one step, so that a burst of requests spreads out. The view is valid only during the call, which must be short.
// The ticket is the number under which the workers will report the request.
func (r *Reservations) Reserve(model string, ticket uint64, plan func(route.View) (route.Plan, error)) (*Reservation, error) {
	r.registry.mu.Lock()
	defer r.registry.mu.Unlock()
	r.mu.Lock()
	defer r.mu.Unlock()
	planned, err := plan(r.view(model))
	if err != nil {
		return nil, err
	}
	r.turns[model]++
	reservation := &Reservation{Plan: planned, Ticket: ticket, owner: r}
	r.add(&reservation.Decode, ticket)
	r.add(&reservation.Prefill, ticket)
	r.countJobs(reservation.Prefill, 1)
	return reservation, nil
}

func (r *Reservations) view(model string) route.View {
	view := route.View{PeerGateways: len(r.peers), Turn: r.turns[model]}
	now := time.Now()
	candidates := make([]route.Candidate, len(r.registry.members))
	for i, m := range r.registry.members {
		if !m.takesWork() || m.GetModel() != model {
			continue
		}
		if m.GetRole() == roles.Prefill && m.offBus() {
			view.OffBus++
			continue
		}
		c := &candidates[i]
		*c = route.Candidate{Worker: m.Worker, Work: m.work, Age: now.Sub(m.reportedAt).Seconds(), Cache: &m.cache, OffBus: m.offBus()}
		if load := r.loads[m.GetIncarnation()]; load != nil {
			c.Requests = load.requests
			c.Jobs = load.jobs
			c.Unreported = slices.AppendSeq(c.Unreported, maps.Values(load.unreported))
		}
		if m.GetRole() == roles.Prefill {
			view.Prefillers = append(view.Prefillers, c)
		} else {
			view.Decoders = append(view.Decoders, c)
		}
	}
	return view
}

// add counts an assignment, unless it has no worker.
func (r *Reservations) add(a *route.Assignment, ticket uint64) {
	if a.Candidate == nil {
		return
	}
	// A request outlives the reports that it was routed by, and must not keep them in memory.
	a.Candidate = &route.Candidate{Worker: a.Worker}
	load := r.loads[a.GetIncarnation()]
	if load == nil {
		load = &inFlightLoad{unreported: map[uint64]route.InFlightLoad{}}
		r.loads[a.GetIncarnation()] = load
	}
	load.requests++
	load.unreported[ticket] = a.InFlightLoad
}

func (r *Reservations) countJobs(prefill route.Assignment, change int) {
	if prefill.Candidate != nil {
		r.loads[prefill.GetIncarnation()].jobs += change
	}
}

// subtract undoes add.
func (r *Reservations) subtract(a route.Assignment, ticket uint64) {
	if a.Candidate == nil {
		return
	}
	load := r.loads[a.GetIncarnation()]
	load.requests--
	delete(load.unreported, ticket)
	if load.requests == 0 {
		delete(r.loads, a.GetIncarnation())
	}
}

// SeePeer takes another gateway's heartbeat.
func (r *Reservations) SeePeer(incarnation string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.peers) < maxPeers {
		r.peers[incarnation] = 0
	}
}

// Tick forgets the peer gateways that have fallen silent, and the models that the registry has forgotten.
func (r *Reservations) Tick() {
	known := r.registry.Known()
	r.mu.Lock()
	defer r.mu.Unlock()
	for peer := range r.peers {
		r.peers[peer]++
		if r.peers[peer] > forgetTicks {
			delete(r.peers, peer)
		}
	}
	maps.DeleteFunc(r.turns, func(model string, _ int) bool { return !slices.Contains(known, model) })
}

// Reservation is a plan that counts against its workers until it is released. It is for one goroutine.
type Reservation struct {
	route.Plan
	Ticket uint64

	owner                 *Reservations
	prefillDone, released bool
}

// PrefillDone says that the prompt needs no more prefill: the prefill worker is free of the request, and the decode worker only
// runs it. A second call does nothing.
func (r *Reservation) PrefillDone() {
	if r.prefillDone {
		return
	}
	r.prefillDone = true
	r.owner.mu.Lock()
	defer r.owner.mu.Unlock()
	r.owner.countJobs(r.Prefill, -1)
	r.owner.subtract(r.Prefill, r.Ticket)
	if r.Decode.Candidate != nil {
		delete(r.owner.loads[r.Decode.GetIncarnation()].unreported, r.Ticket)
	}
}

// Release says that the request has left both workers. A second call does nothing.
func (r *Reservation) Release() {
	if r.released {
		return
	}
	r.released = true
	r.PrefillDone()
	r.owner.mu.Lock()
	defer r.owner.mu.Unlock()
	r.owner.subtract(r.Decode, r.Ticket)
}
