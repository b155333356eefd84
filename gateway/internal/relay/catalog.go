package relay

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/fleet"
	"github.com/baton/baton/gateway/internal/observe"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// Catalog knows the names that clients may ask for: the fleet's models, their aliases, and the models that have fallbacks.
type Catalog struct {
	registry  *fleet.Registry
	aliases   map[string]string
	fallbacks []Fallback
}

// NewCatalog takes the model that each alias stands for, and the fallbacks in the order in which they are tried.
func NewCatalog(registry *fleet.Registry, aliases map[string]string, fallbacks []Fallback) *Catalog {
	return &Catalog{registry: registry, aliases: aliases, fallbacks: fallbacks}
}

// Models implements api.Backend.
func (c *Catalog) Models() []*batonv1.Model {
	models := c.registry.Models()
	for _, alias := range slices.Sorted(maps.Keys(c.aliases)) {
		if i := slices.IndexFunc(models, func(m *batonv1.Model) bool { return m.GetId() == c.aliases[alias] }); i >= 0 {
			models[i].Aliases = append(models[i].Aliases, alias)
		}
	}
	return models
}

// Model implements api.Backend.
func (c *Catalog) Model(name string) (*batonv1.Model, error) {
	id, err := c.resolve(name)
	if err != nil {
		return nil, err
	}
	for _, model := range c.Models() {
		if model.GetId() == id {
			return model, nil
		}
	}
	return nil, errNoDecoder
}

// Canonical returns the model that an alias stands for, and any other name as it is.
func (c *Catalog) Canonical(name string) string { return cmp.Or(c.aliases[name], name) }

// resolve returns the model that a request's name means. That model need not have a worker at the moment.
func (c *Catalog) resolve(name string) (string, error) {
	if model, ok := c.aliases[name]; ok {
		return model, nil
	}
	hasOwnFallback := name != "" && name != EveryModel && c.namedByFallback(name)
	if c.registry.Knows(name) || hasOwnFallback {
		return name, nil
	}

	var served []string
	for _, model := range c.registry.Models() {
		served = append(served, model.GetId())
	}
	if len(served) == 0 {
		served = c.registry.Known()
	}
	switch {
	case len(served) == 0:
		// The gateway knows no model yet, so this one's workers may be about to start.
		return name, nil
	case name == "" && len(served) == 1:
		return served[0], nil
	case name == "":
		return "", api.Invalid("model", "must be one of: "+strings.Join(served, ", "))
	default:
		names := slices.Concat(served, slices.Sorted(maps.Keys(c.aliases)))
		return "", &api.Error{
			Code: codes.NotFound, Field: "model", Reason: "model_not_found",
			Message: fmt.Sprintf("the model %.100q is not served here; use one of: %s", name, strings.Join(names, ", ")),
		}
	}
}

func (c *Catalog) namedByFallback(model string) bool {
	return slices.ContainsFunc(c.fallbacks, func(f Fallback) bool { return c.Canonical(f.For) == model })
}

// metricLabel keeps clients from making up label values: resolve accepts any name while the gateway knows no model.
func (c *Catalog) metricLabel(model string) string {
	if c.registry.Knows(model) || c.namedByFallback(model) {
		return model
	}
	return observe.OtherModel
}

// targetsFor returns a request's own model, which must be resolved, and then the fallbacks that may answer in its place.
func (c *Catalog) targetsFor(request api.Request) []Fallback {
	targets := []Fallback{{Model: request.Model}}
	for _, f := range c.fallbacks {
		if f.For != EveryModel && c.Canonical(f.For) != request.Model {
			continue
		}
		if f.Endpoint == nil {
			f.Model = c.Canonical(f.Model)
		}
		f.Model = cmp.Or(f.Model, request.Model)
		sameModelElsewhere := f.Model == request.Model && f.Endpoint != nil
		// Token ids would mean something else to another model.
		usableOtherModel := f.Model != request.Model && !request.HasTokenIDs()
		if sameModelElsewhere || usableOtherModel {
			targets = append(targets, f)
		}
	}
	return targets
}
