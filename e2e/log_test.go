package e2e

import (
	"encoding/json"
	"net/http"
	"strings"
	"syscall"
	"testing"

	"github.com/baton/baton/services/testkit"
)

func wantJSONLines(t *testing.T, log string) {
	t.Helper()
	for line := range strings.Lines(log) {
		if !json.Valid([]byte(line)) && !strings.HasPrefix(line, "Ready: ") {
			t.Errorf("the log has the line %s", line)
		}
	}
}

func TestTheErrorsOfGRPCGoThroughTheLog(t *testing.T) {
	b, s := up(t, "--engine=sim", "--sim-profile=instant", "--prefill=0", "--log-format=json", "--log-level=debug")
	url := s.url + "/baton/v1/generate/stream"
	const endless = `{"prompt": "a", "parameters": {"max_tokens": 4000, "ignore_eos": true}}`
	testkit.Eventually(t, "grpc-gateway fails to write to a client that has left", func() bool {
		request := testkit.Must(http.NewRequestWithContext(t.Context(), http.MethodPost, url, strings.NewReader(endless)))
		response, err := http.DefaultClient.Do(request)
		check(t, err)
		check(t, response.Body.Close())
		return strings.Contains(b.all.String(), "ERROR: Failed to ")
	})
	check(t, b.Process.Signal(syscall.SIGTERM))
	wantJSONLines(t, b.wantExit(0))
}
