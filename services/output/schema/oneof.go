package schema

import (
	"slices"

	"github.com/baton/baton/services/output/jsontree"
)

// outline summarizes one option of a oneOf, enough to prove that it cannot overlap with another.
type outline struct {
	types []jsontree.Kind
	// constants has the scalars that const or enum allow, or is nil if the option has no such list.
	constants []string
	// tags has the same for each required property that has such a list, as in a discriminated union.
	tags map[string][]string
}

// mutuallyExclusive reports whether it can prove that no value fits two options. Only then can oneOf be compiled like anyOf.
func mutuallyExclusive(c *compilation, all conjunction, options []*node) bool {
	outlines := make([]outline, len(options))
	for i, option := range options {
		outlines[i] = outlineOf(c, c.flatten(append(slices.Clone(all), option)))
		for _, earlier := range outlines[:i] {
			distinct := disjointOutlines(c, earlier, outlines[i])
			if !distinct {
				return false
			}
		}
	}
	return true
}

func outlineOf(c *compilation, all conjunction) outline {
	o := outline{types: allowedTypes(c, all), constants: scalarConstants(c, all), tags: map[string][]string{}}
	for _, list := range c.find(all, "required", jsontree.Array) {
		for _, name := range list.Items {
			c.charge(len(all) * (1 + len(name.Text)/16))
			if c.failed() {
				return o
			}
			schemas := make([]*node, len(all))
			for i, s := range all {
				schemas[i] = s.Get("properties").Get(name.Text)
			}
			if values := scalarConstants(c, c.flatten(schemas)); values != nil {
				o.tags[name.Text] = values
			}
		}
	}
	return o
}

// scalarConstants returns the canonical texts of the values that const and enum allow,
// or nil if there is no such keyword or a value has members.
func scalarConstants(c *compilation, all conjunction) (texts []string) {
	values, _ := listedValues(c, all)
	for _, value := range values {
		if len(value.Items) > 0 {
			return nil
		}
		texts = append(texts, canonicalText(value))
	}
	return texts
}

// disjointOutlines reports whether two options differ in their types, in their constants, or in a discriminating property.
func disjointOutlines(c *compilation, a, b outline) bool {
	disjoint := func(x, y []string) bool {
		if x == nil || y == nil {
			return false
		}
		c.charge(len(x) * (len(y) + len(x[0])/16) / 16)
		return !c.failed() && !slices.ContainsFunc(x, func(v string) bool { return slices.Contains(y, v) })
	}
	common := slices.DeleteFunc(slices.Clone(a.types), func(t jsontree.Kind) bool { return !slices.Contains(b.types, t) })
	c.charge(1)
	if c.failed() {
		return false
	}
	if len(common) == 0 || disjoint(a.constants, b.constants) {
		return true
	}
	onlyObjects := len(common) == 1 && common[0] == jsontree.Object
	for name, values := range a.tags {
		c.chargeText(name)
		if !c.failed() && onlyObjects && disjoint(values, b.tags[name]) {
			return true
		}
	}
	return false
}
