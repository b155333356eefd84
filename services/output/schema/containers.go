package schema

import (
	"slices"

	g "github.com/baton/baton/services/output/grammar"
	"github.com/baton/baton/services/output/jsontree"
)

// longestIndent bounds indentation, so that a model cannot generate white space for ever.
const longestIndent = 32

var (
	space = g.Optional(g.Alt(g.Text(" "), g.Seq(g.Text("\n"), g.Repeat(g.Alt(g.Text(" "), g.Text("\t")), 0, longestIndent))))
	comma = g.Seq(g.Text(","), space)
	colon = g.Seq(g.Text(":"), g.Optional(g.Text(" ")))
)

// enclose puts brackets around the members of an object or array.
func enclose(open string, members *g.Rule, mayBeEmpty bool, end string) *g.Rule {
	inside := g.Seq(space, members, space)
	if mayBeEmpty {
		inside = g.Optional(inside)
	}
	return g.Seq(g.Text(open), inside, g.Text(end))
}

// objectRule matches an object whose properties come in the schema's order.
func objectRule(c *compilation, all conjunction) *g.Rule {
	var names []string
	required := map[string]bool{}
	add := func(name string, needed bool) {
		c.chargeText(name)
		if c.failed() {
			return
		}
		was, known := required[name]
		required[name] = was || needed
		if !known {
			names = append(names, name)
		}
	}
	for _, properties := range c.find(all, "properties", jsontree.Object) {
		for _, name := range properties.Keys {
			add(name, false)
		}
	}
	for _, list := range c.find(all, "required", jsontree.Array) {
		for _, name := range list.Items {
			add(name.Text, true)
		}
	}
	valueOf := func(name string) *g.Rule {
		c.charge(len(all) * len(name) / 256)
		if c.failed() {
			return g.Alt()
		}
		schemas := make([]*node, len(all))
		for i, s := range all {
			schemas[i] = s.Get("properties").Get(name)
			if schemas[i] == nil {
				schemas[i] = s.Get("additionalProperties")
			}
		}
		return c.value(schemas)
	}
	// The model may invent keys only if the schema names no property.
	if len(names) == 0 && (!all.has("properties") || all.has("additionalProperties")) {
		member := g.Seq(quoted(anyText), colon, valueOf(""))
		return enclose("{", g.Seq(member, g.Repeat(g.Seq(comma, member), 0, g.Unbounded)), true, "}")
	}

	// The rule is built from the last property to the first. For the properties from i on, first matches one member
	// or more, and later matches what may follow an earlier member: a comma and first, or nothing if none is required.
	first := g.Alt()
	later := g.Seq()
	members := make([]*g.Rule, len(names))
	for i, name := range names {
		members[i] = g.Seq(g.Text(jsontree.Quote(name)), colon, valueOf(name))
	}
	mayEnd := true
	for i, member := range slices.Backward(members) {
		if required[names[i]] {
			first = g.Seq(member, later)
			mayEnd = false
		} else {
			first = g.Alt(g.Seq(member, later), first)
		}
		later = g.Seq(comma, first)
		if mayEnd {
			later = g.Optional(later)
		}
	}
	return enclose("{", first, mayEnd, "}")
}

// arrayRule matches an array. The first items, which may have schemas of their own, get a rule each, and the rest share one.
func arrayRule(c *compilation, all conjunction) *g.Rule {
	fixed := 0
	for _, prefix := range c.find(all, "prefixItems", jsontree.Array) {
		fixed = max(fixed, len(prefix.Items))
	}
	itemAt := func(index int) *g.Rule {
		if c.failed() {
			return g.Alt()
		}
		schemas := make([]*node, len(all))
		for i, s := range all {
			if prefix := s.Get("prefixItems"); prefix != nil && index < len(prefix.Items) {
				schemas[i] = prefix.Items[index]
				continue
			}
			schemas[i] = s.Get("items")
			if schemas[i].Is(jsontree.Array) {
				c.refuse("items", ` as a list; use "prefixItems"`)
			}
		}
		if index == 0 {
			return c.value(schemas)
		}
		return g.Seq(comma, c.value(schemas))
	}
	least, most := lengthBounds(c, all, "minItems", "maxItems")
	fixed = max(1, fixed)
	rest := g.Seq()
	switch {
	case most == g.Unbounded:
		rest = g.Repeat(itemAt(fixed), max(0, least-fixed), most)
	case least > most:
		return g.Alt()
	case most == 0:
		return g.Text("[]")
	case most > fixed:
		rest = g.Repeat(itemAt(fixed), max(0, least-fixed), most-fixed)
	default:
		fixed = most
	}
	for index := fixed - 1; index >= 0; index-- {
		rest = g.Seq(itemAt(index), rest)
		if index >= max(1, least) {
			rest = g.Optional(rest)
		}
	}
	return enclose("[", rest, least == 0, "]")
}
