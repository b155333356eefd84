package testkit

import (
	"context"
	"net"
	"sync"
	"testing"
	"time"
)

// Fault is what a Link does to its bytes.
type Fault int

// The faults. Corrupt changes a byte in each large piece that comes from the target.
const (
	Sound Fault = iota
	Cut
	Frozen
	Slow
	Corrupt
)

// Link passes TCP connections on to one address, on loopback, until the test ends.
type Link struct {
	// Address is where to connect.
	Address string

	mu    sync.Mutex
	fault Fault
	// era ends when the fault changes, and uncut when connections are cut.
	era, uncut  context.Context
	endEra, cut context.CancelFunc
	seen        []byte
}

// NewLink returns a sound link.
func NewLink(t testing.TB, target string) *Link {
	listener := Must(new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0"))
	l := &Link{Address: listener.Addr().String()}
	l.era, l.endEra = context.WithCancel(context.Background())
	l.uncut, l.cut = context.WithCancel(context.Background())
	var running sync.WaitGroup
	t.Cleanup(func() {
		_ = listener.Close()
		l.Set(Cut)
		running.Wait()
	})
	running.Go(func() {
		for {
			near, err := listener.Accept()
			if err != nil {
				return
			}
			running.Go(func() { l.serve(near, target) })
		}
	})
	return l
}

// Set takes effect at once, also on open connections.
func (l *Link) Set(fault Fault) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if fault == Cut {
		l.cut()
	} else if l.fault == Cut {
		l.uncut, l.cut = context.WithCancel(context.Background())
	}
	l.endEra()
	l.fault = fault
	l.era, l.endEra = context.WithCancel(context.Background())
}

// Seen returns the first megabyte that has passed, in both directions.
func (l *Link) Seen() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return string(l.seen)
}

func (l *Link) serve(near net.Conn, target string) {
	l.mu.Lock()
	ctx, end := context.WithCancel(l.uncut)
	l.mu.Unlock()
	defer end()
	context.AfterFunc(ctx, func() { _ = near.Close() })
	far, err := new(net.Dialer).DialContext(ctx, "tcp", target)
	if err != nil {
		return
	}
	context.AfterFunc(ctx, func() { _ = far.Close() })
	var back sync.WaitGroup
	back.Go(func() {
		defer end()
		l.pump(ctx, far, near, true)
	})
	l.pump(ctx, near, far, false)
	end()
	back.Wait()
}

func (l *Link) pump(ctx context.Context, from, to net.Conn, corruptible bool) {
	const large, slowPause = 500, 20 * time.Millisecond
	for buffer := make([]byte, 16<<10); ; {
		n, err := from.Read(buffer)
		switch fault := l.pass(ctx, buffer[:n]); {
		case fault == Slow:
			time.Sleep(slowPause)
		case fault == Corrupt && corruptible && n > large:
			buffer[n-large/2] ^= 1
		}
		if _, failed := to.Write(buffer[:n]); failed != nil || err != nil {
			return
		}
	}
}

// pass waits for as long as the link is frozen.
func (l *Link) pass(ctx context.Context, piece []byte) Fault {
	for {
		l.mu.Lock()
		fault, era := l.fault, l.era
		if fault != Frozen && len(l.seen) < 1<<20 {
			l.seen = append(l.seen, piece...)
		}
		l.mu.Unlock()
		if fault != Frozen || ctx.Err() != nil {
			return fault
		}
		select {
		case <-era.Done():
		case <-ctx.Done():
		}
	}
}
