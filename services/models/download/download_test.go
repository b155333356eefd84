package download

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/baton/baton/services/term/progress"
)

var content = bytes.Repeat([]byte("0123456789abcdefg"), 60)

// fetchFrom downloads content in ranges of 100 bytes, and returns the number of requests.
func fetchFrom(t *testing.T, serve http.HandlerFunc) (requests int, err error) {
	var count atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		count.Add(1)
		serve(w, r)
	}))
	defer server.Close()
	path := filepath.Join(t.TempDir(), "file")
	file := File{URL: server.URL, Path: path, Size: int64(len(content)), Verify: func(path string) error {
		return CheckSHA256(path, fmt.Sprintf("%x", sha256.Sum256(content)))
	}}
	err = (&transfer{File: file, partial: path + ".incomplete", rangeBytes: 100}).run(t.Context())
	if got, _ := os.ReadFile(path); err == nil && !bytes.Equal(got, content) {
		t.Errorf("the file holds %q", got)
	}
	return int(count.Load()), err
}

func TestALargeFileComesInBoundedRanges(t *testing.T) {
	requests, err := fetchFrom(t, func(w http.ResponseWriter, r *http.Request) {
		var first, last int
		if _, err := fmt.Sscanf(r.Header.Get("Range"), "bytes=%d-%d", &first, &last); err != nil || last-first >= 100 {
			w.WriteHeader(http.StatusBadRequest)
			return
		}
		http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(content))
	})
	if err != nil || requests != 11 {
		t.Errorf("%d requests gave %v", requests, err)
	}
}

func TestAServerMayIgnoreRanges(t *testing.T) {
	requests, err := fetchFrom(t, func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(content) })
	if err != nil || requests != 1 {
		t.Errorf("%d requests gave %v", requests, err)
	}
}

func TestProgressResetsTheTries(t *testing.T) {
	requests, err := fetchFrom(t, func(w http.ResponseWriter, r *http.Request) {
		var first int
		_, _ = fmt.Sscanf(r.Header.Get("Range"), "bytes=%d-", &first)
		// Every response breaks off before its Content-Length.
		w.Header().Set("Content-Range", fmt.Sprintf("bytes %d-%d/%d", first, len(content)-1, len(content)))
		w.Header().Set("Content-Length", fmt.Sprint(len(content)-first))
		w.WriteHeader(http.StatusPartialContent)
		_, _ = w.Write(content[first:min(first+128, len(content))])
	})
	if err != nil || requests <= maxFailures {
		t.Errorf("%d requests gave %v", requests, err)
	}
}

func TestHowOftenAndHowLongRetryTries(t *testing.T) {
	for name, c := range map[string]struct {
		failure error
		tries   int
		waited  time.Duration
	}{
		"a missing file":      {&StatusError{Code: 404}, 1, 0},
		"a full disk":         {&os.PathError{Err: errors.New("no space")}, 1, 0},
		"an unreachable host": {&net.OpError{Op: "dial", Err: errors.New("refused")}, 2, firstPause},
		"a silent host":       {context.DeadlineExceeded, 2, firstPause},
		"a failing server":    {&StatusError{Code: 503}, 6, 31 * firstPause},
		"a rate limit":        {&StatusError{Code: 429, RetryAfter: time.Minute}, 6, 5 * time.Minute},
		"a ban for an hour":   {&StatusError{Code: 429, RetryAfter: time.Hour}, 1, 0},
	} {
		synctest.Test(t, func(t *testing.T) {
			var output strings.Builder
			tries := 0
			started := time.Now()
			err := Retry(t.Context(), progress.To(&output), func() error {
				tries++
				return c.failure
			})
			if !errors.Is(err, c.failure) || tries != c.tries || time.Since(started) != c.waited {
				t.Errorf("%s: %d tries in %s gave %v", name, tries, time.Since(started), err)
			}
			if strings.Contains(output.String(), "Waiting 1m0s") != (name == "a rate limit") {
				t.Errorf("%s: it said %q", name, &output)
			}
		})
	}
}

func TestThePauseThatHeadersAskFor(t *testing.T) {
	now := time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)
	for _, c := range []struct {
		rateLimit, retryAfter string
		want                  time.Duration
	}{
		{`"api";r=0;t=55`, "", 55 * time.Second},
		{`"resolvers"; r=0; t=7`, "100", 7 * time.Second},
		{`"api";r=10;t=55`, "", 0},
		{`"api";r=10;t=55`, "3", 3 * time.Second},
		{"", "Thu, 01 Jan 2026 00:01:30 GMT", 90 * time.Second},
		{"", "-5", 0},
		{"soon", "soon", 0},
	} {
		if got := retryAfter(http.Header{"Ratelimit": {c.rateLimit}, "Retry-After": {c.retryAfter}}, now); got != c.want {
			t.Errorf("%+v gave %s", c, got)
		}
	}
}
