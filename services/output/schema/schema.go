// Package schema compiles a JSON Schema into a grammar for constrained decoding.
//
// Every text that the grammar matches is valid under the schema. The reverse need not hold: an object that names
// properties gets no others, and numbers and white space have bounded lengths.
//
// Clients supply the schemas, and a small schema can expand into a huge grammar. So each step charges its cost to a
// budget for the whole request. This file has that budget and resolves $ref, allOf, anyOf and oneOf. values.go then
// chooses a rule by type, from containers.go, text.go or number.go. notation.go says how the values are written.
package schema

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strconv"
	"strings"

	g "github.com/baton/baton/services/output/grammar"
	"github.com/baton/baton/services/output/jsontree"
)

const (
	// MaxBytes is the size limit of one schema.
	MaxBytes = 256 << 10
	// maxWork is the budget of one request. A unit is roughly the cost of making one rule.
	maxWork = 400_000
	// maxReferences bounds the depth of recursion through nested schemas and references.
	maxReferences = 2048
)

var (
	errTooManyRules = errors.New("it expands into too many rules; simplify it, or send fewer schemas")
	errNoValueFits  = errors.New("no JSON value fits it")
	errNoObjectFits = errors.New("no JSON object fits it")
)

type node = jsontree.Value

// Compiler compiles the schemas of one request within one budget. Its zero value is ready to use.
type Compiler struct {
	work int
	// rulesByKey and patterns cache costly results across the request's schemas.
	rulesByKey map[string]*g.Rule
	patterns   map[quotedPattern]fragment
}

// Options say how a schema is read.
type Options struct {
	// Lenient ignores keywords that are malformed or cannot be enforced, instead of refusing the schema.
	Lenient bool
	// Object allows only an object at the top.
	Object bool
	// InOrder has an object's properties come in the schema's order, if all of them are required.
	InOrder bool
	// Notation is how the value is written; nil means JSON.
	Notation *Notation
}

// compilation is the state of compiling one schema. It keeps the first error, after which no more rules are made.
type compilation struct {
	*Compiler
	Options
	root *node
	// hasReferences is set if "$ref" appears anywhere in the schema.
	hasReferences bool
	// ids numbers the nodes, for the keys of rules.
	ids map[*node]int
	// rules has the rule of each conjunction. An entry is made before its rule is defined, so that a recursive schema finds it.
	rules map[string]*g.Rule
	depth int
	err   error

	// These say where in the schema the compilation is: how the value and its characters are written, and under which property.
	notation *Notation
	quoting  *Quoting
	property string
}

func newCompilation(c *Compiler, root *node, options Options) *compilation {
	if c.rulesByKey == nil {
		c.rulesByKey = map[string]*g.Rule{}
		c.patterns = map[quotedPattern]fragment{}
	}
	return &compilation{
		Compiler: c, Options: options, root: root,
		ids: map[*node]int{}, rules: map[string]*g.Rule{}, notation: cmp.Or(options.Notation, plainJSON),
	}
}

// Compile returns a rule that matches the texts of a schema's values.
func (c *Compiler) Compile(text string, options Options) (*g.Rule, error) {
	if len(text) > MaxBytes {
		return nil, fmt.Errorf("it has %d bytes, and may have %d", len(text), MaxBytes)
	}
	root, err := jsontree.Parse(text)
	if err != nil {
		return nil, err
	}
	run := newCompilation(c, root, options)
	run.hasReferences = strings.Contains(text, "$ref")
	schemas := []*node{root}
	if options.Object {
		schemas = append(schemas, objectSchema)
	}
	rule := run.value(schemas)
	compiled := run.grammarOf(rule)
	switch {
	case run.err != nil:
		return nil, run.err
	case compiled != nil:
		return rule, nil
	case options.Object:
		return nil, errNoObjectFits
	default:
		return nil, errNoValueFits
	}
}

