package inprocess

import (
	"context"
	"encoding/json"
	"io"
	"maps"
	"net/http"
	"strings"
	"testing"
)

type reply struct {
	t      *testing.T
	status int
	header http.Header
	body   string
}

func (c *cluster) try(ctx context.Context, method, path, body, key string) (reply, error) {
	request, err := http.NewRequestWithContext(ctx, method, c.url+path, strings.NewReader(body))
	if err != nil {
		return reply{}, err
	}
	maps.Copy(request.Header, c.header)
	if key != "" {
		request.Header.Set("Authorization", "Bearer "+key)
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return reply{}, err
	}
	defer func() { _ = response.Body.Close() }()
	content, err := io.ReadAll(response.Body)
	return reply{c.t, response.StatusCode, response.Header, string(content)}, err
}

func (c *cluster) send(method, path, body, key string) reply {
	c.t.Helper()
	r, err := c.try(c.t.Context(), method, path, body, key)
	check(c.t, err)
	return r
}

func (c *cluster) post(path, body string) reply { return c.send(http.MethodPost, path, body, "") }
func (c *cluster) get(path string) reply        { return c.send(http.MethodGet, path, "", "") }

// events returns the data of a stream of server-sent events.
func (r reply) events() (data []string) {
	r.t.Helper()
	for event := range strings.SplitSeq(strings.TrimSuffix(r.body, "\n\n"), "\n\n") {
		if named, ok := strings.CutPrefix(event, "event: "); ok {
			var name string
			name, event, _ = strings.Cut(named, "\n")
			if !strings.HasPrefix(event, `data: {"type":"`+name+`"`) {
				r.t.Errorf("the event %s has %s", name, event)
			}
		}
		payload, ok := strings.CutPrefix(event, "data: ")
		if !ok || r.header.Get("Content-Type") != "text/event-stream" {
			r.t.Fatalf("this is no event stream: %s", r.body)
		}
		data = append(data, payload)
	}
	return data
}

func decode[T any](t *testing.T, text string) (value T) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		t.Fatalf("%v: %s", err, text)
	}
	return value
}
