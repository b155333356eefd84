package openaiclient_test

import (
	"strings"
	"testing"

	"github.com/baton/baton/services/openaiclient"
)

func TestAnEventBeyondTheLimitFailsTheStream(t *testing.T) {
	const size = 200 << 10
	stream := "data: 1\n\ndata: " + strings.Repeat("2", size) + "\n\ndata: [DONE]\n\n"
	for limit, want := range map[int]int{size / 2: 1, 2 * size: 2} {
		events, got := openaiclient.NewEvents(strings.NewReader(stream), limit), 0
		for range events.All() {
			got++
		}
		if whole := want == 2; got != want || events.Done != whole || (events.Err() == nil) != whole {
			t.Errorf("with a limit of %d: %d events, done %t, error %v", limit, got, events.Done, events.Err())
		}
	}
}
