package sim

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
)

// field is one key of a YAML mapping. Reading by hand gives every error its line.
type field struct {
	key      string
	required bool
	read     func(key string, value *yaml.Node) error
}

func atLine(node *yaml.Node, format string, args ...any) error {
	return fmt.Errorf("line %d: %w", node.Line, fmt.Errorf(format, args...))
}

// lookUp returns nil if the key is absent.
func lookUp(mapping *yaml.Node, key string) *yaml.Node {
	for pair := range slices.Chunk(mapping.Content, 2) {
		if mapping.Kind == yaml.MappingNode && pair[0].Value == key {
			if pair[1].Kind == yaml.AliasNode {
				return pair[1].Alias
			}
			return pair[1]
		}
	}
	return nil
}

// readMapping reads the fields in their own order. With a base, none is required.
func readMapping(what string, mapping *yaml.Node, hasBase bool, fields []field) error {
	keys := make([]string, len(fields))
	for i, f := range fields {
		keys[i] = f.key
	}
	if mapping.Kind != yaml.MappingNode {
		return atLine(mapping, "%s must be a mapping with the keys %s", what, strings.Join(keys, ", "))
	}
	seen := map[string]bool{}
	for pair := range slices.Chunk(mapping.Content, 2) {
		switch key := pair[0].Value; {
		case !slices.Contains(keys, key):
			return atLine(pair[0], "%s has no key %q; its keys are %s", what, key, strings.Join(keys, ", "))
		case seen[key]:
			return atLine(pair[0], "%s is given twice; remove one", key)
		default:
			seen[key] = true
		}
	}
	for _, f := range fields {
		if value := lookUp(mapping, f.key); value != nil {
			if err := f.read(f.key, value); err != nil {
				return err
			}
		} else if f.required && !hasBase {
			return atLine(mapping, "%s lacks %s; add it, or name a base", what, f.key)
		}
	}
	return nil
}

func text(to *string) func(string, *yaml.Node) error {
	return func(key string, value *yaml.Node) error {
		if value.Kind != yaml.ScalarNode || value.Value == "" || value.Tag == "!!null" {
			return atLine(value, "%s must be a name", key)
		}
		*to = value.Value
		return nil
	}
}

func number(to *float64, least, most float64) func(string, *yaml.Node) error {
	return func(key string, value *yaml.Node) (err error) {
		*to, err = strconv.ParseFloat(value.Value, 64)
		if err != nil || !(*to >= least && *to <= most) {
			return atLine(value, "%s must be a number from %g to %g, not %q", key, least, most, value.Value)
		}
		return nil
	}
}

func whole(to *int, least, most int) func(string, *yaml.Node) error {
	return func(key string, value *yaml.Node) error {
		var n float64
		if number(&n, float64(least), float64(most))(key, value) != nil || n != math.Trunc(n) {
			return atLine(value, "%s must be a whole number from %d to %d, not %q", key, least, most, value.Value)
		}
		*to = int(n)
		return nil
	}
}
