package openaiclient

import (
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/baton/baton/services/testkit"
)

// readAll returns how many chunks a stream has before it ends, and the error that ends it.
func readAll(events *Events) (count int, err error) {
	for _, err := range Chunks[struct{ Text string }](events) {
		if err != nil {
			return count, err
		}
		count++
	}
	return count, nil
}

func eventsOf(stream string, maxBytes int) *Events {
	return NewEvents(io.NopCloser(strings.NewReader(stream)), maxBytes)
}

func TestAnEventBeyondTheLimitFailsTheStream(t *testing.T) {
	const size = 200 << 10
	stream := "data: {}\n\ndata: {\"text\": \"" + strings.Repeat("2", size) + "\"}\n\ndata: [DONE]\n\n"
	for limit, want := range map[int]int{size / 2: 1, 2 * size: 2} {
		events := eventsOf(stream, limit)
		got, err := readAll(events)
		complete := want == 2
		if got != want || events.done != complete || (err == nil) != complete {
			t.Errorf("with a limit of %d: %d events, done %t, error %v", limit, got, events.done, err)
		}
	}
}

func TestAnErrorEventEndsTheStreamWithItsMessageAndStatus(t *testing.T) {
	const before = `data: {"text": "error", "error": null}` + "\n\n"
	for object, want := range map[string]InlineError{
		`{"message": "too long", "code": 400}`:        {Status: 400, Message: "too long"},
		`{"code": "server_error", "message": "oops"}`: {Message: "oops"},
		`"overloaded"`: {Message: "overloaded"},
	} {
		count, err := readAll(eventsOf(before+`data: {"error": `+object+"}\n\n"+before, defaultMaxBytes))
		got, ok := errors.AsType[*InlineError](err)
		if !ok || count != 1 || got.Status != want.Status || got.Message != want.Message {
			t.Errorf("%s gave %d chunks and %#v", object, count, err)
		}
	}
	_, err := readAll(eventsOf("data: <html>\n\n", defaultMaxBytes))
	testkit.WantError(t, err, "not OpenAI's")
}
