package probe

import (
	"crypto/tls"
	"net/http/httptrace"
	"sync"
	"time"
)

// setup is the time that a connection took. A phase that it did not have is nil.
type setup struct{ dns, connect, tls *time.Duration }

// stopwatch times a connection. Its hooks run on the transport's goroutines, several at once for a name with several addresses.
type stopwatch struct {
	mu                               sync.Mutex
	setup                            setup
	asked, dialled, greeted, readyAt time.Time
}

// reset is for a request that is sent again, on another connection.
func (w *stopwatch) reset() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.setup, w.asked, w.dialled, w.greeted, w.readyAt = setup{}, time.Time{}, time.Time{}, time.Time{}, time.Time{}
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
		DNSStart:          func(httptrace.DNSStartInfo) { w.begin(&w.asked) },
		DNSDone:           func(done httptrace.DNSDoneInfo) { w.end(&w.setup.dns, &w.asked, done.Err) },
		ConnectStart:      func(_, _ string) { w.begin(&w.dialled) },
		ConnectDone:       func(_, _ string, err error) { w.end(&w.setup.connect, &w.dialled, err) },
		TLSHandshakeStart: func() { w.begin(&w.greeted) },
		TLSHandshakeDone:  func(_ tls.ConnectionState, err error) { w.end(&w.setup.tls, &w.greeted, err) },
		GotConn:           func(httptrace.GotConnInfo) { w.begin(&w.readyAt) },
	}
}

func (w *stopwatch) read() (_ setup, ready time.Time) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.setup, w.readyAt
}
