package probe

import (
	"crypto/tls"
	"net/http/httptrace"
	"sync"
	"time"
)

// setup has the time that each phase of making a connection took. A phase that did not happen is nil.
type setup struct{ dns, connect, tls *time.Duration }

// stopwatch times the making of a connection. Its hooks run on the transport's goroutines,
// and run concurrently if the host name has several addresses.
type stopwatch struct {
	mu                                        sync.Mutex
	setup                                     setup
	dnsStart, connectStart, tlsStart, readyAt time.Time
}

// reset forgets an earlier connection, since the client may send a request again on a new one.
func (w *stopwatch) reset() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.setup = setup{}
	for _, at := range []*time.Time{&w.dnsStart, &w.connectStart, &w.tlsStart, &w.readyAt} {
		*at = time.Time{}
	}
}

func (w *stopwatch) begin(at *time.Time) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if at.IsZero() {
		*at = time.Now()
	}
}

func (w *stopwatch) end(phase **time.Duration, began *time.Time, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if *phase == nil && err == nil {
		*phase = new(time.Since(*began))
	}
}

func (w *stopwatch) hooks() *httptrace.ClientTrace {
	return &httptrace.ClientTrace{
		GetConn:           func(string) { w.reset() },
		DNSStart:          func(httptrace.DNSStartInfo) { w.begin(&w.dnsStart) },
		DNSDone:           func(done httptrace.DNSDoneInfo) { w.end(&w.setup.dns, &w.dnsStart, done.Err) },
		ConnectStart:      func(_, _ string) { w.begin(&w.connectStart) },
		ConnectDone:       func(_, _ string, err error) { w.end(&w.setup.connect, &w.connectStart, err) },
		TLSHandshakeStart: func() { w.begin(&w.tlsStart) },
		TLSHandshakeDone:  func(_ tls.ConnectionState, err error) { w.end(&w.setup.tls, &w.tlsStart, err) },
		GotConn:           func(httptrace.GotConnInfo) { w.begin(&w.readyAt) },
	}
}

func (w *stopwatch) read() (_ setup, ready time.Time) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.setup, w.readyAt
}
