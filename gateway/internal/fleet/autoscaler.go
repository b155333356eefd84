package fleet

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/bus"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/autoscale"
	"github.com/baton/baton/services/policy/route"
)

// Autoscaler advises how many workers each model needs. It reads the workers' own totals, so it sees the load of all gateways.
// Work counts toward the role of its phase, whichever worker ran it, so a role that borrows workers is advised more of its own.
type Autoscaler struct {
	registry   *Registry
	split      route.Split
	objectives policy.Objectives

	mu     sync.Mutex
	models map[string]*modelLoad
}

// modelLoad is the load on one model, and the advice for it.
type modelLoad struct {
	advisor autoscale.Advisor
	// demand is since the last tick.
	demand autoscale.Demand
	// splits is set once the model has had a prefill worker that the router may use.
	splits bool
	// decoder is the decode worker that reported last. Its costs and capacity stand for all the model's decode workers.
	decoder *batonv1.Worker
}

// NewAutoscaler returns an autoscaler that follows the registry's workers from now on.
func NewAutoscaler(registry *Registry, split route.Split, objectives policy.Objectives) *Autoscaler {
	a := &Autoscaler{registry: registry, split: split, objectives: objectives, models: map[string]*modelLoad{}}
	registry.listen(a.addDemand)
	return a
}

// addDemand counts what a worker was asked between two of its reports.
func (a *Autoscaler) addDemand(w *batonv1.Worker, previous, current *batonv1.Work) {
	a.mu.Lock()
	defer a.mu.Unlock()
	load := a.models[w.GetModel()]
	if load == nil {
		load = new(modelLoad)
		a.models[w.GetModel()] = load
	}
	if w.GetRole() == roles.Decode {
		load.decoder = w
	} else {
		load.splits = a.split != route.Never
		if w.GetElastic() {
			load.decoder = cmp.Or(load.decoder, w)
		}
	}
	before, after := previous.GetTotals(), current.GetTotals()
	if before == nil || after == nil {
		return
	}
	d := &load.demand
	d.Prompts += float64(after.GetPrompts() - before.GetPrompts())
	d.PrefillSeconds += after.GetPrefillSeconds() - before.GetPrefillSeconds()
	d.Tokens += float64(after.GetGeneratedTokens() - before.GetGeneratedTokens())
	for i := range min(len(d.Requests), len(after.GetRequests()), len(before.GetRequests())) {
		d.Requests[i] += float64(after.GetRequests()[i] - before.GetRequests()[i])
	}
}

// Tick renews the advice from the demand of the heartbeat that ends now.
func (a *Autoscaler) Tick(now time.Time) {
	a.registry.mu.Lock()
	defer a.registry.mu.Unlock()
	a.mu.Lock()
	defer a.mu.Unlock()
	maps.DeleteFunc(a.models, func(model string, _ *modelLoad) bool { return !slices.Contains(a.registry.known, model) })
	for _, m := range a.registry.members {
		if load := a.models[m.GetModel()]; load != nil && a.registry.CanDecode(m.Worker) {
			load.demand.Streams += float64(m.work.GetStreams())
			load.demand.Context += float64(m.work.GetContextTokens())
			// The waiting sequences of an elastic worker may be prefill jobs.
			notStreaming := m.GetLoad().GetWaiting() + m.GetLoad().GetRunning() - m.work.GetJobs() - m.work.GetStreams()
			load.demand.Waiting += float64(max(0, min(m.GetLoad().GetWaiting(), notStreaming)))
		}
	}
	for _, load := range a.models {
		load.advisor.Observe(now, bus.Heartbeat, load.demand, a.objectives, load.decoder, !load.splits)
		load.demand = autoscale.Demand{}
	}
}

// Replicas returns the advice for each model that has had a warm worker, sorted by model.
// A model that is not split needs no prefill worker.
func (a *Autoscaler) Replicas() (all []*batonv1.Replicas) {
	a.registry.mu.Lock()
	defer a.registry.mu.Unlock()
	a.mu.Lock()
	defer a.mu.Unlock()
	advice := func(model, role string, desired int) *batonv1.Replicas {
		return &batonv1.Replicas{Model: model, Role: role, Ready: int32(len(a.registry.ready(model, role))), Desired: int32(desired)}
	}
	for _, model := range slices.Sorted(maps.Keys(a.models)) {
		prefill, decode := a.models[model].advisor.Replicas()
		if !a.models[model].splits {
			prefill = 0
		}
		all = append(all, advice(model, roles.Prefill, prefill), advice(model, roles.Decode, decode))
	}
	return all
}
