// Package jsontree parses JSON into a tree that keeps the order of keys and the spelling of numbers, which
// encoding/json's maps and floats lose. A model must see schemas and tool arguments as their author wrote them.
package jsontree

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
)

// MaxDepth is how deep objects and arrays may nest.
const MaxDepth = 64

// Kind is a JSON type, under JSON Schema's name for it.
type Kind string

// The kinds of value.
const (
	Null    Kind = "null"
	Boolean Kind = "boolean"
	Number  Kind = "number"
	String  Kind = "string"
	Array   Kind = "array"
	Object  Kind = "object"
)

// Value is one JSON value.
type Value struct {
	Kind Kind
	// Text is a string's content, or the source text of a number, boolean or null.
	Text string
	// Keys holds an object's keys in order. Items holds the values of those keys, or an array's elements.
	Keys  []string
	Items []*Value

	byKey map[string]*Value
}

// Get returns an object's member, or nil. v may be nil.
func (v *Value) Get(key string) *Value {
	if v == nil {
		return nil
	}
	return v.byKey[key]
}

// Is reports whether v, which may be nil, is of a kind.
func (v *Value) Is(kind Kind) bool { return v != nil && v.Kind == kind }

// Parse parses one JSON value. If an object repeats a key, the key keeps its first position and gets its last value.
func Parse(text string) (*Value, error) {
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.UseNumber()
	value, err := read(decoder, MaxDepth)
	if errors.Is(err, io.EOF) {
		return nil, errors.New("the JSON ends too early")
	}
	if err != nil {
		return nil, err
	}
	if _, err := decoder.Token(); !errors.Is(err, io.EOF) {
		return nil, errors.New("text follows the JSON value")
	}
	return value, nil
}

func read(decoder *json.Decoder, depthLeft int) (*Value, error) {
	token, err := decoder.Token()
	if err != nil {
		return nil, err
	}
	switch token := token.(type) {
	case bool:
		return &Value{Kind: Boolean, Text: strconv.FormatBool(token)}, nil
	case json.Number:
		return &Value{Kind: Number, Text: token.String()}, nil
	case string:
		return &Value{Kind: String, Text: token}, nil
	case json.Delim:
		if depthLeft == 0 {
			return nil, fmt.Errorf("the JSON nests deeper than %d levels", MaxDepth)
		}
		return readMembers(decoder, token == '{', depthLeft-1)
	default:
		return &Value{Kind: Null, Text: "null"}, nil
	}
}

func readMembers(decoder *json.Decoder, object bool, depthLeft int) (*Value, error) {
	v := &Value{Kind: Array}
	if object {
		v.Kind = Object
		v.byKey = map[string]*Value{}
	}
	for decoder.More() {
		var key string
		if object {
			token, err := decoder.Token()
			if err != nil {
				return nil, err
			}
			key, _ = token.(string)
		}
		item, err := read(decoder, depthLeft)
		if err != nil {
			return nil, err
		}
		if earlier := v.byKey[key]; earlier != nil {
			*earlier = *item
			continue
		}
		v.Items = append(v.Items, item)
		if object {
			v.Keys = append(v.Keys, key)
			v.byKey[key] = item
		}
	}
	_, err := decoder.Token()
	return v, err
}

// Quote returns text as a JSON string. Unlike json.Marshal, it does not escape <, > and &.
func Quote(text string) string {
	var quoted strings.Builder
	encoder := json.NewEncoder(&quoted)
	encoder.SetEscapeHTML(false)
	// A string always encodes.
	_ = encoder.Encode(text)
	return strings.TrimSuffix(quoted.String(), "\n")
}

// String returns v as JSON on one line, with a space after each comma and colon, as chat templates write JSON.
func (v *Value) String() string {
	switch v.Kind {
	case String:
		return Quote(v.Text)
	case Array, Object:
		members := make([]string, len(v.Items))
		for i, item := range v.Items {
			members[i] = item.String()
			if v.Kind == Object {
				members[i] = Quote(v.Keys[i]) + ": " + members[i]
			}
		}
		if v.Kind == Object {
			return "{" + strings.Join(members, ", ") + "}"
		}
		return "[" + strings.Join(members, ", ") + "]"
	default:
		return v.Text
	}
}
