package fleet

import (
	"context"
	"slices"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
)

// maxKnown is how many names are remembered before those without a worker are forgotten.
const maxKnown = 1024

func (f *Fleet) noteModel(presence *batonv1.Presence) {
	model := presence.GetWorker().GetModel()
	if len(f.known) >= maxKnown {
		f.known = slices.DeleteFunc(f.known, func(name string) bool {
			unserved := !slices.ContainsFunc(f.members, func(m *member) bool { return m.GetModel() == name })
			if unserved {
				delete(f.sizings, name)
				delete(f.turns, name)
			}
			return unserved
		})
	}
	if !slices.Contains(f.known, model) {
		f.known = append(f.known, model)
	}
	if presence.GetWorker().GetRole() == roles.Decode {
		f.expected = slices.DeleteFunc(f.expected, func(name string) bool { return name == model })
	}
}

// Known returns the models that have, had or expect a worker, by name.
func (f *Fleet) Known() []string {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Sorted(slices.Values(f.known))
}

// Knows reports whether a model is one of those.
func (f *Fleet) Knows(model string) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Contains(f.known, model)
}

// Models returns the models that have a decode worker or are loading one, by name.
func (f *Fleet) Models() (models []*batonv1.Model) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, name := range slices.Sorted(slices.Values(f.known)) {
		decoders := f.warm(name, roles.Decode)
		model := &batonv1.Model{Id: name, PrefillWorkers: int32(len(f.warm(name, roles.Prefill))), DecodeWorkers: int32(len(decoders)), Loading: f.loading(name)}
		for _, decoder := range decoders {
			model.ContextTokens = max(model.ContextTokens, decoder.GetCapacity().GetContextTokens())
		}
		if model.GetDecodeWorkers() > 0 || model.GetLoading() {
			models = append(models, model)
		}
	}
	return models
}

// Expect says whether a decode worker of a model is about to be started.
func (f *Fleet) Expect(model string, coming bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.expected = slices.DeleteFunc(f.expected, func(name string) bool { return name == model })
	if coming {
		f.expected = append(f.expected, model)
	}
	f.stir()
}

// Loading reports whether a model has no sound decode worker, and one is on its way.
func (f *Fleet) Loading(model string) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.loading(model)
}

func (f *Fleet) loading(model string) bool {
	coming := slices.Contains(f.expected, model)
	for _, m := range f.members {
		if m.GetModel() == model && m.GetRole() == roles.Decode {
			if m.takesWork() && !m.suspect {
				return false
			}
			coming = coming || m.loading
		}
	}
	return coming
}

// AwaitLoaded waits until one of the models has a decode worker, or none is loading any more.
// It reports false if ctx is done first.
func (f *Fleet) AwaitLoaded(ctx context.Context, models []string) bool {
	for {
		f.mu.Lock()
		warm := slices.ContainsFunc(models, func(model string) bool { return len(f.warm(model, roles.Decode)) > 0 && !f.loading(model) })
		over, stirred := warm || !slices.ContainsFunc(models, f.loading), f.stirred
		f.mu.Unlock()
		if over {
			return true
		}
		select {
		case <-stirred:
		case <-ctx.Done():
			return false
		}
	}
}
