package testkit

import (
	"context"
	"net"
	"sync"
	"testing"
	"time"
)

// Fault is a network failure that a Link injects.
type Fault int

// The faults.
const (
	Sound   Fault = iota // no fault
	Cut                  // closes every connection, old or new
	Frozen               // keeps connections open, but delivers nothing
	Slow                 // delays each read
	Corrupt              // flips a bit in each large read from the target
)

// Link is a TCP proxy on loopback that injects faults. It forwards to one address until the test ends.
type Link struct {
	// Address is where clients connect.
	Address string

	mu    sync.Mutex
	fault Fault
	// faultChanged is closed and replaced by each call of Set.
	faultChanged chan struct{}
	// connections is the context of the open connections, which cut cancels.
	connections context.Context
	cut         context.CancelFunc
	seen        []byte
}

// NewLink returns a link to target that has no fault.
func NewLink(t testing.TB, target string) *Link {
	listener := Must(new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0"))
	l := &Link{Address: listener.Addr().String(), faultChanged: make(chan struct{})}
	l.connections, l.cut = context.WithCancel(context.Background())
	var running sync.WaitGroup
	t.Cleanup(func() {
		_ = listener.Close()
		l.Set(Cut)
		running.Wait()
	})
	running.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			running.Go(func() { l.serve(client, target) })
		}
	})
	return l
}

// Set changes the fault. The change also applies to open connections.
func (l *Link) Set(fault Fault) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if fault == Cut {
		l.cut()
	} else if l.fault == Cut {
		l.connections, l.cut = context.WithCancel(context.Background())
	}
	l.fault = fault
	close(l.faultChanged)
	l.faultChanged = make(chan struct{})
}

// Seen returns the first megabyte that has crossed the link, in both directions together.
func (l *Link) Seen() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return string(l.seen)
}

func (l *Link) serve(client net.Conn, target string) {
	l.mu.Lock()
	ctx, end := context.WithCancel(l.connections)
	l.mu.Unlock()
	defer end()
	context.AfterFunc(ctx, func() { _ = client.Close() })
	server, err := new(net.Dialer).DialContext(ctx, "tcp", target)
	if err != nil {
		return
	}
	context.AfterFunc(ctx, func() { _ = server.Close() })
	var back sync.WaitGroup
	back.Go(func() {
		defer end()
		l.pump(ctx, server, client, true)
	})
	l.pump(ctx, client, server, false)
	end()
	back.Wait()
}

func (l *Link) pump(ctx context.Context, from, to net.Conn, corruptible bool) {
	const large = 500
	const slowPause = 20 * time.Millisecond
	buffer := make([]byte, 16<<10)
	for {
		n, err := from.Read(buffer)
		fault := l.pass(ctx, buffer[:n])
		switch {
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

// pass blocks while the link is frozen, then records a piece of data and returns the fault to apply to it.
func (l *Link) pass(ctx context.Context, piece []byte) Fault {
	for {
		l.mu.Lock()
		fault := l.fault
		changed := l.faultChanged
		if fault != Frozen && len(l.seen) < 1<<20 {
			l.seen = append(l.seen, piece...)
		}
		l.mu.Unlock()
		if fault != Frozen || ctx.Err() != nil {
			return fault
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
}
