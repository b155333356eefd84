package schema

import (
	"slices"
	"strconv"

	g "github.com/baton/baton/services/output/grammar"
	"github.com/baton/baton/services/output/jsontree"
)

const integer jsontree.Kind = "integer"

var allTypes = []jsontree.Kind{jsontree.Object, jsontree.Array, jsontree.String, jsontree.Number, integer, jsontree.Boolean, jsontree.Null}

// typeKeywords constrain only values of one type.
var typeKeywords = map[jsontree.Kind][]string{
	jsontree.Object: {"properties", "required", "additionalProperties"},
	jsontree.Array:  {"items", "prefixItems", "minItems", "maxItems"},
	jsontree.String: {"pattern", "format", "minLength", "maxLength"},
	jsontree.Number: {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"},
}

func (all conjunction) has(keyword string) bool {
	return slices.ContainsFunc(all, func(s *node) bool { return s.Get(keyword) != nil })
}

func (all conjunction) keywordFor(kind jsontree.Kind) string {
	for _, keyword := range typeKeywords[kind] {
		if all.has(keyword) {
			return keyword
		}
	}
	return ""
}

// plain compiles schemas that leave no choice of option.
func (c *compilation) plain(all conjunction) *g.Rule {
	for _, s := range all {
		for _, keyword := range unsupported {
			if value := s.Get(keyword); value != nil && (keyword != "uniqueItems" || value.Text != "false") {
				c.refuse(keyword, "")
			}
		}
	}
	types := c.types(all)
	if values, listed := c.constants(all); listed {
		return c.enumerate(all, types, values)
	}
	// Without "type", the keywords say what the author had in mind.
	if meant := slices.DeleteFunc(slices.Clone(types), func(t jsontree.Kind) bool { return all.keywordFor(t) == "" }); len(types) == len(allTypes) && len(meant) > 0 {
		types = meant
	}
	return c.ofTypes(all, types)
}

func (c *compilation) ofTypes(all conjunction, types []jsontree.Kind) *g.Rule {
	var options []*g.Rule
	for _, t := range types {
		switch t {
		case jsontree.Object:
			options = append(options, c.object(all))
		case jsontree.Array:
			options = append(options, c.array(all))
		case jsontree.String:
			options = append(options, c.text(all))
		case jsontree.Number:
			options = append(options, c.number(all, fractionDigits))
		case integer:
			if !slices.Contains(types, jsontree.Number) {
				options = append(options, c.number(all, 0))
			}
		case jsontree.Boolean:
			options = append(options, g.Text("true"), g.Text("false"))
		case jsontree.Null:
			options = append(options, g.Text("null"))
		}
	}
	return g.Alt(options...)
}

// types returns those that every schema allows.
func (c *compilation) types(all conjunction) []jsontree.Kind {
	types := slices.Clone(allTypes)
	for _, s := range all {
		if s.Text == "false" {
			return nil
		}
		stated := s.Get("type")
		if stated == nil {
			continue
		}
		names := stated.Items
		if !stated.Is(jsontree.Array) {
			names = []*node{stated}
		}
		allowed := map[jsontree.Kind]bool{}
		for _, name := range names {
			if c.read(name.Text) {
				allowed[jsontree.Kind(name.Text)] = true
			}
		}
		if c.err != nil || slices.ContainsFunc(names, func(name *node) bool { return !slices.Contains(allTypes, jsontree.Kind(name.Text)) }) {
			c.malformed("type", "object, array, string, number, integer, boolean or null, or a list of those")
			continue
		}
		types = slices.DeleteFunc(types, func(t jsontree.Kind) bool { return !allowed[t] && (t != integer || !allowed[jsontree.Number]) })
	}
	return types
}

// constants returns the values that every const and enum allows, if there is such a keyword.
func (c *compilation) constants(all conjunction) (values []*node, listed bool) {
	lists := c.find(all, "enum", jsontree.Array)
	for _, s := range all {
		if constant := s.Get("const"); constant != nil {
			lists = append(lists, &node{Items: []*node{constant}})
		}
	}
	for i, list := range lists {
		allowed := map[string]bool{}
		for _, value := range list.Items {
			name := identity(value)
			allowed[name] = true
			if !c.read(name + value.Text) {
				return nil, true
			}
		}
		if i == 0 {
			values = slices.Clone(list.Items)
		}
		values = slices.DeleteFunc(values, func(value *node) bool { return !allowed[identity(value)] })
	}
	return values, len(lists) > 0
}

// identity is the same for 1 and 1.0.
func identity(value *node) string {
	if number, err := strconv.ParseFloat(value.Text, 64); err == nil && value.Is(jsontree.Number) {
		return strconv.FormatFloat(number+0, 'f', -1, 64)
	}
	return value.String()
}

// enumerate keeps the values that fit the other keywords too.
func (c *compilation) enumerate(all conjunction, types []jsontree.Kind, values []*node) *g.Rule {
	checks := map[jsontree.Kind]*g.Matcher{}
	var texts []string
	for _, value := range values {
		keyword, composite := all.keywordFor(value.Kind), value.Is(jsontree.Object) || value.Is(jsontree.Array)
		fits := slices.Contains(types, value.Kind)
		if value.Is(jsontree.Number) && slices.Contains(types, integer) {
			exact, ok := rational(value)
			fits = fits || ok && exact.IsInt()
		}
		switch {
		case !fits || keyword == "":
		case composite:
			c.refuse(keyword, ` beside "enum" or "const"`)
		default:
			m, made := checks[value.Kind]
			if !made {
				if fixed := c.fix(c.ofTypes(all, []jsontree.Kind{value.Kind})); fixed != nil {
					m = fixed.Matcher()
				}
				checks[value.Kind] = m
			}
			fits = m != nil && m.Fits(identity(value))
		}
		if !c.spend(len(all) / 4) {
			break
		}
		if fits {
			texts = append(texts, value.String())
		}
	}
	for _, m := range checks {
		if m != nil && (!c.spend(m.Work()/16) || m.Err() != nil) {
			c.spend(maxWork)
		}
	}
	return g.Texts(texts...)
}

// count returns the tightest of a keyword's values: pick is min or max.
func (c *compilation) count(all conjunction, keyword string, absent int, pick func(a, b int) int) int {
	const largest = 1 << 30
	result := absent
	for i, value := range c.find(all, keyword, jsontree.Number) {
		number, err := strconv.ParseFloat(value.Text, 64)
		if err != nil || number < 0 {
			c.malformed(keyword, "0 or more")
		} else if n := int(min(number, largest)); i == 0 {
			result = n
		} else {
			result = pick(result, n)
		}
	}
	return result
}

// lengths returns the bounds that a pair of keywords set.
func (c *compilation) lengths(all conjunction, least, most string) (int, int) {
	return c.count(all, least, 0, func(a, b int) int { return max(a, b) }), c.count(all, most, g.Unbounded, func(a, b int) int { return min(a, b) })
}
