package schema

import (
	"fmt"
	"slices"

	"github.com/baton/baton/services/output/jsontree"
)

// UnsupportedError names a keyword that cannot be enforced, and the nearest property above it, if there is one.
type UnsupportedError struct{ Keyword, Property, Detail string }

func (e UnsupportedError) Error() string {
	place := ""
	if e.Property != "" {
		place = fmt.Sprintf("in the property %.80q, ", e.Property)
	}
	return fmt.Sprintf("%sthe keyword %q cannot be enforced%s", place, e.Keyword, e.Detail)
}

// unsupported lists the keywords that can constrain a value in a way that this package cannot enforce. A keyword that is
// neither compiled nor listed here is an annotation and is ignored, as the specification requires.
var unsupported = []struct {
	keyword string
	// only is the type of the values that the keyword applies to, or "" for all.
	only jsontree.Kind
	// harmless, if set, reports whether the keyword's value, in the schema s, constrains nothing.
	harmless func(value, s *node) bool
}{
	{"not", "", isText("false")},
	{"if", "", func(_, s *node) bool { return s.Get("then") == nil && s.Get("else") == nil }},
	{"$dynamicRef", "", nil},
	{"$recursiveRef", "", nil},
	{"dependencies", jsontree.Object, allowsAll},
	{"dependentRequired", jsontree.Object, allowsAll},
	{"dependentSchemas", jsontree.Object, allowsAll},
	{"patternProperties", jsontree.Object, allowsAll},
	{"minProperties", jsontree.Object, isText("0")},
	{"maxProperties", jsontree.Object, nil},
	{"unevaluatedProperties", jsontree.Object, allowsAll},
	{"unevaluatedItems", jsontree.Array, allowsAll},
	{"additionalItems", jsontree.Array, func(_, s *node) bool { return !s.Get("items").Is(jsontree.Array) }},
	{"contains", jsontree.Array, nil},
	{"uniqueItems", jsontree.Array, isText("false")},
	{"multipleOf", jsontree.Number, func(value, s *node) bool { return value.Text == "1" && isText("integer")(s.Get("type"), s) }},
}

func isText(text string) func(value, s *node) bool {
	return func(value, _ *node) bool { return value != nil && value.Text == text }
}

func allowsAll(value, _ *node) bool {
	return value.Text == "true" || value.Is(jsontree.Object) && len(value.Keys) == 0
}

// refuseUnsupported refuses the unsupported keywords that really constrain a value of one of the types.
func refuseUnsupported(c *compilation, all conjunction, types []jsontree.Kind) {
	for _, u := range unsupported {
		applies := u.only == "" || slices.Contains(types, u.only) || u.only == jsontree.Number && slices.Contains(types, integer)
		for _, s := range all {
			value := s.Get(u.keyword)
			if applies && value != nil && (u.harmless == nil || !u.harmless(value, s)) {
				c.refuse(u.keyword, "")
			}
		}
	}
}
