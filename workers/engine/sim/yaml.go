package sim

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
)

// field is one key of a YAML mapping. Profiles are read node by node, instead of being unmarshalled into a struct, so that
// an error about a value's range can name its line.
type field struct {
	key      string
	required bool
	read     valueReader
}

// valueReader checks the value of a key and stores it.
type valueReader func(key string, value *yaml.Node) error

func errorAt(node *yaml.Node, format string, args ...any) error {
	return fmt.Errorf("line %d: %w", node.Line, fmt.Errorf(format, args...))
}

// lookup returns the value of a key in a mapping, following an alias, or nil if the key is absent.
func lookup(mapping *yaml.Node, key string) *yaml.Node {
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

// readMapping reads a mapping's values in the order of fields, whatever their order in the file. It refuses unknown and
// repeated keys. If the profile has a base, which supplies every value, no field is required. what names the mapping in
// errors.
func readMapping(what string, mapping *yaml.Node, hasBase bool, fields []field) error {
	keys := make([]string, len(fields))
	for i, f := range fields {
		keys[i] = f.key
	}
	if mapping.Kind != yaml.MappingNode {
		return errorAt(mapping, "%s must be a mapping with the keys %s", what, strings.Join(keys, ", "))
	}
	seen := map[string]bool{}
	for pair := range slices.Chunk(mapping.Content, 2) {
		key := pair[0].Value
		if !slices.Contains(keys, key) {
			return errorAt(pair[0], "%s has no key %q; its keys are %s", what, key, strings.Join(keys, ", "))
		}
		if seen[key] {
			return errorAt(pair[0], "%s is given twice; remove one", key)
		}
		seen[key] = true
	}
	for _, f := range fields {
		value := lookup(mapping, f.key)
		if value == nil && f.required && !hasBase {
			return errorAt(mapping, "%s lacks %s; add it, or name a base", what, f.key)
		}
		if value == nil {
			continue
		}
		if err := f.read(f.key, value); err != nil {
			return err
		}
	}
	return nil
}

func readName(to *string) valueReader {
	return func(key string, value *yaml.Node) error {
		if value.Kind != yaml.ScalarNode || value.Value == "" || value.Tag == "!!null" {
			return errorAt(value, "%s must be a name", key)
		}
		*to = value.Value
		return nil
	}
}

func readFloat(to *float64, lowest, highest float64) valueReader {
	return func(key string, value *yaml.Node) (err error) {
		*to, err = strconv.ParseFloat(value.Value, 64)
		if err != nil || !(*to >= lowest && *to <= highest) {
			return errorAt(value, "%s must be a number from %g to %g, not %q", key, lowest, highest, value.Value)
		}
		return nil
	}
}

func readInt(to *int, lowest, highest int) valueReader {
	return func(key string, value *yaml.Node) error {
		var n float64
		err := readFloat(&n, float64(lowest), float64(highest))(key, value)
		if err != nil || n != math.Trunc(n) {
			return errorAt(value, "%s must be a whole number from %d to %d, not %q", key, lowest, highest, value.Value)
		}
		*to = int(n)
		return nil
	}
}
