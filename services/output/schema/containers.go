package schema

import (
	"slices"

	g "github.com/baton/baton/services/output/grammar"
	"github.com/baton/baton/services/output/jsontree"
)

// longestIndent is finite so that a model cannot write white space for ever.
const longestIndent = 32

var (
	space = g.Optional(g.Alt(g.Text(" "), g.Seq(g.Text("\n"), g.Repeat(g.Alt(g.Text(" "), g.Text("\t")), 0, longestIndent))))
	comma = g.Seq(g.Text(","), space)
	colon = g.Seq(g.Text(":"), g.Optional(g.Text(" ")))
)

func enclose(open string, members *g.Rule, mayBeEmpty bool, end string) *g.Rule {
	inside := g.Seq(space, members, space)
	if mayBeEmpty {
		inside = g.Optional(inside)
	}
	return g.Seq(g.Text(open), inside, g.Text(end))
}

func (c *compilation) object(all conjunction) *g.Rule {
	var names []string
	required := map[string]bool{}
	add := func(name string, needed bool) {
		if !c.read(name) {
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
		if !c.spend(len(all) * len(name) / 256) {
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
	// Only a schema that names no property gets keys of the model's own.
	if len(names) == 0 && (!all.has("properties") || all.has("additionalProperties")) {
		member := g.Seq(quoted(anyText), colon, valueOf(""))
		return enclose("{", g.Seq(member, g.Repeat(g.Seq(comma, member), 0, g.Unbounded)), true, "}")
	}

	// From each property on: first is one member or more, and later is what may follow a member.
	first, later := g.Alt(), g.Seq()
	members := make([]*g.Rule, len(names))
	for i, name := range names {
		members[i] = g.Seq(g.Text(jsontree.Quote(name)), colon, valueOf(name))
	}
	mayEnd := true
	for i, member := range slices.Backward(members) {
		if required[names[i]] {
			first, mayEnd = g.Seq(member, later), false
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

func (c *compilation) array(all conjunction) *g.Rule {
	fixed := 0
	for _, prefix := range c.find(all, "prefixItems", jsontree.Array) {
		fixed = max(fixed, len(prefix.Items))
	}
	itemAt := func(index int) *g.Rule {
		if c.err != nil {
			return g.Alt()
		}
		schemas := make([]*node, len(all))
		for i, s := range all {
			if prefix := s.Get("prefixItems"); prefix != nil && index < len(prefix.Items) {
				schemas[i] = prefix.Items[index]
			} else if schemas[i] = s.Get("items"); schemas[i].Is(jsontree.Array) {
				c.refuse("items", ` as a list; use "prefixItems"`)
			}
		}
		if index == 0 {
			return c.value(schemas)
		}
		return g.Seq(comma, c.value(schemas))
	}
	least, most := c.lengths(all, "minItems", "maxItems")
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
