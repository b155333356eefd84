package fleet

import (
	"slices"
	"sync"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy/route"
)

// Decoders returns a model's warm decode workers.
func (f *Fleet) Decoders(model string) []*batonv1.Worker {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.warm(model, roles.Decode)
}

func (m *member) takesWork() bool { return !m.loading && m.GetDraining() == "" }

func (f *Fleet) warm(model, role string) (workers []*batonv1.Worker) {
	for _, m := range f.members {
		if m.takesWork() && m.GetModel() == model && m.GetRole() == role {
			workers = append(workers, m.Worker)
		}
	}
	return workers
}

func (f *Fleet) view(model string) route.View {
	view := route.View{Rivals: len(f.rivals), Turn: f.turns[model]}
	now, candidates := time.Now(), make([]route.Candidate, len(f.members))
	for i, m := range f.members {
		if !m.takesWork() || m.GetModel() != model {
			continue
		}
		if m.GetRole() == roles.Prefill && m.offBus() {
			view.Unheard++
			continue
		}
		c := &candidates[i]
		*c = route.Candidate{Worker: m.Worker, Work: m.work, Age: now.Sub(m.heard).Seconds(), Cache: &m.cache, Requests: m.requests}
		for _, claim := range m.unseen {
			c.Unseen = append(c.Unseen, claim)
		}
		if m.GetRole() == roles.Prefill {
			view.Prefillers = append(view.Prefillers, c)
		} else {
			view.Decoders = append(view.Decoders, c)
		}
	}
	return view
}

// Booking is a plan that counts against its workers.
type Booking struct {
	route.Plan
	// Started says that the request has a token, which ends its prefill. Release says that it has ended. Both may be called twice.
	Started, Release func()
}

// Book counts the plan that choose makes, until the workers report the ticket themselves. Choosing and counting
// are one step, so a burst spreads out. The candidates' caches may be read only within choose.
func (f *Fleet) Book(model string, ticket uint64, choose func(route.View) (route.Plan, error)) (Booking, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	plan, err := choose(f.view(model))
	if err != nil {
		return Booking{}, err
	}
	f.turns[model]++
	decodeSeen, decodeDone := f.claim(plan.Decode, ticket)
	_, prefillDone := f.claim(plan.Prefill, ticket)
	for _, a := range []*route.Assignment{&plan.Decode, &plan.Prefill} {
		if a.Candidate != nil {
			// A request outlives the reports that it was routed by, and must not keep them.
			a.Candidate = &route.Candidate{Worker: a.Worker}
		}
	}
	return Booking{Plan: plan, Started: func() {
		decodeSeen()
		prefillDone()
	}, Release: func() {
		decodeDone()
		prefillDone()
	}}, nil
}

func (f *Fleet) claim(a route.Assignment, ticket uint64) (seen, done func()) {
	if a.Candidate == nil {
		return func() {}, func() {}
	}
	m := f.members[slices.IndexFunc(f.members, func(m *member) bool { return m.Worker == a.Worker })]
	m.requests++
	m.unseen[ticket] = a.Claim
	end := func(requests int) func() {
		return sync.OnceFunc(func() {
			f.mu.Lock()
			defer f.mu.Unlock()
			m.requests -= requests
			delete(m.unseen, ticket)
		})
	}
	return end(0), end(1)
}
