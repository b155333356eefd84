package openai

import (
	"bytes"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/gateway/internal/api"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/testkit"
)

// Any body is either refused as the client's fault, or can be sent on to a worker and to a fallback endpoint.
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
		b, request, err := readRequest(bytes.NewReader(data), chat)
		if err != nil {
			if refusal := b.renameField(err, chat); refusal.Code != codes.InvalidArgument || !strings.Contains(refusal.Message, refusal.Field) {
				t.Fatalf("got %+v", refusal)
			}
			return
		}
		generate := &batonv1.GenerateRequest{Prompts: request.Prompts, Parameters: request.Parameters}
		for _, message := range []proto.Message{request.Chat, generate} {
			if _, err := proto.Marshal(message); err != nil {
				t.Fatal(err)
			}
		}
		if _, _, err := EncodeRequest(request); err != nil && api.AsError(err).Code != codes.InvalidArgument {
			t.Fatal(err)
		}
	})
}

func TestOpenAIsCacheFieldsBecomeBreakpointsAndAreForwardedAsTheyCame(t *testing.T) {
	const messages = `"messages": [{"role": "user", "content": [
		{"type": "text", "text": "a", "prompt_cache_breakpoint": {"mode": "explicit"}}]}]`
	for options, want := range map[string][2]string{
		`null`: {"30m", ""}, `{}`: {"30m", "30m"}, `{"mode": "explicit", "ttl": "1h"}`: {"1h", ""},
	} {
		_, request, err := readRequest(strings.NewReader(`{`+messages+`, "prompt_cache_options": `+options+"}"), true)
		testkit.Check(t, err)
		got := [2]string{request.Chat.GetMessages()[0].GetCacheControl().GetTtl(), request.CacheHints.GetCacheControl().GetTtl()}
		_, body, err := EncodeRequest(request)
		if got != want || err != nil || bytes.Contains(body, []byte("cache_control")) {
			t.Errorf("%s: got %q and %s, %v", options, got, body, err)
		}
		testkit.WantText(t, string(body), `"prompt_cache_breakpoint":{"mode":"explicit","ttl":"`+want[0])
	}
}
