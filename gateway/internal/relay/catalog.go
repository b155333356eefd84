package relay

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// Models returns the models that have a decode worker or are loading one, with their aliases.
func (r *Relay) Models() []*batonv1.Model {
	models := r.Fleet.Models()
	for _, alias := range slices.Sorted(maps.Keys(r.Aliases)) {
		if i := slices.IndexFunc(models, func(m *batonv1.Model) bool { return m.GetId() == r.Aliases[alias] }); i >= 0 {
			models[i].Aliases = append(models[i].Aliases, alias)
		}
	}
	return models
}

// Model finds one of Models by its name or an alias.
func (r *Relay) Model(name string) (*batonv1.Model, error) {
	id, err := r.resolve(name)
	if err != nil {
		return nil, err
	}
	for _, model := range r.Models() {
		if model.GetId() == id {
			return model, nil
		}
	}
	return nil, errNoDecoder
}

// resolve returns the model that a name means. The model need have no worker now.
func (r *Relay) resolve(name string) (string, error) {
	known := r.Fleet.Known()
	if model, ok := r.Aliases[name]; ok {
		return model, nil
	}
	if slices.Contains(known, name) || name != "" && name != EveryModel && slices.ContainsFunc(r.Fallbacks, func(f Fallback) bool { return r.canonical(f.For) == name }) {
		return name, nil
	}
	var served []string
	for _, model := range r.Fleet.Models() {
		served = append(served, model.GetId())
	}
	if len(served) == 0 {
		served = known
	}
	switch {
	case len(served) == 0:
		// Its workers may be yet to start.
		return name, nil
	case name == "" && len(served) == 1:
		return served[0], nil
	case name == "":
		return "", Invalid("model", "must be one of: "+strings.Join(served, ", "))
	default:
		return "", &Error{
			Code: codes.NotFound, Field: "model", Reason: "model_not_found",
			Message: fmt.Sprintf("the model %.100q is not served here; use one of: %s", name, strings.Join(append(served, slices.Sorted(maps.Keys(r.Aliases))...), ", ")),
		}
	}
}

func (r *Relay) canonical(name string) string { return cmp.Or(r.Aliases[name], name) }
