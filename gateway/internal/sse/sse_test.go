package sse

import (
	"bytes"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/baton/baton/services/testkit"
)

func TestEventsWaitOnlyForThoseRightBehindThem(t *testing.T) {
	reply := httptest.NewRecorder()
	w := NewWriter(reply, httptest.NewRequest(http.MethodPost, "/", nil))
	if w.Started() || len(reply.Header()) > 0 {
		t.Fatalf("before any event, the headers are %v", reply.Header())
	}
	w.Event("", []byte(`{"a":`), []byte(`1}`))
	testkit.Check(t, w.Flush(true))
	if !w.Started() || reply.Body.Len() > 0 {
		t.Fatalf("sent %q though more follows", reply.Body)
	}
	w.Event("stop", []byte("{}"))
	testkit.Check(t, w.Flush(false))
	const want = "data: {\"a\":1}\n\nevent: stop\ndata: {}\n\n"
	if reply.Body.String() != want || !reply.Flushed || reply.Header().Get("Content-Type") != "text/event-stream" {
		t.Fatalf("sent %q with %v", reply.Body, reply.Header())
	}

	w.Event("", bytes.Repeat([]byte("a"), maxBuffered))
	testkit.Check(t, w.Flush(true))
	if reply.Body.Len() < maxBuffered {
		t.Error("a full buffer was not sent")
	}
}

func TestOnlyFetchGetsABlankLineAfterAKeepAlive(t *testing.T) {
	for mode, want := range map[string]string{"": ": keep-alive\n", "cors": ": keep-alive\n\n"} {
		reply := httptest.NewRecorder()
		request := httptest.NewRequest(http.MethodPost, "/", nil)
		request.Header.Set("Sec-Fetch-Mode", mode)
		w := NewWriter(reply, request)
		w.KeepAlive()
		testkit.Check(t, w.Flush(false))
		if reply.Body.String() != want {
			t.Errorf("in mode %q the keep-alive is %q", mode, reply.Body)
		}
	}
}
