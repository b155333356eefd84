package simulate

import (
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/policy/sched"
)

// member is a request's sequence on a decode worker, or its job on a prefill worker.
type member struct {
	*request
	worker *worker
	job    bool
	route.Assignment
	due    float64
	seated bool
	// wanted is the KV space that it was last seated with.
	wanted int
	// cached counts the tokens in its slot, arrived those that can be imported, and sent those that a job need not send any more.
	cached, arrived, sent int
	// awaiting is set while a sequence expects KV from a job, dispatched once that is out, and fetching while a peer's blocks are on their way.
	awaiting, dispatched, fetching bool
}

// needs is how many tokens' KV it must have before it can go on.
func (m *member) needs() int {
	if m.job {
		return m.Input - 1
	}
	return m.Input + m.sample.Output - 1
}

func (m *member) wants() int {
	if m.job {
		return m.needs()
	}
	return sched.Reservation(m.Input, m.sample.Output, m.Output)
}

func (m *member) gone() bool {
	return m.job && m.cached == m.needs() || !m.job && m.sample.Output == m.Output
}

func (m *member) streaming() bool { return !m.job && m.sample.Output > 0 }
func (m *member) canStep() bool   { return !m.job && m.cached == m.needs() }

func (m *member) computes() bool {
	return !m.awaiting && !m.fetching && m.cached >= m.arrived && m.cached < m.needs()
}

func (m *member) place(settled bool) sched.Place {
	return sched.Place{Due: time.Time{}.Add(cost.Duration(m.due)), Settled: settled}
}

type worker struct {
	*simulation
	Kind
	candidate route.Candidate
	store     *store // nil if no prompts share a prefix
	// members are all, and seated those with a slot, by deadline. stale is set when the seats may change.
	members, seated []*member
	stale           bool
	// booked are the requests whose jobs have yet to come.
	booked []*request

	next *event
	// busy is set while a turn is planned. computing is when its prefill call ends.
	busy               bool
	computing          float64
	sending, receiving float64
}

func (s *simulation) newWorker(id string, kind Kind, caching bool) *worker {
	w := &worker{simulation: s, Kind: Kind{proto.CloneOf(kind.Costs), kind.Capacity}}
	w.Costs.LinkToken, w.next = s.LinkToken, &event{do: w.turn}
	w.candidate = route.Candidate{Worker: &batonv1.Worker{Id: id, Costs: w.Costs, Capacity: w.Capacity, Load: new(batonv1.Load)}, Work: new(batonv1.Work)}
	if caching {
		w.store = newStore(kind.Capacity)
		w.candidate.Cache = &w.store.index
	}
	s.workers[w.candidate.Worker] = w
	return w
}

func (w *worker) batch() int { return int(w.Capacity.GetBatchTokens()) }

func (w *worker) full() bool {
	// Those who came during the present turn have not been offered a seat yet.
	return len(w.members)-len(w.seated) >= sched.MaxWaiting
}

func (w *worker) join(m *member, a route.Assignment) {
	m.Assignment, m.arrived = a, w.candidate.Cache.Reach(m.outline.Chain, 0)
	cached := m.arrived
	if len(a.Sources) > 0 {
		cached = max(cached, int(a.Sources[len(a.Sources)-1].GetEnd()))
	}
	if !m.awaiting {
		m.sample.Cached = cached
	}
	if cached > m.arrived {
		m.fetching, w.receiving = true, max(w.receiving, w.now)+float64(cached-m.arrived)*w.LinkToken
		w.events.add(w.receiving, &event{do: func() {
			m.arrived, m.fetching = cached, false
			w.wake()
		}})
	}
	m.due = w.now + sched.Due(w.ttft, cost.PrefillTime(w.Costs, cached, m.needs(), w.batch()))
	w.members, w.stale = append(w.members, m), true
	w.wake()
}

func (w *worker) wake() {
	if !w.busy {
		w.busy = true
		w.events.add(w.now, w.next)
	}
}

// arrange seats the members. One that loses its seat keeps its KV in host memory.
func (w *worker) arrange() {
	w.stale = false
	w.members = slices.DeleteFunc(w.members, (*member).gone)
	slices.SortStableFunc(w.members, func(a, b *member) int { return sched.Ahead(a.place(a.seated && !a.job), b.place(b.seated && !b.job)) })
	wants := make([]sched.Want, len(w.members))
	for i, m := range w.members {
		m.wanted = m.wants()
		wants[i] = sched.Want{Tokens: m.wanted, Seated: m.seated}
	}
	w.seated = w.seated[:0]
	for i, seated := range sched.Seats(int(w.Capacity.GetSlots()), int(w.Capacity.GetKvTokens()), wants) {
		m := w.members[i]
		m.seated = seated
		if !seated {
			m.arrived, m.cached = max(m.arrived, m.cached), 0
			continue
		}
		w.seated = append(w.seated, m)
		if m.awaiting && !m.dispatched {
			m.dispatched = true
			w.dispatch(m)
		}
	}
	slices.SortStableFunc(w.seated, func(a, b *member) int { return sched.Ahead(a.place(false), b.place(false)) })
}

// report shows the worker as a gateway would see it, if reports took no time.
func (w *worker) report() *route.Candidate {
	c := &w.candidate
	load, work := c.GetLoad(), c.Work
	load.Running, load.Waiting, load.ReservedKvTokens = 0, 0, 0
	work.WaitingKvTokens, work.Streams, work.ContextTokens, work.Pending = 0, 0, 0, work.GetPending()[:0]
	work.Itl, c.Unseen = w.itl, c.Unseen[:0]
	underWay := max(0, w.computing-w.now)
	for _, m := range w.members {
		if m.seated {
			load.Running, load.ReservedKvTokens = load.GetRunning()+1, load.GetReservedKvTokens()+int32(m.wanted)
		} else {
			load.Waiting, work.WaitingKvTokens = load.GetWaiting()+1, work.GetWaitingKvTokens()+int64(m.wants())
		}
		switch {
		case m.awaiting:
			work.Pending = append(work.Pending, m.Claim.Pending)
		case !m.streaming():
			left := cost.PrefillTime(w.Costs, max(m.cached, m.arrived), m.needs(), w.batch())
			work.Pending = append(work.Pending, &batonv1.Pending{Due: float32(m.due - w.now), Seconds: float32(left + underWay), Marks: m.Claim.GetMarks()})
			underWay = 0
		case m.seated:
			work.Streams, work.ContextTokens = work.GetStreams()+1, work.GetContextTokens()+int64(m.needs())
		}
	}
	for _, r := range w.booked {
		c.Unseen = append(c.Unseen, r.plan.Prefill.Claim)
	}
	return c
}
