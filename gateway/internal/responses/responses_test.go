package responses

import (
	"bytes"
	"encoding/json"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/services/testkit"
)

func TestACustomToolsInputIsTheSameHoweverItIsCut(t *testing.T) {
	for _, escaped := range []string{``, `a\n\"b\\`, `\u00e9\ud83d\ude00é`, `\\ud83d`, `\ud83d x`, `\ud83d`, `\\\"`} {
		arguments := `{ "input" : "` + escaped + `" }`
		var want struct{ Input string }
		testkit.Check(t, json.Unmarshal([]byte(arguments), &want))
		for _, pieces := range [][]string{{arguments}, strings.Split(arguments, "")} {
			var decoder inputDecoder
			got := ""
			for _, piece := range pieces {
				got += decoder.add(piece)
			}
			if got != want.Input {
				t.Errorf("%q gave %q", pieces, got)
			}
		}
	}
}

// Any body is either refused as the client's fault, or can be sent on to a worker.
func FuzzRequest(f *testing.F) {
	for _, seed := range []string{
		`{"input": "a", "instructions": "b", "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "c"}]}]}`,
		`{"input": [{"type": "reasoning", "encrypted_content": "baton-v1:/w=="}, {"type": "function_call", "arguments": {}}, null]}`,
		`{"input": [{"type": "additional_tools", "tools": 1}], "tool_choice": {"type": "allowed_tools", "tools": [{}]}}`,
		`{"text": {"format": {"schema": {"const": "` + "\xff" + `"}}}, "stop": 1}`, `null`, `[`,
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

func TestTheItemsOfOneReplyBecomeOneMessage(t *testing.T) {
	const reasoning, call = `{"type": "reasoning", "summary": [{"type": "summary_text", "text": "r"}]}`, `{"type": "function_call"}`
	body := `{"input": [{"type": "mcp_list_tools"}, ` + strings.Join([]string{reasoning, call, reasoning, call}, ", ") + "]}"
	got := testkit.Must(translate(strings.NewReader(body))).request.Chat.GetMessages()
	if len(got) != 1 || got[0].GetReasoning() != "r\nr" || len(got[0].GetToolCalls()) != 2 {
		t.Errorf("got %v", got)
	}
}

func TestALongNamespaceIsRefusedBeforeItIsCopied(t *testing.T) {
	_, err := translate(strings.NewReader(`{"tools": [{"type": "namespace", "name": "` + strings.Repeat("n", 129) + `"}]}`))
	if err == nil || api.AsError(err).Field != "tools[0].name" {
		t.Errorf("got %v", err)
	}
}
