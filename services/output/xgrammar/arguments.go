package xgrammar

import (
	"errors"
	"slices"
	"strings"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
	"github.com/baton/baton/services/output/jsontree"
	"github.com/baton/baton/services/output/schema"
)

// styles has XGrammar's names for the notations that apply at every depth of the arguments, by their quote or by the start of their tags.
var styles = map[string]string{`<|"|>`: "gemma", "]<]minimax[>[<": "minimax_m3_xml"}

// These complete a sentence that begins with a tool.
var (
	errNotation   = errors.New("would take its arguments in a notation that XGrammar does not have")
	errRoot       = errors.New("has a schema that is more than a list of properties")
	errRestricted = errors.New("is strict, and has a pattern, a format or a length for a string that would be written without quotes")
)

// argumentsFormat matches the arguments of a call.
func argumentsFormat(c *batonv1.CallForm, tool *batonv1.Tool) (format, error) {
	parameters := objectSchema(tool.GetParameters())
	tags := c.GetTags()
	switch {
	case tags == nil && c.GetStringQuote() == "":
		return ofSchema(parameters, ""), nil
	case tags == nil && styles[c.GetStringQuote()] != "":
		return ofSchema(parameters, styles[c.GetStringQuote()]), nil
	case tags != nil && tags.GetItemKey() == "":
		return taggedArguments(tags, parameters, tool.GetStrict())
	}
	lead, isTag := strings.CutSuffix(tags.GetFirst(), tags.GetNext())
	if !isTag || styles[tags.GetNext()] == "" {
		return format{}, errNotation
	}
	return sequence(pattern(lead), ofSchema(parameters, styles[tags.GetNext()])), nil
}

// objectSchema adds the type "object" to a tool's schema that names no type, because a tool's arguments must be an object.
func objectSchema(schema string) string {
	tree, err := jsontree.Parse(schema)
	switch {
	case err != nil || len(tree.Keys) == 0:
		return `{"type": "object", "properties": {}}`
	case slices.Contains(tree.Keys, "type"):
		return tree.String()
	default:
		return `{"type": "object", ` + tree.String()[1:]
	}
}

// taggedArguments matches arguments that each have tags of their own. The required ones come first, in the schema's order.
// The others follow in any order, since a tag that had each of them at most once would grow with the square of their number.
func taggedArguments(tags *batonv1.ArgumentTags, parameters string, strict bool) (format, error) {
	root, err := jsontree.Parse(parameters)
	if err != nil {
		return format{}, err
	}
	properties := root.Get("properties")
	combined := slices.ContainsFunc([]string{"$ref", "allOf", "anyOf", "oneOf"}, func(key string) bool { return root.Get(key) != nil })
	if combined || !properties.Is(jsontree.Object) {
		return format{}, errRoot
	}

	types := schema.TypesOf(parameters)
	var required, others []format
	for i, name := range properties.Keys {
		property := types.Property(name)
		if strict && property.Strings().Restricted {
			return format{}, errRestricted
		}
		argument := sequence(literal(name), taggedValue(tags, property, withDefinitions(properties.Items[i], root)))
		if isRequired(root, name) {
			required = append(required, argument)
		} else {
			others = append(others, argument)
		}
	}

	if len(required)+len(others) == 0 {
		return pattern(tags.GetEmpty()), nil
	}
	mayBeEmpty := len(required) == 0
	if mayBeEmpty {
		required = []format{anyOf(others...)}
	}
	elements := []format{pattern(tags.GetFirst()), required[0]}
	for _, argument := range required[1:] {
		elements = append(elements, pattern(tags.GetNext()), argument)
	}
	if len(others) > 0 {
		elements = append(elements, repeated(sequence(pattern(tags.GetNext()), anyOf(others...))))
	}
	if mayBeEmpty {
		return anyOf(sequence(elements...), pattern(tags.GetEmpty())), nil
	}
	return sequence(elements...), nil
}

func isRequired(root *jsontree.Value, name string) bool {
	list := root.Get("required")
	return list != nil && slices.ContainsFunc(list.Items, func(item *jsontree.Value) bool { return item.Text == name })
}

// taggedValue matches a value with both of its tags. A string has no quotes, and any other value is JSON.
func taggedValue(tags *batonv1.ArgumentTags, types schema.Types, valueSchema string) format {
	var options []format
	open, closing := pattern(tags.GetStringOpen()), pattern(tags.GetClose())
	texts := types.Strings()
	if texts.Others {
		terminator, _, _ := strings.Cut(tags.GetClose(), formats.AnyWord)
		text := tag(tags.GetStringOpen(), format{Type: "any_text"}, terminator)
		options = append(options, sequence(text, pattern(tags.GetClose()[len(terminator):])))
	} else if len(texts.Listed) > 0 {
		options = append(options, sequence(open, anyPattern(texts.Listed...), closing))
	}
	otherKinds := []jsontree.Kind{jsontree.Null, jsontree.Boolean, jsontree.Number, jsontree.Array, jsontree.Object}
	// Where a string has the same tags as other values, free text covers those too.
	covered := texts.Others && slices.Contains(tags.GetOtherOpens(), tags.GetStringOpen())
	if len(options) == 0 || !covered && slices.ContainsFunc(otherKinds, types.Allows) {
		options = append(options, sequence(anyPattern(tags.GetOtherOpens()...), ofSchema(valueSchema, ""), closing))
	}
	return anyOf(options...)
}

// withDefinitions returns a property's schema with the definitions of its tool's, to which it may refer.
func withDefinitions(property, root *jsontree.Value) string {
	text := property.String()
	for _, key := range []string{"$defs", "definitions"} {
		if definitions := root.Get(key); definitions != nil && len(property.Keys) > 0 && property.Get(key) == nil {
			text = "{" + jsontree.Quote(key) + ": " + definitions.String() + ", " + text[1:]
		}
	}
	return text
}
