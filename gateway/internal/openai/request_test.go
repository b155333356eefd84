package openai

import (
	"encoding/json"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/gateway/internal/relay"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// A body is either the client's fault, or can go on to a worker and to an endpoint.
func FuzzRequest(f *testing.F) {
	for _, seed := range []string{
		`{"prompt": [[1, 2], [3]], "logprobs": 2, "stop": "a", "n": 2, "logit_bias": {"1": -1}}`,
		`{"prompt": ["a", "\ud800"], "response_format": {"type": "json_object", "schema": {"const": "` + "\xff" + `"}}}`,
		`{"messages": [{"role": "user", "content": [{"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}]},
			{"role": "assistant", "content": null, "reasoning": "b", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{"}}]}],
			"tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}], "chat_template_kwargs": {"a": [1.5]},
			"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [{"function": {"name": "f"}}]}}}`,
		`{"messages": [null], "stop": [null], "max_tokens": 1e99}`, `null`, `[`,
	} {
		f.Add([]byte(seed), true)
		f.Add([]byte(seed), false)
	}
	f.Fuzz(func(t *testing.T, data []byte, chat bool) {
		var request relay.Request
		b, err := parse(data)
		if err == nil {
			request, err = b.request(chat)
		}
		if err != nil {
			if refusal := b.ownName(relay.AsError(err), chat); refusal.Code != codes.InvalidArgument || !strings.Contains(refusal.Message, refusal.Field) {
				t.Fatalf("got %+v", refusal)
			}
			return
		}
		for _, message := range []proto.Message{request.Chat, &batonv1.GenerateRequest{Prompts: request.Prompts, Parameters: request.Parameters}} {
			if _, err := proto.Marshal(message); err != nil {
				t.Fatal(err)
			}
		}
		if forwarded, err := bodyOf(request); err == nil {
			if _, err := json.Marshal(forwarded); err != nil {
				t.Fatal(err)
			}
		}
	})
}

// Whatever an endpoint sends, the relay gets indexes that it can use, and all finishes or none.
func FuzzEndpointStream(f *testing.F) {
	f.Add(`data: {"choices": [{"index": 1, "delta": {"tool_calls": [{"id": "1", "function": {"name": "f"}}, {"function": {"arguments": "{}"}}]}, "finish_reason": "eos"},` +
		`{"text": "a", "logprobs": {"tokens": ["a"], "token_logprobs": [null], "top_logprobs": [{"b": -1}]}, "finish_reason": "stop"}]}` + "\n\ndata: [DONE]\n")
	f.Add(": comment\n\ndata: {\"error\": {}}\n")
	f.Fuzz(func(t *testing.T, stream string) {
		var calls [2]int32
		finishes := 0
		r := reader{answers: make([]remoteAnswer, len(calls)), emit: func(event *batonv1.Event) error {
			if event.GetFinish() != nil {
				finishes++
			}
			known := &calls[event.GetDelta().GetIndex()]
			for _, call := range event.GetDelta().GetToolCalls() {
				if call.GetIndex() < 0 || call.GetIndex() > *known {
					t.Fatalf("got %v", event)
				}
				*known = max(*known, call.GetIndex()+1)
			}
			return nil
		}}
		if err := r.read(strings.NewReader(stream)); finishes != map[bool]int{true: len(calls)}[err == nil] {
			t.Fatalf("%d answers finished, with %v", finishes, err)
		}
	})
}
