package schema

import (
	"slices"
	"strconv"

	g "github.com/baton/baton/services/output/grammar"
	"github.com/baton/baton/services/output/jsontree"
)

const integer jsontree.Kind = "integer"

var allTypes = []jsontree.Kind{jsontree.Object, jsontree.Array, jsontree.String, jsontree.Number, integer, jsontree.Boolean, jsontree.Null}

// typeKeywords lists, for each type, the keywords that constrain only values of that type.
var typeKeywords = map[jsontree.Kind][]string{
	jsontree.Object: {"properties", "required", "additionalProperties", "propertyNames"},
	jsontree.Array:  {"items", "prefixItems", "minItems", "maxItems"},
	jsontree.String: {"pattern", "format", "minLength", "maxLength"},
	jsontree.Number: {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"},
}

// plainRule compiles a conjunction in which every anyOf and oneOf is decided.
func plainRule(c *compilation, all conjunction) *g.Rule {
	types := allowedTypes(c, all)
	refuseUnsupported(c, all, types)
	values, listed := listedValues(c, all)
	if listed {
		return enumRule(c, all, types, values)
	}
	return typesRule(c, all, meantTypes(all, types))
}

// meantTypes narrows the allowed types. Without "type" any is valid, but keywords such as "properties" show which the author meant.
func meantTypes(all conjunction, types []jsontree.Kind) []jsontree.Kind {
	meant := slices.DeleteFunc(slices.Clone(types), func(t jsontree.Kind) bool { return all.keywordFor(t) == "" })
	if len(types) == len(allTypes) && len(meant) > 0 {
		return meant
	}
	return types
}

func typesRule(c *compilation, all conjunction, types []jsontree.Kind) *g.Rule {
	n := c.notation
	var options []*g.Rule
	for _, t := range types {
		switch t {
		case jsontree.Object:
			options = append(options, n.enclose(objectRule(c, all)))
		case jsontree.Array:
			options = append(options, n.enclose(arrayRule(c, all)))
		case jsontree.String:
			options = append(options, stringRule(c, all))
		case jsontree.Number:
			options = append(options, n.enclose(numberRule(c, all, fractionDigits)))
		case integer:
			if !slices.Contains(types, jsontree.Number) {
				options = append(options, n.enclose(numberRule(c, all, 0)))
			}
		case jsontree.Boolean:
			options = append(options, n.enclose(n.scalars("true", "false")))
		case jsontree.Null:
			options = append(options, n.enclose(n.scalars("null")))
		}
	}
	return g.Alt(options...)
}

// allowedTypes returns the types that every schema of the conjunction allows.
func allowedTypes(c *compilation, all conjunction) []jsontree.Kind {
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
			c.chargeText(name.Text)
			if !c.failed() {
				allowed[jsontree.Kind(name.Text)] = true
			}
		}
		unknown := func(name *node) bool { return !slices.Contains(allTypes, jsontree.Kind(name.Text)) }
		if c.failed() || slices.ContainsFunc(names, unknown) {
			c.malformed("type", "object, array, string, number, integer, boolean or null, or a list of those")
			continue
		}
		types = slices.DeleteFunc(types, func(t jsontree.Kind) bool { return !allowed[t] && (t != integer || !allowed[jsontree.Number]) })
	}
	return types
}

// listedValues returns the values that every const and enum allows. listed is false if there is no such keyword.
func listedValues(c *compilation, all conjunction) (values []*node, listed bool) {
	lists := c.find(all, "enum", jsontree.Array)
	for _, s := range all {
		if constant := s.Get("const"); constant != nil {
			lists = append(lists, &node{Items: []*node{constant}})
		}
	}
	for i, list := range lists {
		allowed := map[string]bool{}
		for _, value := range list.Items {
			name := canonicalText(value)
			allowed[name] = true
			c.chargeText(name + value.Text)
			if c.failed() {
				return nil, true
			}
		}
		if i == 0 {
			values = slices.Clone(list.Items)
		}
		values = slices.DeleteFunc(values, func(value *node) bool { return !allowed[canonicalText(value)] })
	}
	return values, len(lists) > 0
}

// canonicalText returns a text by which equal values can be compared: it is the same for 1 and 1.0.
func canonicalText(value *node) string {
	if number, err := strconv.ParseFloat(value.Text, 64); err == nil && value.Is(jsontree.Number) {
		return strconv.FormatFloat(number+0, 'f', -1, 64)
	}
	return value.String()
}

// enumRule matches those of the listed values that also satisfy the conjunction's other keywords.
// A scalar is tested by matching it against the rule for its type.
func enumRule(c *compilation, all conjunction, types []jsontree.Kind, values []*node) *g.Rule {
	checks := map[jsontree.Kind]*g.Matcher{}
	var fitting []*node
	for _, value := range values {
		keyword := all.keywordFor(value.Kind)
		composite := value.Is(jsontree.Object) || value.Is(jsontree.Array)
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
				compiled := c.grammarOf(c.in(plainJSON, func() *g.Rule { return typesRule(c, all, []jsontree.Kind{value.Kind}) }))
				if compiled != nil {
					m = compiled.Matcher()
				}
				checks[value.Kind] = m
			}
			fits = m != nil && m.Fits(canonicalText(value))
		}
		c.charge(len(all) / 4)
		if c.failed() {
			break
		}
		if fits {
			fitting = append(fitting, value)
		}
	}
	for _, m := range checks {
		if m == nil {
			continue
		}
		c.charge(m.Work() / 16)
		if m.Err() != nil {
			c.charge(maxWork)
		}
	}
	return c.notation.constants(c, fitting...)
}

// tightestCount combines a keyword's values with pick, which is min or max. It returns absent if there are none.
func tightestCount(c *compilation, all conjunction, keyword string, absent int, pick func(a, b int) int) int {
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

// lengthBounds returns the bounds that a pair of keywords, such as minItems and maxItems, set.
func lengthBounds(c *compilation, all conjunction, minKeyword, maxKeyword string) (least, most int) {
	least = tightestCount(c, all, minKeyword, 0, func(a, b int) int { return max(a, b) })
	most = tightestCount(c, all, maxKeyword, g.Unbounded, func(a, b int) int { return min(a, b) })
	return least, most
}
