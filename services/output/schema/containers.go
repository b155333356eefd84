package schema

import (
	"cmp"
	"slices"

	g "github.com/baton/baton/services/output/grammar"
	"github.com/baton/baton/services/output/jsontree"
)

// objectRule matches an object.
//
// Its properties may come in any order. If they had to follow the schema's, a model that wrote a later one first could
// no longer write an earlier optional one, and the grammar would have changed what the answer means.
func objectRule(c *compilation, all conjunction) *g.Rule {
	n := c.notation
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
			schemas[i] = propertySchema(s, name)
		}
		return c.valueIn(n.Members, schemas)
	}
	keySchemas := []*node{stringSchema}
	for _, s := range all {
		keySchemas = append(keySchemas, s.Get("propertyNames"))
	}
	// The model may invent keys only if the schema names no property.
	if len(names) == 0 && (!all.has("properties") || all.has("additionalProperties")) {
		member := g.Seq(c.valueIn(n.Keys, keySchemas), n.Colon, valueOf(""))
		return n.Object.enclose(g.Seq(member, g.Repeat(g.Seq(n.Object.Next, member), 0, g.Unbounded)), true)
	}

	keys, brackets := n.Keys, n.Object
	if len(keys.Strings) == 1 && !all.has("propertyNames") {
		// The keys' opening quote moves into the brackets. Otherwise the matcher would try every key after each space of indentation.
		unopened := *keys.Strings[0]
		brackets.First = g.Seq(brackets.First, unopened.Open)
		brackets.Next = g.Seq(brackets.Next, unopened.Open)
		unopened.Open = g.Seq()
		keys = &Notation{Strings: []*Quoting{&unopened}}
	}
	members := make([]g.Member, len(names))
	requiredCount := 0
	outer := c.property
	for i, name := range names {
		key := keys.texts(name)
		if all.has("propertyNames") {
			key = c.valueIn(n.Keys, append(slices.Clone(keySchemas), constSchema(name)))
		}
		c.property = name
		members[i] = g.Member{Rule: g.Seq(key, n.Colon, valueOf(name)), Required: required[name]}
		c.property = outer
		if required[name] {
			requiredCount++
		}
	}
	if c.InOrder && len(names) > 0 && requiredCount == len(names) {
		return brackets.enclose(inOrder(brackets.Next, members), false)
	}
	return brackets.enclose(g.Unordered(brackets.Next, members...), requiredCount == 0)
}

var (
	stringSchema, _ = jsontree.Parse(`{"type": "string"}`)
	objectSchema, _ = jsontree.Parse(`{"type": "object"}`)
)

func constSchema(text string) *node {
	schema, _ := jsontree.Parse(`{"const": ` + jsontree.Quote(text) + "}")
	return schema
}

// propertySchema returns what the schema s asks of an object's property, or nil.
func propertySchema(s *node, name string) *node {
	return cmp.Or(s.Get("properties").Get(name), s.Get("additionalProperties"))
}

// itemSchema returns what the schema s asks of an array's item, or nil.
func itemSchema(s *node, index int) *node {
	if prefix := s.Get("prefixItems"); prefix != nil && index < len(prefix.Items) {
		return prefix.Items[index]
	}
	return s.Get("items")
}

// arrayRule matches an array. The first items, which may have schemas of their own, get a rule each, and the rest share one.
func arrayRule(c *compilation, all conjunction) *g.Rule {
	n := c.notation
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
			schemas[i] = itemSchema(s, index)
			if schemas[i].Is(jsontree.Array) {
				c.refuse("items", ` as a list; use "prefixItems"`)
			}
		}
		if index == 0 {
			return c.valueIn(n.Members, schemas)
		}
		return g.Seq(n.Array.Next, c.valueIn(n.Members, schemas))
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
		return n.Array.Empty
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
	return n.Array.enclose(rest, least == 0)
}
