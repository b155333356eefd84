// Package rpc sets up the gRPC links between Baton's own processes.
package rpc

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/credentials"

	"github.com/baton/baton/services/cluster/auth"

	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/experimental"
	"google.golang.org/grpc/keepalive"
)

const (
	// MaxMessageBytes holds a prompt of some two million tokens, as text or as ids.
	MaxMessageBytes = 8 << 20
	// envelopeBytes is room for what a gateway adds to a client's message.
	envelopeBytes = 1 << 20
	// MaxReplyBytes allows for each byte of a text becoming a token id of three bytes.
	MaxReplyBytes = 3 * (MaxMessageBytes + envelopeBytes)

	// A worker gives up a caller that is frozen or cut off after a ping and its time-out.
	pingInterval = 10 * time.Second
	pingTimeout  = 10 * time.Second
	connectLimit = silenceLimit + 2*tick
	// idleLimit is how long an unused connection is kept.
	idleLimit = 10 * time.Minute

	bulkBufferBytes       = 1 << 20
	bulkStreamWindowBytes = 8 << 20
	streamWindowBytes     = 256 << 10
	connWindowBytes       = 16 << 20
)

// PrefillUnavailable is the reason of an error that is no fault of the decode worker that gives it.
const PrefillUnavailable = "prefill_unavailable"

// NewServer returns a worker's server. With a tracer, each call is a span; without, it passes its trace on.
func NewServer(members *auth.Cluster, tracer trace.Tracer) *grpc.Server {
	return grpc.NewServer(append(traceCalls(tracer),
		grpc.Creds(credentialsOf(members)),
		grpc.MaxRecvMsgSize(MaxMessageBytes+envelopeBytes),
		grpc.WriteBufferSize(bulkBufferBytes),
		grpc.WaitForHandlers(true),
		grpc.ConnectionTimeout(connectLimit),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: pingInterval, Timeout: pingTimeout}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: pingInterval / 2, PermitWithoutStream: true}),
	)...)
}

func credentialsOf(members *auth.Cluster) credentials.TransportCredentials {
	if !members.Guarded() {
		return insecure.NewCredentials()
	}
	return credentials.NewTLS(members.TLS())
}

// Pool keeps one connection to each worker in use.
type Pool struct {
	options []grpc.DialOption

	mu    sync.Mutex
	peers map[Peer]*link
}

// Peer is a worker process. A new one at an old address starts with a new connection, free of the old one's back-off.
type Peer struct{ Address, Incarnation string }

type link struct {
	conn     *grpc.ClientConn
	users    atomic.Int32
	lastUsed time.Time
}

// NewPool returns a pool for requests and tokens.
func NewPool(members *auth.Cluster) *Pool {
	reconnect := backoff.DefaultConfig
	reconnect.BaseDelay, reconnect.MaxDelay = 50*time.Millisecond, time.Second
	return &Pool{peers: map[Peer]*link{}, options: append(passTrace(),
		grpc.WithTransportCredentials(credentialsOf(members)),
		grpc.WithNoProxy(),
		// With windows that grow, gRPC answers each token with a ping, which wakes the worker again.
		grpc.WithStaticStreamWindowSize(streamWindowBytes),
		grpc.WithStaticConnWindowSize(connWindowBytes),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: reconnect, MinConnectTimeout: connectLimit}),
		grpc.WithIdleTimeout(idleLimit),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(MaxReplyBytes)),
	)}
}

// NewBulkPool returns a pool for KV.
func NewBulkPool(members *auth.Cluster) *Pool {
	p := NewPool(members)
	p.options = append(p.options,
		grpc.WithReadBufferSize(bulkBufferBytes),
		experimental.WithBufferPool(new(framePool)),
		grpc.WithStaticStreamWindowSize(bulkStreamWindowBytes),
	)
	return p
}

// Get returns the connection to a peer, which stays open at least until release. Until then, its calls fail if the peer falls silent.
func (p *Pool) Get(peer Peer) (conn *grpc.ClientConn, release func(), err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	l := p.peers[peer]
	if l == nil {
		p.closeUnused(peer.Address)
		l = new(link)
		l.conn, err = grpc.NewClient("passthrough:///"+peer.Address, append(slices.Clip(p.options), grpc.WithContextDialer(l.dial))...)
		if err != nil {
			return nil, nil, fmt.Errorf("connect to %s: %w", peer.Address, err)
		}
		p.peers[peer] = l
	}
	l.users.Add(1)
	return l.conn, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		l.users.Add(-1)
		l.lastUsed = time.Now()
	}, nil
}

// closeUnused keeps the pool from growing as workers come and go.
func (p *Pool) closeUnused(replacedAddress string) {
	for peer, l := range p.peers {
		if l.users.Load() == 0 && (peer.Address == replacedAddress || time.Since(l.lastUsed) > idleLimit) {
			_ = l.conn.Close()
			delete(p.peers, peer)
		}
	}
}

// Close closes every connection.
func (p *Pool) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, l := range p.peers {
		_ = l.conn.Close()
	}
	clear(p.peers)
}
