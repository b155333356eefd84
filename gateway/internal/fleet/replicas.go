package fleet

import (
	"maps"
	"slices"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy/autoscale"
	"github.com/baton/baton/services/policy/route"
)

// sizing is one model's replica advice.
type sizing struct {
	advisor autoscale.Advisor
	// demand is since the last beat.
	demand autoscale.Demand
	// splits is set once the model has had a prefill worker, and decoder is its latest decode worker.
	splits  bool
	decoder *batonv1.Worker
}

// noteDemand counts what a worker has been asked between two of its reports.
func (f *Fleet) noteDemand(m *member, now *batonv1.Totals) {
	s := f.sizings[m.GetModel()]
	if s == nil {
		s = new(sizing)
		f.sizings[m.GetModel()] = s
	}
	if m.GetRole() == roles.Decode {
		s.decoder = m.Worker
	} else {
		s.splits = f.config.Split != route.Never
	}
	before, d := m.work.GetTotals(), &s.demand
	if before == nil || now == nil {
		return
	}
	d.Prompts += float64(now.GetPrompts() - before.GetPrompts())
	d.PrefillSeconds += now.GetPrefillSeconds() - before.GetPrefillSeconds()
	d.Tokens += float64(now.GetGeneratedTokens() - before.GetGeneratedTokens())
	for i := range min(len(d.Requests), len(now.GetRequests()), len(before.GetRequests())) {
		d.Requests[i] += float64(now.GetRequests()[i] - before.GetRequests()[i])
	}
}

func (f *Fleet) advise(now time.Time, while time.Duration) {
	for _, m := range f.members {
		if s := f.sizings[m.GetModel()]; s != nil && m.GetRole() == roles.Decode {
			s.demand.Streams += float64(m.work.GetStreams())
			s.demand.Context += float64(m.work.GetContextTokens())
			s.demand.Waiting += float64(m.GetLoad().GetWaiting())
		}
	}
	for _, s := range f.sizings {
		s.advisor.Observe(now, while, s.demand, f.config.Objectives, s.decoder, !s.splits)
		s.demand = autoscale.Demand{}
	}
}

// Replicas returns the advice for each model that has had a warm worker, by name. One that is not split needs no prefill worker.
func (f *Fleet) Replicas() (all []*batonv1.Replicas) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, model := range slices.Sorted(maps.Keys(f.sizings)) {
		prefill, decode := f.sizings[model].advisor.Replicas()
		if !f.sizings[model].splits {
			prefill = 0
		}
		all = append(all,
			&batonv1.Replicas{Model: model, Role: roles.Prefill, Ready: int32(len(f.warm(model, roles.Prefill))), Desired: int32(prefill)},
			&batonv1.Replicas{Model: model, Role: roles.Decode, Ready: int32(len(f.warm(model, roles.Decode))), Desired: int32(decode)})
	}
	return all
}
