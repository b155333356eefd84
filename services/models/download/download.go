// Package download fetches files over HTTP. It resumes interrupted downloads, verifies them before they get
// their final name, and retries with back-off, honouring the server's rate limits.
package download

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/baton/baton/services/term/progress"
)

const (
	// stallTimeout is the longest wait for data. It is long because a mirror may fetch a whole file before it sends a byte.
	stallTimeout = 5 * time.Minute
	// maxRangeBytes bounds the range of one request, because Hugging Face answers 400 to a request for tens of gigabytes.
	maxRangeBytes = 1 << 30
)

// File says what to fetch and where to put it.
type File struct {
	URL   string
	Token string // sent as a bearer token, but not to other hosts on a redirect
	Label string // names the file in progress lines and errors
	Path  string
	// Size is 0 if it is not known. A large file of known size is fetched in ranges.
	Size int64
	// Verify checks the finished download before it is renamed to Path.
	Verify func(path string) error
}

// Fetch downloads f. The caller must hold a lock that keeps other processes from writing f.Path.
func Fetch(ctx context.Context, f File, display progress.Display) error {
	t := transfer{File: f, partial: f.Path + ".incomplete", rangeBytes: maxRangeBytes, display: display}
	if err := t.run(ctx); err != nil {
		return fmt.Errorf("download %s: %w", f.Label, err)
	}
	return nil
}

// CheckSHA256 fails unless the file has that digest, given in hexadecimal.
func CheckSHA256(path, want string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	digest := sha256.New()
	if _, err := io.Copy(digest, file); err != nil {
		return err
	}
	if got := hex.EncodeToString(digest.Sum(nil)); !strings.EqualFold(got, want) {
		return fmt.Errorf("its SHA-256 checksum is %s, not %s", got, want)
	}
	return nil
}

// transfer is the state of one download, which collects its bytes in the file at partial.
type transfer struct {
	File
	partial    string
	rangeBytes int64
	display    progress.Display
	// resumed is set if the partial file holds bytes from before a failure.
	resumed bool
}

func (t *transfer) run(ctx context.Context) error {
	if err := os.MkdirAll(filepath.Dir(t.Path), 0o755); err != nil {
		return err
	}
	if err := t.complete(ctx); err != nil {
		return err
	}
	err := t.verify()
	// A resumed download may be wrong only in the bytes kept from before, so it gets one more try from the start.
	if err != nil && t.resumed {
		if err := t.complete(ctx); err != nil {
			return err
		}
		err = t.verify()
	}
	if err != nil {
		return err
	}
	return os.Rename(t.partial, t.Path)
}

// verify checks the partial file, and removes it if it is wrong.
func (t *transfer) verify() error {
	if err := t.Verify(t.partial); err != nil {
		return errors.Join(err, os.Remove(t.partial))
	}
	return nil
}

func (t *transfer) bytesOnDisk() int64 {
	info, err := os.Stat(t.partial)
	if err != nil {
		return 0
	}
	return info.Size()
}

// complete retries until the partial file has all its bytes, or the retrier gives up.
func (t *transfer) complete(ctx context.Context) error {
	r := retrier{display: t.display}
	furthest := t.bytesOnDisk()
	for {
		failure := t.try(ctx)
		if failure == nil {
			return nil
		}
		// A server that ignores ranges starts from zero each time, so only a new maximum size counts as progress.
		if have := t.bytesOnDisk(); have > furthest {
			furthest = have
			r.progressed()
		}
		if err := r.pause(ctx, failure); err != nil {
			return err
		}
	}
}

// try appends what the partial file lacks, with one request for each range.
func (t *transfer) try(ctx context.Context) (err error) {
	out, err := os.OpenFile(t.partial, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o644)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, out.Sync(), out.Close()) }()
	t.resumed = t.bytesOnDisk() > 0

	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	stall := time.AfterFunc(stallTimeout, func() { cancel(fmt.Errorf("no data for %s", stallTimeout)) })
	defer stall.Stop()

	response, err := t.request(ctx, out)
	if statusErr, ok := errors.AsType[*StatusError](err); ok && statusErr.Code == http.StatusRequestedRangeNotSatisfiable {
		// The partial file is already complete, or else too long, which Verify will find.
		return nil
	}
	if err != nil {
		return err
	}
	task := t.display.Start("Downloading "+t.Label, t.bytesOnDisk(), t.totalBytes(response))
	defer task.End()
	for {
		copied, err := io.Copy(io.MultiWriter(out, task, watchdog{stall}), response.Body)
		_ = response.Body.Close()
		switch {
		case err != nil:
			return err
		case response.StatusCode == http.StatusOK || t.bytesOnDisk() >= t.Size:
			return nil
		case copied == 0:
			return io.ErrUnexpectedEOF
		}
		response, err = t.request(ctx, out)
		if err != nil {
			return err
		}
	}
}

// request asks for the next range of the file. If the server sends anything else, the partial file is emptied to start over.
func (t *transfer) request(ctx context.Context, out *os.File) (*http.Response, error) {
	have := t.bytesOnDisk()
	var byteRange string
	switch {
	case t.Size > t.rangeBytes && have < t.Size:
		byteRange = fmt.Sprintf("bytes=%d-%d", have, min(have+t.rangeBytes, t.Size)-1)
	case have > 0:
		byteRange = fmt.Sprintf("bytes=%d-", have)
	}
	response, err := get(ctx, t.URL, t.Token, byteRange)
	if err != nil {
		return nil, err
	}
	if strings.HasPrefix(response.Header.Get("Content-Range"), fmt.Sprintf("bytes %d-", have)) {
		return response, nil
	}
	t.resumed = false
	err = out.Truncate(0)
	if err == nil && response.StatusCode == http.StatusPartialContent {
		err = fmt.Errorf("the server sent %q for the range %q", response.Header.Get("Content-Range"), byteRange)
	}
	if err != nil {
		_ = response.Body.Close()
		return nil, err
	}
	return response, nil
}

// totalBytes returns the file's size, or -1 if that is not known.
func (t *transfer) totalBytes(response *http.Response) int64 {
	switch {
	case t.Size > 0:
		return t.Size
	case response.ContentLength >= 0:
		return t.bytesOnDisk() + response.ContentLength
	default:
		return -1
	}
}

// watchdog is a writer that restarts the stall timer whenever data arrives.
type watchdog struct{ timer *time.Timer }

func (w watchdog) Write(p []byte) (int, error) {
	w.timer.Reset(stallTimeout)
	return len(p), nil
}