// grammarOf makes a grammar of a rule, and charges for that. It returns nil if the rule matches no text.
func (c *compilation) grammarOf(rule *g.Rule) *g.Grammar {
	if c.failed() {
		return nil
	}
	compiled, err := g.New(rule)
	if err == nil {
		c.charge(compiled.Size() / 4)
	} else {
		// The grammar's size is not known, but the work so far bounds it.
		c.charge(c.work / 4)
	}
	return compiled
}

func (c *compilation) failed() bool { return c.err != nil }

func (c *compilation) fail(err error) {
	if c.err == nil {
		c.err = err
	}
}

// malformed fails for a keyword with an invalid value, unless the compilation is lenient.
func (c *compilation) malformed(keyword, must string) {
	if !c.Lenient {
		c.fail(fmt.Errorf("the keyword %q must be %s", keyword, must))
	}
}

// refuse fails for a keyword that cannot be enforced, unless the compilation is lenient.
func (c *compilation) refuse(keyword, detail string) {
	if !c.Lenient {
		c.fail(UnsupportedError{Keyword: keyword, Property: c.property, Detail: detail})
	}
}

// charge takes work from the request's budget, and fails the compilation if the budget runs out.
func (c *compilation) charge(work int) {
	c.work += work
	if c.work > maxWork {
		c.fail(errTooManyRules)
	}
}

// chargeText charges for a text that is about to be hashed, parsed or copied.
func (c *compilation) chargeText(text string) { c.charge(1 + len(text)/16) }

// cachedRule returns the rule with a key. Only the first call builds the rule and is charged for it.
func (c *compilation) cachedRule(key string, work int, build func() *g.Rule) *g.Rule {
	if c.rulesByKey[key] == nil {
		c.charge(work)
		if c.failed() {
			return g.Alt()
		}
		c.rulesByKey[key] = build()
	}
	return c.rulesByKey[key]
}

// conjunction is a list of schemas that one value must all satisfy, with $ref and allOf already flattened.
type conjunction []*node

func (all conjunction) has(keyword string) bool {
	return slices.ContainsFunc(all, func(s *node) bool { return s.Get(keyword) != nil })
}

// keywordFor returns one of the conjunction's keywords that constrain values of a type, or "" if it has none.
func (all conjunction) keywordFor(kind jsontree.Kind) string {
	for _, keyword := range typeKeywords[kind] {
		if all.has(keyword) {
			return keyword
		}
	}
	return ""
}

// flatten returns the schemas together with all schemas that they include through $ref and allOf. It skips nil schemas.
func (c *compilation) flatten(schemas []*node) (all conjunction) {
	seen := map[*node]bool{}
	for open := slices.Clone(schemas); len(open) > 0; open = open[1:] {
		c.charge(1)
		if c.failed() {
			break
		}
		s := open[0]
		if s == nil || seen[s] {
			continue
		}
		if !s.Is(jsontree.Object) && !s.Is(jsontree.Boolean) {
			if !c.Lenient {
				c.fail(fmt.Errorf("a schema must be an object, not a JSON %s", s.Kind))
			}
			continue
		}
		seen[s] = true
		all = append(all, s)
		// A nested $id would change the base that references are resolved against.
		if id := s.Get("$id"); id != nil && s != c.root && c.hasReferences && !strings.HasPrefix(id.Text, "#") {
			c.refuse("$id", " below the top of a schema with references")
		}
		for _, parts := range c.find(conjunction{s}, "allOf", jsontree.Array) {
			open = append(open, parts.Items...)
		}
		for _, reference := range c.find(conjunction{s}, "$ref", jsontree.String) {
			open = append(open, c.resolve(reference.Text))
		}
	}
	return all
}

