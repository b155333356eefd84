package schema

import (
	"slices"

	"github.com/baton/baton/services/output/jsontree"
)

// outline is what tells one option of a oneOf from another.
type outline struct {
	types []jsontree.Kind
	// constants is nil unless the values are listed, and tags has those of each required property.
	constants []string
	tags      map[string][]string
}

// exclusive reports whether no value can fit two options, in which case oneOf means anyOf.
func (c *compilation) exclusive(all conjunction, options []*node) bool {
	outlines := make([]outline, len(options))
	for i, option := range options {
		outlines[i] = c.outline(c.unfold(append(slices.Clone(all), option)))
		for _, earlier := range outlines[:i] {
			if !c.apart(earlier, outlines[i]) {
				return false
			}
		}
	}
	return true
}

func (c *compilation) outline(all conjunction) outline {
	o := outline{types: c.types(all), constants: c.scalars(all), tags: map[string][]string{}}
	for _, list := range c.find(all, "required", jsontree.Array) {
		for _, name := range list.Items {
			if !c.spend(len(all) * (1 + len(name.Text)/16)) {
				return o
			}
			schemas := make([]*node, len(all))
			for i, s := range all {
				schemas[i] = s.Get("properties").Get(name.Text)
			}
			if values := c.scalars(c.unfold(schemas)); values != nil {
				o.tags[name.Text] = values
			}
		}
	}
	return o
}

func (c *compilation) scalars(all conjunction) (identities []string) {
	values, _ := c.constants(all)
	for _, value := range values {
		if len(value.Items) > 0 {
			return nil
		}
		identities = append(identities, identity(value))
	}
	return identities
}

func (c *compilation) apart(a, b outline) bool {
	disjoint := func(x, y []string) bool {
		return x != nil && y != nil && c.spend(len(x)*(len(y)+len(x[0])/16)/16) && !slices.ContainsFunc(x, func(v string) bool { return slices.Contains(y, v) })
	}
	common := slices.DeleteFunc(slices.Clone(a.types), func(t jsontree.Kind) bool { return !slices.Contains(b.types, t) })
	if !c.spend(1) {
		return false
	}
	if len(common) == 0 || disjoint(a.constants, b.constants) {
		return true
	}
	for name, values := range a.tags {
		if c.read(name) && len(common) == 1 && common[0] == jsontree.Object && disjoint(values, b.tags[name]) {
			return true
		}
	}
	return false
}
