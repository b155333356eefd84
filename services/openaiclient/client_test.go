package openaiclient

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/baton/baton/services/testkit"
)

func clientOf(t *testing.T, handler http.HandlerFunc) *Client {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	client := New(testkit.Must(ParseURL(server.URL)), "sesame", &http.Transport{})
	t.Cleanup(client.Close)
	return client
}

func TestABaseURLMayBeTheRootOrARoute(t *testing.T) {
	for _, path := range []string{"", "/", "/v1", "/v1/", "/v1/completions", "/v1/chat/completions"} {
		if got := testkit.Must(ParseURL("http://localhost:1" + path)).String(); got != "http://localhost:1/v1" {
			t.Errorf("%q became %s", path, got)
		}
	}
	_, err := ParseURL("localhost:1")
	testkit.WantError(t, err, "http or https")
}

func TestACallCarriesTheKeyAndItsReplyIsBounded(t *testing.T) {
	client := clientOf(t, func(w http.ResponseWriter, r *http.Request) {
		_, _ = fmt.Fprint(w, r.Method, " ", r.URL.Path, " ", r.Header.Get("Authorization"), " ", r.Header.Get("X-Request-Id"))
	})
	const want = "POST /v1/completions Bearer sesame r1"
	call := Call{Route: "completions", Body: []byte("{}"), RequestID: "r1", MaxBytes: len(want)}
	if got := string(testkit.Must(client.Fetch(t.Context(), call))); got != want {
		t.Errorf("the server saw %q", got)
	}
	call.MaxBytes--
	_, err := client.Fetch(t.Context(), call)
	testkit.WantError(t, err, "larger than")
}

func TestEveryFormOfErrorBodyGivesItsMessage(t *testing.T) {
	for _, c := range []struct {
		status                   int
		body, message, explained string
	}{
		{401, `{"error": {"message": "bad sesame", "code": "invalid_api_key"}}`, "bad sesame", "401 Unauthorized: bad [key]"},
		{400, `{"error": "no"}`, "no", "400 Bad Request: no"},
		{400, `{"object": "error", "message": "no"}`, "no", "400 Bad Request: no"},
		{503, `{"detail": "loading"}`, "loading", "503 Service Unavailable: loading"},
		{404, `{"detail": "Not Found"}`, "Not Found", "404 Not Found: check --url"},
		{502, `<html>`, "", "502 Bad Gateway"},
		{307, ``, "", "307 Temporary Redirect: check --url"},
	} {
		client := clientOf(t, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Location", "/elsewhere")
			http.Error(w, c.body, c.status)
		})
		_, err := client.Open(t.Context(), Call{Route: "models"})
		got, ok := errors.AsType[*StatusError](err)
		if !ok || got.Status != c.status || got.Message != c.message || client.Explain(t.Context(), err) != "models answered "+c.explained {
			t.Errorf("%s gave %#v", c.body, err)
		}
	}
}

func TestTheOutputLimitTakesTheNameThatTheServerAccepts(t *testing.T) {
	for _, c := range []struct {
		name string
		// accepts reports whether the server answers its nth call, which has that body.
		accepts             func(n int32, body string) bool
		wantCalls, wantGood int32
	}{
		{"the old name", func(_ int32, body string) bool { return strings.Contains(body, `"max_tokens":5`) }, 3, 3},
		{"the new name", func(_ int32, body string) bool { return strings.Contains(body, `"max_completion_tokens":5`) }, 4, 3},
		{"a refusal after a success is not repeated", func(n int32, _ string) bool { return n != 2 }, 3, 2},
		{"two refusals settle nothing", func(n int32, body string) bool { return n > 2 && strings.Contains(body, "max_tokens") }, 4, 2},
	} {
		var calls atomic.Int32
		client := clientOf(t, func(w http.ResponseWriter, r *http.Request) {
			if !c.accepts(calls.Add(1), string(testkit.Must(io.ReadAll(r.Body)))) {
				w.WriteHeader(http.StatusBadRequest)
				return
			}
			_, _ = io.WriteString(w, `data: {"choices": [{"delta": {"content": "a"}}]}`+"\n\ndata: [DONE]\n\n")
		})
		var good int32
		for range 3 {
			if _, err := client.Stream(t.Context(), Request{Messages: []Message{{Role: "user"}}, MaxTokens: 5}); err == nil {
				good++
			}
		}
		if calls.Load() != c.wantCalls || good != c.wantGood {
			t.Errorf("%s: %d calls and %d answers, want %d and %d", c.name, calls.Load(), good, c.wantCalls, c.wantGood)
		}
	}
}
