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
	errTooLarge   = errors.New("has more definitions than can be repeated for each of the arguments that refer to them")
)

// maxDefinitionBytes bounds the definitions in one structural tag. Each argument has its own copy of those that it needs.
const maxDefinitionBytes = 512 << 10

// argumentsFormat matches the arguments of a call. It takes the definitions that it copies from bytesLeft.
func argumentsFormat(c *batonv1.CallForm, tool *batonv1.Tool, bytesLeft *int) (format, error) {
	parameters := objectSchema(tool.GetParameters())
	tags := c.GetTags()
	switch {
	case tags == nil && c.GetStringQuote() == "":
		return ofSchema(parameters, ""), nil
	case tags == nil && styles[c.GetStringQuote()] != "":
		return ofSchema(parameters, styles[c.GetStringQuote()]), nil
	case tags != nil && tags.GetItemKey() == "":
		return taggedArguments(tags, parameters, tool.GetStrict(), bytesLeft)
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
func taggedArguments(tags *batonv1.ArgumentTags, parameters string, strict bool, bytesLeft *int) (format, error) {
	root, err := jsontree.Parse(parameters)
	if err != nil {
		return format{}, err
	}
	properties := root.Get("properties")
	combined := slices.ContainsFunc([]string{"$ref", "allOf", "anyOf", "oneOf"}, func(key string) bool { return root.Get(key) != nil })
	if combined || !properties.Is(jsontree.Object) || root.Get("additionalProperties").Is(jsontree.Object) && len(properties.Keys) == 0 {
		return format{}, errRoot
	}

	types := schema.TypesOf(parameters)
	var required, others []format
	for i, name := range properties.Keys {
		property := types.Property(name)
		if strict && property.Strings().Restricted {
			return format{}, errRestricted
		}
		valueSchema, err := withDefinitions(properties.Items[i], root, bytesLeft)
		if err != nil {
			return format{}, err
		}
		argument := sequence(literal(name), taggedValue(tags, property, valueSchema))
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

// withDefinitions returns a property's schema with those of its tool's definitions to which it refers, directly or not.
func withDefinitions(property, root *jsontree.Value, bytesLeft *int) (string, error) {
	// members has the definitions that are needed, as JSON, by the keyword that they are under.
	members := map[string][]string{}
	copied := map[*jsontree.Value]bool{}
	for open := references(property); len(open) > 0; open = open[1:] {
		steps := strings.Split(open[0], "/")
		if len(steps) < 3 || steps[0] != "#" || !slices.Contains(definitionKeywords, steps[1]) || property.Get(steps[1]) != nil {
			return "", errRoot
		}
		keyword, name := steps[1], steps[2]
		definition := root.Get(keyword).Get(name)
		if definition == nil {
			return "", errRoot
		}
		if copied[definition] {
			continue
		}
		copied[definition] = true
		member := jsontree.Quote(name) + ": " + definition.String()
		*bytesLeft -= len(member)
		if *bytesLeft < 0 {
			return "", errTooLarge
		}
		members[keyword] = append(members[keyword], member)
		open = append(open, references(definition)...)
	}

	text := property.String()
	for _, keyword := range definitionKeywords {
		if len(members[keyword]) > 0 {
			text = "{" + jsontree.Quote(keyword) + ": {" + strings.Join(members[keyword], ", ") + "}, " + text[1:]
		}
	}
	return text, nil
}

var definitionKeywords = []string{"$defs", "definitions"}

// references returns the value of each $ref in a schema.
func references(schema *jsontree.Value) (pointers []string) {
	if reference := schema.Get("$ref"); reference.Is(jsontree.String) {
		pointers = append(pointers, reference.Text)
	}
	for _, item := range schema.Items {
		pointers = append(pointers, references(item)...)
	}
	return pointers
}
