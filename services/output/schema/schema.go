// Package schema turns a JSON Schema into a grammar, all of whose texts are valid under it.
//
// The grammar need not allow every valid text: keys come in the schema's order, and
// numbers and white space have bounded lengths.
package schema

import (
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
	// maxWork bounds the rules made for one request. allOf and anyOf can multiply them.
	maxWork       = 400_000
	maxReferences = 2048
)

// unsupported keywords constrain a value in a way that no grammar here enforces. Keywords that
// are neither these nor compiled are annotations, as the specification has it.
var unsupported = []string{
	"not", "if", "dependencies", "dependentRequired", "dependentSchemas", "patternProperties", "propertyNames",
	"minProperties", "maxProperties", "unevaluatedProperties", "unevaluatedItems", "additionalItems",
	"contains", "uniqueItems", "multipleOf", "$dynamicRef", "$recursiveRef",
}

// UnsupportedError names a keyword that cannot be enforced.
type UnsupportedError struct{ Keyword, Detail string }

func (e UnsupportedError) Error() string {
	return fmt.Sprintf("the keyword %q cannot be enforced%s", e.Keyword, e.Detail)
}

type node = jsontree.Value

// Compiler compiles the schemas of one request within one budget. Its zero value is ready.
type Compiler struct {
	work int
	// shared holds costly rules by what they were made from.
	shared   map[string]*g.Rule
	patterns map[string]fragment
}

// Options say how a schema is read.
type Options struct {
	// Lenient leaves out the keywords that cannot be enforced, instead of refusing them.
	Lenient bool
	// Object allows only an object at the top.
	Object bool
}

// compilation is one schema's. After a failure, rules are made no further.
type compilation struct {
	*Compiler
	Options
	root   *node
	refers bool // somewhere in the schema
	ids    map[*node]int
	// rules holds each conjunction's rule from when it is begun, which ends recursion.
	rules map[string]*g.Rule
	depth int
	err   error
}

// Compile returns the rule for a schema's values.
func (c *Compiler) Compile(text string, options Options) (*g.Rule, error) {
	if len(text) > MaxBytes {
		return nil, fmt.Errorf("it has %d bytes, and may have %d", len(text), MaxBytes)
	}
	if c.shared == nil {
		c.shared, c.patterns = map[string]*g.Rule{}, map[string]fragment{}
	}
	root, err := jsontree.Parse(text)
	if err != nil {
		return nil, err
	}
	run := &compilation{Compiler: c, Options: options, root: root, refers: strings.Contains(text, "$ref"), ids: map[*node]int{}, rules: map[string]*g.Rule{}}
	schemas := []*node{root}
	if options.Object {
		object, _ := jsontree.Parse(`{"type": "object"}`)
		schemas = append(schemas, object)
	}
	rule := run.value(schemas)
	fixed := run.fix(rule)
	switch {
	case run.err != nil:
		return nil, run.err
	case fixed != nil:
		return rule, nil
	case options.Object:
		return nil, errors.New("no JSON object fits it")
	default:
		return nil, errors.New("no JSON value fits it")
	}
}

// fix returns nil if no text fits.
func (c *compilation) fix(rule *g.Rule) *g.Grammar {
	if c.err != nil {
		return nil
	}
	fixed, err := g.New(rule)
	if err == nil {
		c.spend(fixed.Size() / 4)
	} else {
		// Its size is not known, but is bounded by the work so far.
		c.spend(c.work / 4)
	}
	return fixed
}

func (c *compilation) fail(err error) {
	if c.err == nil {
		c.err = err
	}
}

func (c *compilation) malformed(keyword, must string) {
	if !c.Lenient {
		c.fail(fmt.Errorf("the keyword %q must be %s", keyword, must))
	}
}

func (c *compilation) refuse(keyword, detail string) {
	if !c.Lenient {
		c.fail(UnsupportedError{keyword, detail})
	}
}

// spend reports whether compiling may go on.
func (c *compilation) spend(work int) bool {
	c.work += work
	if c.work > maxWork {
		c.fail(errors.New("it expands into too many rules; simplify it, or send fewer schemas"))
	}
	return c.err == nil
}

// read is spend for a text that is about to be hashed, parsed or copied.
func (c *compilation) read(text string) bool { return c.spend(1 + len(text)/16) }

func (c *compilation) share(key string, work int, build func() *g.Rule) *g.Rule {
	if c.shared[key] == nil {
		if !c.spend(work) {
			return g.Alt()
		}
		c.shared[key] = build()
	}
	return c.shared[key]
}

// conjunction is the schemas that one value must all fit, with $ref and allOf unfolded.
type conjunction []*node

func (c *compilation) unfold(schemas []*node) (all conjunction) {
	seen := map[*node]bool{}
	for open := slices.Clone(schemas); len(open) > 0 && c.spend(1); open = open[1:] {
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
		seen[s], all = true, append(all, s)
		if id := s.Get("$id"); id != nil && s != c.root && c.refers && !strings.HasPrefix(id.Text, "#") {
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

// find returns a keyword's values, which must be of a kind.
func (c *compilation) find(all conjunction, keyword string, kind jsontree.Kind) (values []*node) {
	for _, s := range all {
		switch value := s.Get(keyword); {
		case value == nil || !c.read(value.Text):
		case value.Is(kind):
			values = append(values, value)
		default:
			c.malformed(keyword, "a JSON "+string(kind))
		}
	}
	return values
}

// value returns the rule for the values that fit all of the schemas. decided holds the
// anyOf and oneOf lists of which an option is already among them.
func (c *compilation) value(schemas []*node, decided ...*node) *g.Rule {
	all := c.unfold(schemas)
	key := c.keyOf(slices.Concat(all, decided))
	if c.rules[key] == nil {
		rule := new(g.Rule)
		c.rules[key] = rule
		c.depth++
		if c.depth > maxReferences {
			c.fail(fmt.Errorf("its references lead deeper than %d schemas", maxReferences))
		}
		if c.err == nil {
			rule.Define(c.alternatives(all, decided))
		}
		c.depth--
	}
	return c.rules[key]
}

func (c *compilation) keyOf(nodes []*node) string {
	ids := make([]int, len(nodes))
	for i, n := range nodes {
		if c.ids[n] == 0 {
			c.ids[n] = len(c.ids) + 1
		}
		ids[i] = c.ids[n]
	}
	slices.Sort(ids)
	return fmt.Sprint(ids)
}

func (c *compilation) alternatives(all conjunction, decided []*node) *g.Rule {
	for _, keyword := range []string{"anyOf", "oneOf"} {
		for _, list := range c.find(all, keyword, jsontree.Array) {
			if slices.Contains(decided, list) {
				continue
			}
			if keyword == "oneOf" && !c.Lenient && !c.exclusive(all, list.Items) {
				c.refuse(keyword, ` where a value could fit two options; use "anyOf"`)
			}
			var options []*g.Rule
			for _, option := range list.Items {
				options = append(options, c.value(append(slices.Clone(all), option), append(slices.Clone(decided), list)...))
			}
			return g.Alt(options...)
		}
	}
	return c.plain(all)
}
