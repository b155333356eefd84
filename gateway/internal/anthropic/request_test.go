package anthropic

import (
	"bytes"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/gateway/internal/api"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/testkit"
)

const agentsTurn = `{"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"},
	"system": [{"type": "text", "text": "a"}, {"type": "text", "text": "b", "cache_control": {"type": "ephemeral", "ttl": "1h"}}],
	"tools": [{"name": "old"}, {"type": "web_search_20250305", "name": "web_search"}, {"name": "f", "cache_control": {"type": "ephemeral"}}],
	"messages": [
		{"role": "assistant", "content": [{"type": "thinking", "thinking": "t"}, {"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
		{"role": "user", "content": [{"type": "text", "text": "c"}, {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image"}],
			"cache_control": {"type": "ephemeral"}}, {"type": "document", "source": {"type": "text", "data": "d"}},
			{"type": "search_result", "source": "url", "title": "e", "content": [{"type": "text", "text": "f"}]},
			{"type": "document", "source": {"type": "content", "content": "g"}}]},
		{"role": "system", "content": [{"type": "tool_removal", "tool": {"name": "old"}},
			{"type": "tool_addition", "tool": {"definition": {"name": "new"}}}]}]}`

func TestAnAgentsTurnBecomesAChat(t *testing.T) {
	got := testkit.Must(translate(strings.NewReader(agentsTurn))).request
	want := new(batonv1.ChatRequest)
	testkit.Check(t, protojson.Unmarshal([]byte(`{"reasoning_effort": "high", "parameters": {}, "cache_hints": {},
		"tools": [{"name": "f", "cache_control": {}}, {"name": "new"}], "messages": [
		{"role": "system", "content": "a\nb", "cache_control": {"ttl": "1h"}},
		{"role": "assistant", "reasoning": "t", "tool_calls": [{"id": "1", "name": "f", "arguments": "{}"}]},
		{"role": "tool", "tool_call_id": "1", "content": "`+api.UnreadableResult+`", "cache_control": {}},
		{"role": "user", "content": "c\nd\ne\nf\ng"}]}`), want))
	if !proto.Equal(got.Chat, want) || len(got.Warnings) != 2 {
		t.Errorf("got %v with the warnings %q", got.Chat, got.Warnings)
	}
}

// Any body is either refused as the client's fault, or can be sent on to a worker.
func FuzzRequest(f *testing.F) {
	for _, seed := range []string{
		agentsTurn, `{"messages": [{"role": "system"}], "system": 1}`, `{"messages": [{"role": "user", "content": [null]}]}`,
		`{"messages": [{"role": "assistant", "content": [{"type": "tool_use", "input": "` + "\xff" + `"}]}]}`, `null`, `[`,
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		translated, err := translate(bytes.NewReader(data))
		if err == nil {
			testkit.Must(proto.Marshal(translated.request.Chat))
		} else if api.AsError(err).Code != codes.InvalidArgument {
			t.Fatal(err)
		}
	})
}
