// Package download fetches large files over HTTP, resuming where an earlier try stopped.
package download

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/baton/baton/services/progress"
)

const (
	attempts   = 5
	retryPause = 200 * time.Millisecond
	// A mirror may fetch a whole file before it sends the first byte.
	stallLimit = 5 * time.Minute
)

// File says what to fetch and where to put it.
type File struct {
	URL   string
	Token string // sent as a bearer token, but not to other hosts on a redirect
	Label string
	Path  string
	// Verify judges the finished download before it takes its final name.
	Verify func(path string) error
}

// StatusError is a server's refusal.
type StatusError struct {
	URL  string
	Code int
}

func (e *StatusError) Error() string {
	return fmt.Sprintf("%s answered %d %s", e.URL, e.Code, http.StatusText(e.Code))
}

// Temporary reports whether asking again may help.
func (e *StatusError) Temporary() bool {
	return e.Code >= http.StatusInternalServerError || e.Code == http.StatusTooManyRequests
}

// Fetch downloads f. The caller keeps other processes away from f.Path.
func Fetch(ctx context.Context, f File, display progress.Display) error {
	if err := os.MkdirAll(filepath.Dir(f.Path), 0o755); err != nil {
		return err
	}
	partial := f.Path + ".incomplete"
	var err error
	for attempt := range attempts {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(retryPause * time.Duration(attempt*attempt)):
		}
		var resumed bool
		if resumed, err = f.complete(ctx, partial, display); err != nil {
			if final(err) {
				break
			}
			continue
		}
		if err = f.Verify(partial); err == nil {
			return os.Rename(partial, f.Path)
		}
		// Only bytes kept from an earlier try are worth fetching again.
		if os.Remove(partial) != nil || !resumed {
			break
		}
	}
	return fmt.Errorf("download %s: %w", f.Label, err)
}

func final(err error) bool {
	if refusal, ok := errors.AsType[*StatusError](err); ok {
		return !refusal.Temporary()
	}
	_, onDisk := errors.AsType[*fs.PathError](err)
	return onDisk
}

// complete appends what partial lacks.
func (f File) complete(ctx context.Context, partial string, display progress.Display) (resumed bool, err error) {
	out, err := os.OpenFile(partial, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o644)
	if err != nil {
		return false, err
	}
	defer func() { err = errors.Join(err, out.Close()) }()
	have, err := out.Seek(0, io.SeekEnd)
	if err != nil {
		return false, err
	}

	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	stall := time.AfterFunc(stallLimit, func() { cancel(fmt.Errorf("no data for %s", stallLimit)) })
	defer stall.Stop()
	response, err := Get(ctx, f.URL, f.Token, have)
	if refusal, ok := errors.AsType[*StatusError](err); ok && refusal.Code == http.StatusRequestedRangeNotSatisfiable {
		return true, nil
	}
	if err != nil {
		return false, err
	}
	defer func() { _ = response.Body.Close() }()
	if !strings.HasPrefix(response.Header.Get("Content-Range"), fmt.Sprintf("bytes %d-", have)) {
		if err := out.Truncate(0); err != nil {
			return false, err
		}
		have = 0
	}

	total := response.ContentLength
	if total >= 0 {
		total += have
	}
	task := display.Start("Downloading "+f.Label, have, total)
	defer task.End()
	if _, err := io.Copy(io.MultiWriter(out, task, watchdog{stall}), response.Body); err != nil {
		return false, err
	}
	return have > 0, out.Sync()
}

// Get requests url from the given byte on. A refusal is a *StatusError.
func Get(ctx context.Context, url, token string, from int64) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	request.Header.Set("User-Agent", "baton")
	request.Header.Set("Accept-Encoding", "identity")
	if token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}
	if from > 0 {
		request.Header.Set("Range", fmt.Sprintf("bytes=%d-", from))
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, err
	}
	if response.StatusCode != http.StatusOK && response.StatusCode != http.StatusPartialContent {
		_ = response.Body.Close()
		return nil, &StatusError{URL: request.URL.Redacted(), Code: response.StatusCode}
	}
	return response, nil
}

// watchdog puts off its timer with every write.
type watchdog struct{ timer *time.Timer }

func (w watchdog) Write(p []byte) (int, error) {
	w.timer.Reset(stallLimit)
	return len(p), nil
}
