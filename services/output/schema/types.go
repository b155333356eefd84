package schema

import (
	"slices"

	g "github.com/baton/baton/services/output/grammar"
	"github.com/baton/baton/services/output/jsontree"
)

// maxBranches bounds the work for one value. Past it, its anyOf and oneOf lists are ignored.
const maxBranches = 256

// Types says which types a schema allows for a value and for its members. A parser needs that for a notation that
// writes the string "1" and the number 1 alike. The zero Types allows every type everywhere.
type Types struct {
	root *node
	// branches has a conjunction for each way to decide the value's anyOf and oneOf lists.
	branches []conjunction
	kinds    []jsontree.Kind
}

// TypesOf returns the types of a schema. One that does not parse allows every type.
func TypesOf(text string) Types {
	root, err := jsontree.Parse(text)
	if err != nil {
		return Types{}
	}
	return newTypes(root, [][]*node{{root}})
}

// newTypes returns the types of a value that satisfies all the schemas of any one of the options.
func newTypes(root *node, options [][]*node) Types {
	c := newLookup(root)
	t := Types{root: root}
	visits := 0
	var branch func(schemas, decided []*node)
	branch = func(schemas, decided []*node) {
		visits++
		all := c.flatten(schemas)
		_, list := c.undecided(all, decided)
		if list == nil || visits+len(list.Items) > maxBranches {
			t.branches = append(t.branches, all)
			t.kinds = append(t.kinds, kindsOf(c, all)...)
			return
		}
		for _, option := range list.Items {
			branch(append(slices.Clone(all), option), append(slices.Clone(decided), list))
		}
	}
	for _, schemas := range options {
		branch(schemas, nil)
	}
	if c.failed() {
		return Types{}
	}
	return t
}

// newLookup returns a compilation for one question about a value. A parser asks about every value, so its budget is small.
func newLookup(root *node) *compilation {
	const lookupWork = 20_000
	return newCompilation(&Compiler{work: maxWork - lookupWork}, root, Options{Lenient: true})
}

func kindsOf(c *compilation, all conjunction) (kinds []jsontree.Kind) {
	types := allowedTypes(c, all)
	values, listed := listedValues(c, all)
	if !listed {
		return meantTypes(all, types)
	}
	for _, value := range values {
		kinds = append(kinds, value.Kind)
	}
	return kinds
}

// Allows reports whether the value may be of a kind. For a number it is enough that integers are allowed.
func (t Types) Allows(kind jsontree.Kind) bool {
	return len(t.kinds) == 0 || slices.Contains(t.kinds, kind) || kind == jsontree.Number && slices.Contains(t.kinds, integer)
}

// Strings describes the strings that a value may be.
type Strings struct {
	// Listed has those that an enum or a const names.
	Listed []string
	// Others is set if the value may be other strings too, and Restricted if a pattern, a format or a length then applies.
	Others, Restricted bool
}

// Strings returns which strings the value may be.
func (t Types) Strings() Strings {
	s := Strings{Others: len(t.branches) == 0}
	c := newLookup(t.root)
	for _, all := range t.branches {
		values, listed := listedValues(c, all)
		for _, value := range values {
			if value.Is(jsontree.String) {
				s.Listed = append(s.Listed, value.Text)
			}
		}
		if !listed && slices.Contains(kindsOf(c, all), jsontree.String) {
			s.Others = true
			s.Restricted = s.Restricted || slices.ContainsFunc([]string{"pattern", "format", "minLength", "maxLength"}, all.has)
		}
	}
	return s
}

// Accepts reports whether a value is valid under the schema. If that takes too much work to tell, only the value's type counts.
func (t Types) Accepts(value *jsontree.Value) bool {
	if !t.Allows(value.Kind) || len(t.branches) == 0 {
		return t.Allows(value.Kind)
	}
	c := newLookup(t.root)
	options := make([]*g.Rule, len(t.branches))
	for i, all := range t.branches {
		options[i] = c.value(all)
	}
	compiled := c.grammarOf(g.Alt(options...))
	if compiled == nil {
		return c.failed()
	}
	m := compiled.Matcher()
	return m.Fits(value.String()) || m.Err() != nil
}

// Property returns the types of an object's property.
func (t Types) Property(name string) Types {
	// A branch that names other properties cannot have this one.
	mayHave := func(all conjunction) bool {
		namesAny := false
		for _, s := range all {
			properties := s.Get("properties")
			if properties.Get(name) != nil {
				return true
			}
			namesAny = namesAny || properties != nil && len(properties.Keys) > 0
		}
		return !namesAny || all.has("additionalProperties")
	}
	return t.member(jsontree.Object, mayHave, func(s *node) *node { return propertySchema(s, name) })
}

// Item returns the types of an array's item.
func (t Types) Item(index int) Types {
	return t.member(jsontree.Array, func(conjunction) bool { return true }, func(s *node) *node { return itemSchema(s, index) })
}

func (t Types) member(container jsontree.Kind, mayHave func(conjunction) bool, schemaIn func(*node) *node) Types {
	c := newLookup(t.root)
	var options [][]*node
	for _, all := range t.branches {
		if !mayHave(all) || !slices.Contains(allowedTypes(c, all), container) {
			continue
		}
		schemas := make([]*node, len(all))
		for i, s := range all {
			schemas[i] = schemaIn(s)
		}
		options = append(options, schemas)
	}
	return newTypes(t.root, options)
}
