package remote

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"slices"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
	"github.com/baton/baton/services/output/jsontree"
)

// drawing has the fields that both engines name alike. All are sent, since a server fills gaps with its model's defaults.
type drawing struct {
	Temperature       float64           `json:"temperature"`
	TopP              float64           `json:"top_p"`
	TopK              int32             `json:"top_k"`
	MinP              float64           `json:"min_p"`
	PresencePenalty   float64           `json:"presence_penalty"`
	FrequencyPenalty  float64           `json:"frequency_penalty"`
	RepetitionPenalty float64           `json:"repetition_penalty"`
	LogitBias         map[int32]float64 `json:"logit_bias,omitempty"`
	IgnoreEOS         bool              `json:"ignore_eos"`
	SkipControls      bool              `json:"skip_special_tokens"`
	SpaceControls     bool              `json:"spaces_between_special_tokens"`
}

func drawingOf(s *batonv1.Sampling) drawing {
	p, one := s.GetParameters(), new(1.0)
	d := drawing{
		Temperature: *cmp.Or(p.Temperature, one), TopP: *cmp.Or(p.TopP, one), TopK: cmp.Or(p.GetTopK(), -1), MinP: p.GetMinP(),
		PresencePenalty: p.GetPresencePenalty(), FrequencyPenalty: p.GetFrequencyPenalty(), RepetitionPenalty: *cmp.Or(p.RepetitionPenalty, one),
		LogitBias: p.GetLogitBias(), IgnoreEOS: p.GetIgnoreEos(), SkipControls: !s.GetRule().GetKeepControls(),
	}
	// Both refuse a top_p of 0, which keeps only the likeliest token.
	if d.TopP == 0 {
		d.TopP, d.TopK = 1, 1
	}
	return d
}

// saltOf hashes, since vLLM refuses a salt that is long or has a slash.
func saltOf(r Request) string {
	if r.Salt == "" {
		return ""
	}
	digest := sha256.Sum256([]byte(r.Salt))
	return hex.EncodeToString(digest[:])
}

// format is a node of one of XGrammar's structural tags.
type format struct {
	Type           string          `json:"type"`
	Format         *format         `json:"format,omitempty"`
	Begin          *string         `json:"begin,omitempty"`
	Content        *format         `json:"content,omitempty"`
	End            *string         `json:"end,omitempty"`
	Schema         json.RawMessage `json:"json_schema,omitempty"`
	Elements       []format        `json:"elements,omitempty"`
	Triggers       []string        `json:"triggers,omitempty"`
	Tags           []format        `json:"tags,omitempty"`
	Separator      string          `json:"separator,omitempty"`
	AtLeastOne     bool            `json:"at_least_one,omitempty"`
	StopAfterFirst bool            `json:"stop_after_first,omitempty"`
}

func tag(begin string, content format, end string) format {
	return format{Type: "tag", Begin: &begin, Content: &content, End: &end}
}

func schemaFormat(schema string) format {
	return format{Type: "json_schema", Schema: json.RawMessage(schema)}
}

// RuleOf says in a server's terms what formats.Grammar says in Baton's. The schemas must have passed formats.CheckSchemas.
func RuleOf(form *batonv1.AnswerForm, response *batonv1.ResponseFormat) *batonv1.AnswerRule {
	rule, c := &batonv1.AnswerRule{KeepControls: form.GetReasoning() != nil || form.GetCalls() != nil}, form.GetCalls()
	if formats.IsJSON(response) {
		rule.Schema = cmp.Or(response.GetSchema(), `{"type": "object"}`)
	}
	if c == nil {
		return rule
	}
	list := format{Type: "tags_with_separator", Separator: cmp.Or(c.GetBetween(), ","), AtLeastOne: true, StopAfterFirst: c.GetBetween() == ""}
	for _, tool := range c.GetTools() {
		list.Tags = append(list.Tags, tag(tool.GetName()+c.GetMiddle(), schemaFormat(objectSchema(tool.GetParameters())), ""))
	}
	whole := tag(c.GetTrigger()+c.GetOpen(), list, c.GetClose())
	switch {
	case c.GetRequired():
	case rule.GetSchema() != "":
		whole = format{Type: "or", Elements: []format{schemaFormat(rule.GetSchema()), whole}}
	default:
		whole = format{Type: "triggered_tags", Triggers: []string{c.GetTrigger()}, Tags: []format{whole}, StopAfterFirst: true}
	}
	rule.Schema, rule.StructuralTag = "", string(encode(format{Type: "structural_tag", Format: &whole}))
	return rule
}

// objectSchema keeps a schema that names no type from allowing other arguments than an object.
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
