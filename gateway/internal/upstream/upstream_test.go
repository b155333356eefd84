package upstream

import (
	"errors"
	"io"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/openai"
	"github.com/baton/baton/services/openaiclient"
)

// Whatever an endpoint sends, the relay gets indexes that it can use, and either all finishes or none.
func FuzzEndpointStream(f *testing.F) {
	f.Add(`data: {"choices": [{"index": 1, "delta": {"tool_calls": [{"id": "1", "function": {"name": "f"}},` +
		` {"function": {"arguments": "{}"}}]}, "finish_reason": "eos"},` +
		`{"text": "a", "logprobs": {"tokens": ["a"], "token_logprobs": [null], "top_logprobs": [{"b": -1}]}, "finish_reason": "stop"}]}` +
		"\n\ndata: [DONE]\n")
	f.Add(": comment\n\ndata: {\"error\": {}}\n")
	f.Fuzz(func(t *testing.T, stream string) {
		var toolCalls [2]int32
		finishes := 0
		reader := openai.NewChunkReader(len(toolCalls), func(event *api.Event) error {
			if event.GetFinish() != nil {
				finishes++
			}
			known := &toolCalls[event.GetDelta().GetIndex()]
			for _, call := range event.GetDelta().GetToolCalls() {
				if call.GetIndex() < 0 || call.GetIndex() > *known {
					t.Fatalf("got %v", event)
				}
				*known = max(*known, call.GetIndex()+1)
			}
			return nil
		})
		err := read(openaiclient.NewEvents(strings.NewReader(stream), 1<<20), reader)
		if err == nil && finishes != len(toolCalls) || err != nil && finishes != 0 {
			t.Fatalf("%d choices finished, with %v", finishes, err)
		}
	})
}

func TestABrokenConnectionFailsOnlyAnUnfinishedAnswer(t *testing.T) {
	broken := errors.New("connection reset")
	for choice, want := range map[string]error{`{"text": "a"}`: broken, `{"text": "a", "finish_reason": "stop"}`: nil} {
		stream := io.MultiReader(strings.NewReader(`data: {"choices": [`+choice+"]}\n\n"), iotest.ErrReader(broken))
		reader := openai.NewChunkReader(1, func(*api.Event) error { return nil })
		if err := read(openaiclient.NewEvents(stream, 1<<20), reader); !errors.Is(err, want) {
			t.Errorf("after %s the error is %v, want %v", choice, err, want)
		}
	}
}
