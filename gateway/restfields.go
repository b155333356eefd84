package gateway

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/jsonbody"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// checkUnknownFields refuses the unknown fields of a REST request that would change the answer if they were ignored: the fields that the
// OpenAI front end refuses, and known fields in OpenAI's place or shape. A malformed body is left for the marshaler to refuse.
func checkUnknownFields(body []byte) error {
	var fields, parameters jsonbody.Fields
	_ = json.Unmarshal(body, &fields)
	_ = json.Unmarshal(fields["parameters"], &parameters)
	for _, object := range []jsonbody.Fields{fields, parameters} {
		for _, name := range []string{"max_completion_tokens", "best_of"} {
			if object[name] != nil {
				return api.Unsupported(name, `use max_tokens and n, inside "parameters"`)
			}
		}
	}
	return cmp.Or(
		misplaced(fields, new(batonv1.Parameters), "inside"), misplaced(parameters, new(batonv1.PrefillRequest), "outside"),
		fields.Refusal(), parameters.Refusal(), checkMessages(fields["messages"]))
}

// misplaced refuses a field of the object that belongs in the message home.
func misplaced(object jsonbody.Fields, home proto.Message, where string) error {
	known := home.ProtoReflect().Descriptor().Fields()
	for _, name := range slices.Sorted(maps.Keys(object)) {
		if known.ByTextName(name) != nil || known.ByJSONName(name) != nil {
			return api.Invalid(name, "belongs "+where+` "parameters"`)
		}
	}
	return nil
}

func checkMessages(list json.RawMessage) error {
	type call struct{ Function *struct{} }
	var messages []struct {
		jsonbody.Unreadable
		Calls []call `json:"tool_calls"`
	}
	_ = json.Unmarshal(list, &messages)
	for i, m := range messages {
		field := fmt.Sprintf("messages[%d].", i)
		if err := m.Refusal(field); err != nil {
			return err
		}
		if slices.ContainsFunc(m.Calls, func(c call) bool { return c.Function != nil }) {
			return api.Invalid(field+"tool_calls", `take name and arguments directly, not inside "function"`)
		}
	}
	return nil
}
