package gateway

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strconv"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/baton/baton/gateway/internal/admission"
	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/jsonbody"
	"github.com/baton/baton/gateway/internal/keys"
	"github.com/baton/baton/services/cluster/rpc"
)

// guard has what stands before every front end. A request with a prompt passes these steps, over HTTP as over gRPC:
//
//  1. Its key is checked, and it is admitted within the key's limits.
//  2. It waits until there is memory for its body, and only then is the body read.
//  3. The body's outline is checked, and only then is the body parsed.
type guard struct {
	ring      *keys.Ring
	admission *admission.Controller
	backend   api.Backend
	timeouts  Timeouts
}

// admit returns the caller with a permit, which must be closed.
func (g guard) admit(caller api.Caller, isAhead bool) (_ api.Caller, err error) {
	if isAhead {
		caller.Permit, err = g.admission.AdmitAhead(caller.Account, 1)
	} else {
		caller.Permit, err = g.admission.Admit(caller.Account)
	}
	return caller, err
}

// awaitMemory returns once so many bytes of body may be read. It waits as long as a client may take to send them.
func (g guard) awaitMemory(ctx context.Context, bytes int) error {
	ctx, cancel := context.WithTimeoutCause(ctx, g.timeouts.Body, admission.ErrNoMemory)
	defer cancel()
	return api.CallerOf(ctx).Permit.AwaitBody(ctx, bytes)
}

// failFunc writes an error in a front end's format.
type failFunc func(http.ResponseWriter, error)

// identified returns a handler whose requests have an api.Caller, and whose writes have a time limit.
func (g guard) identified(next http.Handler, fail failFunc) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		caller, err := api.Identify(g.ring, r.Header.Get)
		r = r.WithContext(caller.Attach(r.Context()))
		w.Header().Set(api.RequestIDHeader, caller.RequestID)
		timed := newTimedWriter(w, g.timeouts.Write)
		defer timed.close()
		if err != nil {
			g.backend.Rejected(r.Context(), r.URL.Path, err)
			fail(timed, err)
			return
		}
		next.ServeHTTP(timed, r)
	})
}

// admitted is identified for a route that takes a prompt. Its requests also have a permit, and a body in memory.
func (g guard) admitted(next http.Handler, fail failFunc) http.Handler {
	return g.identified(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		caller, err := g.admit(api.CallerOf(r.Context()), r.URL.Path == prefillPath)
		if err == nil {
			defer caller.Permit.Close()
			r = r.WithContext(caller.Attach(r.Context()))
			err = g.loadBody(w, r)
			if err != nil {
				caller.Permit.Close()
			}
		}
		if err != nil {
			g.backend.Rejected(r.Context(), r.URL.Path, err)
			refuse(w, r, func(w http.ResponseWriter) { fail(w, err) })
			return
		}
		next.ServeHTTP(w, r)
	}), fail)
}

// refuse sends an error at once, and then drops what is left of a large body. net/http would close an
// HTTP/1 connection instead, and many clients read no reply before they have sent their whole body.
func refuse(w http.ResponseWriter, r *http.Request, writeError func(http.ResponseWriter)) {
	isSmall := r.ContentLength >= 0 && r.ContentLength <= api.OutlinedBytes
	if isSmall || r.ProtoMajor > 1 {
		writeError(w)
		return
	}
	w.Header().Set("Connection", "close")
	writeError(&wholeWriter{ResponseWriter: w})
	if http.NewResponseController(w).Flush() == nil {
		_, _ = io.CopyN(io.Discard, r.Body, 4*rpc.MaxMessageBytes)
	}
}

// wholeWriter gives a reply of one write its Content-Length, so that the client need not wait for the handler to return.
type wholeWriter struct {
	http.ResponseWriter
	status int
}

func (w *wholeWriter) WriteHeader(status int) { w.status = status }

func (w *wholeWriter) Write(body []byte) (int, error) {
	w.Header().Set("Content-Length", strconv.Itoa(len(body)))
	w.ResponseWriter.WriteHeader(w.status)
	return w.ResponseWriter.Write(body)
}

// loadBody replaces a request's body with one in memory, whose outline is within the limits.
func (g guard) loadBody(w http.ResponseWriter, r *http.Request) error {
	body, err := g.readBody(w, r)
	if err != nil {
		return g.bodyError(err)
	}
	caller := api.CallerOf(r.Context())
	caller.Permit.SetBody(len(body))
	// Editors on Windows begin a file with a byte order mark.
	body = bytes.TrimPrefix(body, []byte("\ufeff"))
	r.Body = jsonbody.InMemory(body)
	if len(body) <= api.OutlinedBytes {
		return nil
	}
	outline, err := jsonbody.Outline(body)
	if err != nil {
		return err
	}
	return outline.Admit(g.backend, caller)
}

func (g guard) readBody(w http.ResponseWriter, r *http.Request) ([]byte, error) {
	if r.ContentLength > rpc.MaxMessageBytes {
		return nil, &http.MaxBytesError{}
	}
	// A small body needs no memory of the budget, and its start shows whether one of unknown length is small.
	const smallBytes = 64 << 10
	body := new(bytes.Buffer)
	size := int(r.ContentLength)
	if size < 0 {
		if _, err := io.CopyN(body, r.Body, smallBytes); errors.Is(err, io.EOF) {
			return body.Bytes(), nil
		} else if err != nil {
			return nil, err
		}
		size = rpc.MaxMessageBytes
	}
	if size > smallBytes {
		// The wait is not the client's fault, so the time for the body starts after it.
		deadlines := http.NewResponseController(w)
		_ = deadlines.SetReadDeadline(time.Now().Add(2 * g.timeouts.Body))
		if err := g.awaitMemory(r.Context(), size); err != nil {
			return nil, api.AsError(err)
		}
		_ = deadlines.SetReadDeadline(time.Now().Add(g.timeouts.Body))
	}
	body.Grow(max(0, int(r.ContentLength)) + bytes.MinRead)
	_, err := body.ReadFrom(http.MaxBytesReader(nil, r.Body, int64(size-body.Len())))
	return body.Bytes(), err
}

func (g guard) bodyError(err error) error {
	if known, ok := errors.AsType[*api.Error](err); ok {
		return known
	}
	_, tooLarge := errors.AsType[*http.MaxBytesError](err)
	switch {
	case tooLarge:
		return &api.Error{
			Code: codes.InvalidArgument, Reason: api.TooLarge,
			Message: fmt.Sprintf("the body is larger than %d MiB", rpc.MaxMessageBytes>>20),
		}
	case errors.Is(err, os.ErrDeadlineExceeded):
		return &api.Error{
			Code: codes.DeadlineExceeded, Reason: api.TooSlow,
			Message: fmt.Sprintf("the body did not arrive within %s", g.timeouts.Body),
		}
	default:
		return &api.Error{Code: codes.InvalidArgument, Message: "cannot read the body: " + err.Error()}
	}
}
