package rpc

import (
	"context"
	"fmt"
	"net"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// gRPC's own keep-alive waits ten seconds at least, and its ping can queue behind KV. So any byte
// counts as life here, and a quiet peer is asked for some. Silence is counted in ticks, so that
// a pause of this process is not held against the peer.
const (
	tick         = 250 * time.Millisecond
	ticksToAsk   = 2
	silenceLimit = 3 * time.Second
)

var errSilent = fmt.Errorf("it has been silent for %s, so it is frozen or cut off", silenceLimit)

// FellSilent reports whether a call failed because its peer stopped answering. gRPC passes on only the text of that error.
func FellSilent(err error) bool { return strings.Contains(err.Error(), errSilent.Error()) }

// watchedConn closes itself when a peer that is in use falls silent.
type watchedConn struct {
	net.Conn
	heard, silenced atomic.Bool
	stop            context.CancelFunc
}

func (l *link) dial(ctx context.Context, address string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	c := &watchedConn{Conn: conn}
	ctx, c.stop = context.WithCancel(context.WithoutCancel(ctx))
	// Ends when gRPC closes the connection.
	go c.watch(ctx, l)
	return c, nil
}

func (c *watchedConn) watch(ctx context.Context, l *link) {
	ticks := time.NewTicker(tick)
	defer ticks.Stop()
	for quiet := 0; quiet < int(silenceLimit/tick); {
		select {
		case <-ctx.Done():
			return
		case <-ticks.C:
		}
		quiet++
		if c.heard.Swap(false) || l.users.Load() == 0 {
			quiet = 0
		}
		if quiet >= ticksToAsk {
			asking, cancel := context.WithTimeout(ctx, tick)
			// Even an error or a late answer is heard.
			_, _ = batonv1.NewPeerServiceClient(l.conn).Ping(asking, &batonv1.PingRequest{})
			cancel()
		}
	}
	c.silenced.Store(true)
	_ = c.Close()
}

func (c *watchedConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if n > 0 {
		c.heard.Store(true)
	}
	if err != nil && c.silenced.Load() {
		err = errSilent
	}
	return n, err
}

func (c *watchedConn) Close() error {
	c.stop()
	return c.Conn.Close()
}

// Ping fails unless that very process answers. A worker of a release without pings gives no presence.
func (p *Pool) Ping(ctx context.Context, peer Peer) (*batonv1.Presence, error) {
	conn, release, err := p.Get(peer)
	if err != nil {
		return nil, err
	}
	defer release()
	pong, err := batonv1.NewPeerServiceClient(conn).Ping(ctx, &batonv1.PingRequest{Incarnation: peer.Incarnation, WantPresence: true})
	if status.Code(err) == codes.Unimplemented {
		return nil, nil
	}
	return pong.GetPresence(), err
}
