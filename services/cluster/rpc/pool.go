package rpc

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/experimental"
	"google.golang.org/grpc/status"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/auth"
)

const (
	// idleTimeout is how long an unused connection is kept.
	idleTimeout = 10 * time.Minute

	// HTTP/2 flow-control windows.
	streamWindowBytes     = 256 << 10
	bulkStreamWindowBytes = 8 << 20
	connWindowBytes       = 16 << 20
)

// Peer identifies a worker process. The incarnation is part of the key, so that a worker that restarts at
// the same address gets a new connection, and does not inherit the reconnection back-off of the old one.
type Peer struct{ Address, Incarnation string }

// Pool keeps one connection to each worker in use. It is safe for concurrent use.
type Pool struct {
	options []grpc.DialOption

	mu       sync.Mutex
	channels map[Peer]*channel
}

// NewPool returns a pool tuned for requests and token streams.
func NewPool(members *auth.Cluster) *Pool {
	reconnect := backoff.DefaultConfig
	reconnect.BaseDelay = 50 * time.Millisecond
	reconnect.MaxDelay = time.Second
	return &Pool{channels: map[Peer]*channel{}, options: append(clientTracing(),
		grpc.WithTransportCredentials(credentialsOf(members)),
		grpc.WithNoProxy(),
		// With dynamic windows, gRPC answers each token with a ping to estimate bandwidth, which wakes the worker once more.
		grpc.WithStaticStreamWindowSize(streamWindowBytes),
		grpc.WithStaticConnWindowSize(connWindowBytes),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: reconnect, MinConnectTimeout: connectTimeout}),
		grpc.WithIdleTimeout(idleTimeout),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(MaxReplyBytes)),
	)}
}

// NewBulkPool returns a pool tuned for KV transfers.
func NewBulkPool(members *auth.Cluster) *Pool {
	p := NewPool(members)
	p.options = append(p.options,
		grpc.WithReadBufferSize(bulkBufferBytes),
		experimental.WithBufferPool(new(framePool)),
		grpc.WithStaticStreamWindowSize(bulkStreamWindowBytes),
	)
	return p
}

// Get returns the connection to a worker, which stays open at least until release is called.
// Until then the worker is watched: if it falls silent, calls fail with an error that FellSilent recognises.
func (p *Pool) Get(peer Peer) (conn *grpc.ClientConn, release func(), err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	ch := p.channels[peer]
	if ch == nil {
		p.closeUnused(peer.Address)
		ch = new(channel)
		options := slices.Concat(p.options, ch.livenessOptions())
		ch.conn, err = grpc.NewClient("passthrough:///"+peer.Address, options...)
		if err != nil {
			return nil, nil, fmt.Errorf("connect to %s: %w", peer.Address, err)
		}
		p.channels[peer] = ch
	}
	ch.users.Add(1)
	return ch.conn, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		ch.users.Add(-1)
		ch.lastUsed = time.Now()
	}, nil
}

// Ping returns a worker's presence. It fails unless the process with that very incarnation answers.
// A worker of a release that has no Ping method gives a nil presence and no error.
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

// closeUnused keeps the pool from growing as workers come and go. Of the connections that nobody uses, it closes
// those that have been idle for long, and those to an earlier worker at replacedAddress. The caller holds p.mu.
func (p *Pool) closeUnused(replacedAddress string) {
	for peer, ch := range p.channels {
		obsolete := peer.Address == replacedAddress || time.Since(ch.lastUsed) > idleTimeout
		if obsolete && ch.users.Load() == 0 {
			_ = ch.conn.Close()
			delete(p.channels, peer)
		}
	}
}

// Close closes every connection.
func (p *Pool) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, ch := range p.channels {
		_ = ch.conn.Close()
	}
	clear(p.channels)
}
