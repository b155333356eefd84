package sched

import (
	"cmp"
	"math"
	"slices"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/cost"
)

// A report gives hints for maxHinted pending prompts, and the load of maxTenants tenants, which keeps it small.
const (
	maxHinted  = 32
	maxTenants = 32
)

// totals count from the worker's start.
type totals struct {
	prompts         int64
	prefillSeconds  float64
	generatedTokens int64
	jobs, choices   int64
	// requests are by class, the most urgent first.
	requests [batonv1.Class_CLASS_BATCH]int64
}

func (t *totals) countRequest(class batonv1.Class, choices int) {
	t.choices += int64(choices)
	if index := int(class) - 1; index >= 0 && index < len(t.requests) {
		t.requests[index]++
	}
}

// rateWindow is the time constant of a movingRate, in seconds.
const rateWindow = 2.0

// movingRate is an exponential moving average of an amount for each second.
type movingRate struct {
	rate    float64
	updated time.Time
}

func (m *movingRate) add(now time.Time, amount float64) {
	m.rate = m.at(now) + amount/rateWindow
	m.updated = now
}

func (m *movingRate) at(now time.Time) float64 {
	return m.rate * math.Exp(-now.Sub(m.updated).Seconds()/rateWindow)
}

// report builds the part of a worker's presence that describes its sequences.
type report struct {
	load *batonv1.Load
	work *batonv1.Work
	// external is the Config's.
	external bool
}

func newReport(t totals, external bool) report {
	return report{external: external, load: new(batonv1.Load), work: &batonv1.Work{Totals: &batonv1.Totals{
		Prompts: t.prompts, PrefillSeconds: t.prefillSeconds, GeneratedTokens: t.generatedTokens, Requests: t.requests[:],
		Jobs: t.jobs, Choices: t.choices,
	}}}
}

// count adds one sequence to a report.
func count[T any](r report, s *Sequence[T], now time.Time, costs *batonv1.Costs, capacity *batonv1.Capacity) {
	// A sequence that waits for its own client or key is in no other request's way.
	if s.state == Waiting && s.heldBack {
		return
	}
	r.countTenant(s.group, s.reserved)
	if s.state == Waiting {
		r.load.Waiting++
		r.work.WaitingKvTokens += int64(s.reserved)
	} else {
		r.load.Running++
		r.load.ReservedKvTokens += int32(s.reserved)
	}
	if s.isPrefillJob() {
		r.work.Jobs++
	}
	// Routers take this load for one that a more urgent request would displace.
	if s.group.isBatch() && !s.pinned {
		r.work.BatchSlots++
		r.work.BatchKvTokens += int64(s.reserved)
	}
	if s.group.ahead {
		// A real request does not wait for it, so only its ticket is of use to a router.
		r.work.Pending = append(r.work.Pending, &batonv1.Pending{Ticket: s.group.ticket, Due: float32(s.group.deadline.Sub(now).Seconds())})
		return
	}
	if s.prefillsHere() {
		r.load.BacklogTokens += int32(max(0, s.target()-s.Computed))
	}

	if s.Awaits == HandOff {
		r.work.AwaitedTokens += int64(max(0, s.target()-s.Computed))
	}

	switch {
	case s.Generated == 0:
		g := s.group
		pending := &batonv1.Pending{
			Ticket: g.ticket, Due: float32(g.deadline.Sub(now).Seconds()), Marks: s.hints, Tenant: g.tenant.GetId(), Class: int32(g.class),
		}
		if s.prefillsHere() {
			pending.Seconds = float32(cost.PrefillTime(costs, max(s.Computed, s.expected), s.target(), int(capacity.GetBatchTokens())))
		}
		r.work.Pending = append(r.work.Pending, pending)
	case s.state != Waiting && s.state != Paused:
		r.work.Streams++
		r.work.ContextTokens += int64(s.target())
		r.work.Itl = Tighter(r.work.GetItl(), s.group.itl)
	}
}

func (r report) countTenant(g *group, kvTokens int) {
	i := slices.IndexFunc(r.work.GetTenants(), func(load *batonv1.TenantLoad) bool {
		return load.GetTenant().GetId() == g.tenant.GetId() && load.GetClass() == int32(g.class)
	})
	if i < 0 {
		i = len(r.work.GetTenants())
		r.work.Tenants = append(r.work.Tenants, &batonv1.TenantLoad{Tenant: g.tenant, Class: int32(g.class)})
	}
	r.work.Tenants[i].Sequences++
	r.work.Tenants[i].KvTokens += int64(kvTokens)
}

// finish puts the pending prompts in the order of their deadlines, and takes the time already spent off the first that needs prefill.
func (r report) finish(prefillAge float64) {
	tenants := r.work.GetTenants()
	slices.SortStableFunc(tenants, func(a, b *batonv1.TenantLoad) int { return cmp.Compare(b.GetSequences(), a.GetSequences()) })
	r.work.Tenants = tenants[:min(maxTenants, len(tenants))]

	pending := r.work.GetPending()
	slices.SortStableFunc(pending, func(a, b *batonv1.Pending) int { return cmp.Compare(a.GetDue(), b.GetDue()) })
	for _, p := range pending[min(maxHinted, len(pending)):] {
		p.Marks = nil
	}
	i := slices.IndexFunc(pending, func(p *batonv1.Pending) bool { return p.GetSeconds() > 0 })
	if i < 0 {
		return
	}
	predicted := float64(pending[i].GetSeconds())
	if r.external {
		// The age includes the wait in the server's own queue, so an overrun does not mean that the prefill is slow.
		pending[i].Seconds = float32(max(predicted-prefillAge, predicted/10))
	} else {
		// A chunk that has overrun its prediction is assumed to need as long again as it has overrun.
		pending[i].Seconds = float32(math.Abs(predicted - prefillAge))
	}
}
