package engineclient

import (
	"cmp"
	"encoding/json"
	"slices"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
	"github.com/baton/baton/services/output/jsontree"
)

// structuralTag is a node of a structural tag, the grammar format of XGrammar, which both engines use for constrained decoding.
type structuralTag struct {
	Type           string          `json:"type"`
	Format         *structuralTag  `json:"format,omitempty"`
	Begin          *string         `json:"begin,omitempty"`
	Content        *structuralTag  `json:"content,omitempty"`
	End            *string         `json:"end,omitempty"`
	Schema         json.RawMessage `json:"json_schema,omitempty"`
	Elements       []structuralTag `json:"elements,omitempty"`
	Triggers       []string        `json:"triggers,omitempty"`
	Tags           []structuralTag `json:"tags,omitempty"`
	Separator      string          `json:"separator,omitempty"`
	AtLeastOne     bool            `json:"at_least_one,omitempty"`
	StopAfterFirst bool            `json:"stop_after_first,omitempty"`
}

func tag(begin string, content structuralTag, end string) structuralTag {
	return structuralTag{Type: "tag", Begin: &begin, Content: &content, End: &end}
}

func schemaFormat(schema string) structuralTag {
	return structuralTag{Type: "json_schema", Schema: json.RawMessage(schema)}
}

// ConstraintOf translates a request's tool calls and response format into a constraint that an external engine understands.
// It allows the same outputs as formats.Grammar does for in-process engines. The schemas must have passed formats.CheckSchemas.
func ConstraintOf(form *batonv1.AnswerForm, response *batonv1.ResponseFormat) *batonv1.AnswerRule {
	c := form.GetCalls()
	// The markers of reasoning and of tool calls may be special tokens, and the gateway needs their text to find them.
	rule := &batonv1.AnswerRule{KeepControls: form.GetReasoning() != nil || c != nil}
	if formats.IsJSON(response) {
		rule.Schema = cmp.Or(response.GetSchema(), `{"type": "object"}`)
	}
	if c == nil {
		return rule
	}
	list := structuralTag{
		Type: "tags_with_separator", Separator: cmp.Or(c.GetBetween(), ","), AtLeastOne: true, StopAfterFirst: c.GetBetween() == "",
	}
	for _, tool := range c.GetTools() {
		list.Tags = append(list.Tags, tag(tool.GetName()+c.GetMiddle(), schemaFormat(objectSchema(tool.GetParameters())), ""))
	}
	whole := tag(c.GetTrigger()+c.GetOpen(), list, c.GetClose())
	switch {
	case c.GetRequired(): // The output is tool calls and nothing else.
	case rule.GetSchema() != "": // The output is either JSON of the response format, or tool calls.
		whole = structuralTag{Type: "or", Elements: []structuralTag{schemaFormat(rule.GetSchema()), whole}}
	default: // The output is free text, until the trigger begins the tool calls.
		whole = structuralTag{Type: "triggered_tags", Triggers: []string{c.GetTrigger()}, Tags: []structuralTag{whole}, StopAfterFirst: true}
	}
	rule.Schema = ""
	rule.StructuralTag = string(encode(structuralTag{Type: "structural_tag", Format: &whole}))
	return rule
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
