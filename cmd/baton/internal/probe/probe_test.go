package probe

import (
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/baton/baton/services/openaiclient"
	"github.com/baton/baton/services/testkit"
)

const (
	role  = `data: {"choices": [{"delta": {"role": "assistant", "content": ""}}]}` + "\n\n"
	token = `data: {"choices": [{"delta": {"content": "a"}, "finish_reason": null}], "error": null}` + "\n\n"
	done  = "data: [DONE]\n\n"
)

func probe(t *testing.T, server *httptest.Server, c Config) (string, error) {
	t.Cleanup(server.Close)
	// A host name gives the probe a DNS phase.
	c.URL = testkit.Must(openaiclient.ParseURL(strings.Replace(server.URL, "127.0.0.1", "localhost", 1)))
	c.MaxTokens = 5
	c.Timeout = testkit.Patience
	p := New(c)
	if server.TLS != nil {
		trust := server.Client().Transport.(*http.Transport).TLSClientConfig.Clone()
		trust.ServerName = "example.com"
		p.transport.TLSClientConfig = trust
	}
	var out strings.Builder
	err := p.Report(t.Context(), 2, true, &out)
	return out.String(), err
}

func TestAProbeTellsThePhasesApartAndJudges(t *testing.T) {
	hosted := http.NewServeMux()
	hosted.HandleFunc("GET /v1/models", func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, `{"data": [{"id": "only"}]}`)
	})
	hosted.HandleFunc("POST /v1/chat/completions", func(w http.ResponseWriter, r *http.Request) {
		if !strings.Contains(string(testkit.Must(io.ReadAll(r.Body))), `"max_completion_tokens":5`) {
			http.Error(w, `{"error": {"message": "use max_completion_tokens"}}`, http.StatusBadRequest)
			return
		}
		_, _ = io.WriteString(w, role+token+token+done)
	})
	var r result
	text, err := probe(t, httptest.NewTLSServer(hosted), Config{TTFT: time.Hour})
	testkit.Check(t, errors.Join(err, json.Unmarshal([]byte(text), &r)))
	if r.DNS == nil || r.Connect == nil || r.TLS == nil || r.ITL == nil || r.Outside != nil || r.Model != "only" {
		t.Errorf("it printed %s", text)
	}
	text, err = probe(t, httptest.NewServer(hosted), Config{TTFT: time.Nanosecond})
	if !errors.Is(err, ErrMissed) || strings.Contains(text, "tls_ms") {
		t.Errorf("it printed %s, and ended with %v", text, err)
	}
}

func TestAFailedProbeIsNoMeasurement(t *testing.T) {
	for reply, want := range map[string]string{
		role + token: "ended before the answer",
		role + done:  "no token",
		`{"choices": [{"message": {"content": "a"}}]}`:                "no token",
		token + `data: {"error": {"message": "bad sesame"}}` + "\n\n": "bad [key]",
		"data: <html>\n\n": "not OpenAI's",
	} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, reply) }))
		text, err := probe(t, server, Config{Model: "m", Key: "sesame"})
		testkit.WantError(t, err, want)
		if text != "" || errors.Is(err, ErrMissed) {
			t.Errorf("%q printed %q", reply, text)
		}
	}
}
