package xgrammar

import (
	"encoding/json"
	"strings"

	"github.com/baton/baton/services/output/formats"
)

// format is a node of a structural tag.
type format struct {
	Type           string          `json:"type"`
	Format         *format         `json:"format,omitempty"`
	Value          string          `json:"value,omitempty"`
	Pattern        string          `json:"pattern,omitempty"`
	Begin          *string         `json:"begin,omitempty"`
	Content        *format         `json:"content,omitempty"`
	End            *string         `json:"end,omitempty"`
	Schema         json.RawMessage `json:"json_schema,omitempty"`
	Style          string          `json:"style,omitempty"`
	Elements       []format        `json:"elements,omitempty"`
	Excludes       []string        `json:"excludes,omitempty"`
	Triggers       []string        `json:"triggers,omitempty"`
	Tags           []format        `json:"tags,omitempty"`
	Rules          []dispatchRule  `json:"rules,omitempty"`
	Loop           *bool           `json:"loop,omitempty"`
	Separator      string          `json:"separator,omitempty"`
	AtLeastOne     bool            `json:"at_least_one,omitempty"`
	StopAfterFirst bool            `json:"stop_after_first,omitempty"`
}

// dispatchRule says what must follow a trigger.
type dispatchRule struct {
	trigger string
	then    format
}

// MarshalJSON writes the rule as a pair.
func (r dispatchRule) MarshalJSON() ([]byte, error) { return json.Marshal([]any{r.trigger, r.then}) }

func tag(begin string, content format, end string) format {
	return format{Type: "tag", Begin: &begin, Content: &content, End: &end}
}

func ofSchema(schema, style string) format {
	return format{Type: "json_schema", Schema: json.RawMessage(schema), Style: style}
}

// literal matches exactly one text. XGrammar takes an empty one only as a regular expression.
func literal(text string) format {
	if text == "" {
		return regex("()")
	}
	return format{Type: "const_string", Value: text}
}

func regex(pattern string) format { return format{Type: "regex", Pattern: pattern} }

// textWithout matches any text that does not contain a marker.
func textWithout(marker string) format { return format{Type: "any_text", Excludes: []string{marker}} }

func sequence(elements ...format) format { return combine("sequence", elements) }

func anyOf(elements ...format) format { return combine("or", elements) }

func combine(kind string, elements []format) format {
	if len(elements) == 1 {
		return elements[0]
	}
	return format{Type: kind, Elements: elements}
}

func optional(content format) format { return format{Type: "optional", Content: &content} }

// repeated matches its content any number of times, or not at all.
func repeated(content format) format { return format{Type: "star", Content: &content} }

var anyWord = regex(`[a-zA-Z0-9_.:-]{1,128}`)

// pattern matches a text of an output format, with a word in place of each formats.AnyWord.
func pattern(text string) format {
	before, after, hasWord := strings.Cut(text, formats.AnyWord)
	if !hasWord {
		return literal(text)
	}
	return sequence(literal(before), anyWord, pattern(after))
}

// anyPattern matches any one of the patterns, of which there must be at least one.
func anyPattern(texts ...string) format {
	options := make([]format, len(texts))
	for i, text := range texts {
		options[i] = pattern(text)
	}
	return anyOf(options...)
}