// resolve returns the target of a $ref, which must be a JSON Pointer into the same schema.
func (c *compilation) resolve(reference string) *node {
	fragment, local := strings.CutPrefix(reference, "#")
	pointer, err := url.PathUnescape(fragment)
	steps := strings.Split(pointer, "/")
	target := c.root
	for _, step := range steps[1:min(len(steps), jsontree.MaxDepth+2)] {
		if i, err := strconv.Atoi(step); err == nil && target.Is(jsontree.Array) && i >= 0 && i < len(target.Items) {
			target = target.Items[i]
		} else {
			target = target.Get(strings.ReplaceAll(strings.ReplaceAll(step, "~1", "/"), "~0", "~"))
		}
	}
	if !local || err != nil || steps[0] != "" || target == nil {
		c.refuse("$ref", fmt.Sprintf(": %.80q is no pointer into this schema, such as #/$defs/name", reference))
		return nil
	}
	return target
}

// find returns a keyword's values in all schemas of a conjunction. A value of another kind is malformed.
func (c *compilation) find(all conjunction, keyword string, kind jsontree.Kind) (values []*node) {
	for _, s := range all {
		value := s.Get(keyword)
		if value == nil {
			continue
		}
		c.chargeText(value.Text)
		switch {
		case c.failed():
		case value.Is(kind):
			values = append(values, value)
		default:
			c.malformed(keyword, "a JSON "+string(kind))
		}
	}
	return values
}

// value returns the rule for the values that satisfy all of the schemas.
// decided holds the anyOf and oneOf lists from which an option has already been chosen and added to the schemas.
func (c *compilation) value(schemas []*node, decided ...*node) *g.Rule {
	all := c.flatten(schemas)
	key := c.keyOf(slices.Concat(all, decided))
	if c.rules[key] == nil {
		rule := new(g.Rule)
		c.rules[key] = rule
		c.depth++
		if c.depth > maxReferences {
			c.fail(fmt.Errorf("its references lead deeper than %d schemas", maxReferences))
		}
		if !c.failed() {
			rule.Define(c.alternatives(all, decided))
		}
		c.depth--
	}
	return c.rules[key]
}

// valueIn is value for a part of the current value that has its own notation.
func (c *compilation) valueIn(notation *Notation, schemas []*node) *g.Rule {
	return c.in(notation, func() *g.Rule { return c.value(schemas) })
}

// in builds a rule in another notation than the current one.
func (c *compilation) in(notation *Notation, build func() *g.Rule) *g.Rule {
	outer := c.notation
	c.notation = notation
	rule := build()
	c.notation = outer
	return rule
}

// keyOf returns a key for a set of nodes in the current notation. It does not depend on their order.
func (c *compilation) keyOf(nodes []*node) string {
	ids := make([]int, len(nodes))
	for i, n := range nodes {
		if c.ids[n] == 0 {
			c.ids[n] = len(c.ids) + 1
		}
		ids[i] = c.ids[n]
	}
	slices.Sort(ids)
	return fmt.Sprintf("%p %v", c.notation, ids)
}

// undecided returns the first anyOf or oneOf list of a conjunction that is not decided yet, or nil.
func (c *compilation) undecided(all conjunction, decided []*node) (keyword string, list *node) {
	for _, keyword := range []string{"anyOf", "oneOf"} {
		for _, list := range c.find(all, keyword, jsontree.Array) {
			if !slices.Contains(decided, list) {
				return keyword, list
			}
		}
	}
	return "", nil
}

// alternatives branches on the first undecided list. Each branch goes on to the remaining ones.
func (c *compilation) alternatives(all conjunction, decided []*node) *g.Rule {
	keyword, list := c.undecided(all, decided)
	if list == nil {
		return plainRule(c, all)
	}
	mayOverlap := keyword == "oneOf" && !c.Lenient && !mutuallyExclusive(c, all, list.Items)
	if mayOverlap {
		c.refuse(keyword, ` where a value could fit two options; use "anyOf"`)
	}
	var options []*g.Rule
	for _, option := range list.Items {
		options = append(options, c.value(append(slices.Clone(all), option), append(slices.Clone(decided), list)...))
	}
	return g.Alt(options...)
}
