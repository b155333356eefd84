package rpc

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// This file detects a worker that is frozen or cut off while its TCP connection stays open.
//
// gRPC's own keep-alive is too slow for that: it waits ten seconds at least, and its ping can queue behind KV data.
// Here any received byte counts as a sign of life, and a quiet worker is pinged so that it sends some.
// Silence is counted in ticks and not by the clock, so that a pause of this process is not blamed on the worker.
const (
	tick            = 250 * time.Millisecond
	ticksBeforePing = 2
	silenceLimit    = 3 * time.Second
)

var errSilent = fmt.Errorf("it has been silent for %s, so it is frozen or cut off", silenceLimit)

// FellSilent reports whether a call on a Pool's connection failed because the worker stopped answering,
// as opposed to closing the connection or returning an error.
func FellSilent(err error) bool { return errors.Is(err, errSilent) }

// silentError is the gRPC status error of a call that failed through silence. It also matches errSilent.
type silentError struct{ error }

func (e silentError) Unwrap() []error            { return []error{e.error, errSilent} }
func (e silentError) GRPCStatus() *status.Status { return status.Convert(e.error) }

// channel is the gRPC channel to one worker. Over its life, gRPC may dial several TCP connections for it.
type channel struct {
	conn *grpc.ClientConn
	// users counts the callers of Pool.Get that have not released the channel. An unused channel may be silent.
	users atomic.Int32
	// lastUsed is guarded by the pool's mutex.
	lastUsed time.Time
	// lastFailureWasSilence says how the latest TCP connection, or attempt at one, ended.
	lastFailureWasSilence atomic.Bool
}

// livenessOptions make gRPC dial watched connections, and mark the errors of calls that fail through silence.
//
// The marking needs interceptors because gRPC keeps only the text of a connection's read error: it gives
// each call a new status with the code Unavailable, from which errors.Is can recover nothing.
func (ch *channel) livenessOptions() []grpc.DialOption {
	return []grpc.DialOption{
		grpc.WithContextDialer(ch.dial),
		grpc.WithChainUnaryInterceptor(ch.interceptUnary),
		grpc.WithChainStreamInterceptor(ch.interceptStream),
	}
}

func (ch *channel) dial(ctx context.Context, address string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		ch.lastFailureWasSilence.Store(false)
		return nil, err
	}
	// The watchdog outlives the dial, and ends when the connection is closed.
	ctx, stop := context.WithCancel(context.WithoutCancel(ctx))
	watched := &watchedConn{Conn: conn, channel: ch, stopWatching: stop}
	go watched.watch(ctx)
	return watched, nil
}

func (ch *channel) interceptUnary(
	ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption,
) error {
	var remote peer.Peer
	err := invoke(ctx, method, request, reply, conn, append(slices.Clip(options), grpc.Peer(&remote))...)
	return ch.markSilence(err, remote.Addr)
}

func (ch *channel) interceptStream(
	ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, open grpc.Streamer, options ...grpc.CallOption,
) (grpc.ClientStream, error) {
	stream, err := open(ctx, desc, conn, method, options...)
	if err != nil {
		return nil, ch.markSilence(err, nil)
	}
	return watchedStream{stream, ch}, nil
}

// markSilence wraps a call's error in a silentError if silence caused it. remote is the address that gRPC reports
// for the call's connection. A call that never got a connection fails with the channel's latest connection error.
func (ch *channel) markSilence(err error, remote net.Addr) error {
	if status.Code(err) != codes.Unavailable {
		return err
	}
	silent := ch.lastFailureWasSilence.Load()
	if address, ok := remote.(watchedAddr); ok {
		silent = address.conn.silenced.Load()
	}
	if silent {
		return silentError{err}
	}
	return err
}

// watchedStream marks the errors of a stream that fails through silence.
type watchedStream struct {
	grpc.ClientStream
	channel *channel
}

func (s watchedStream) SendMsg(message any) error { return s.mark(s.ClientStream.SendMsg(message)) }
func (s watchedStream) RecvMsg(message any) error { return s.mark(s.ClientStream.RecvMsg(message)) }

func (s watchedStream) mark(err error) error {
	// Calling Context turns off gRPC's transparent retries, so it waits until the stream has failed.
	if err == nil {
		return nil
	}
	var remote net.Addr
	if p, ok := peer.FromContext(s.Context()); ok {
		remote = p.Addr
	}
	return s.channel.markSilence(err, remote)
}

// watchedConn is a TCP connection that closes itself when the worker falls silent while the channel is in use.
type watchedConn struct {
	net.Conn
	channel      *channel
	stopWatching context.CancelFunc
	closeOnce    sync.Once
	// heard is set by each read that returns data, and cleared at each tick.
	heard atomic.Bool
	// silenced is set if the watchdog closed the connection.
	silenced atomic.Bool
}

// watchedAddr is the remote address of a watchedConn. gRPC tells each call the address of its connection,
// so a failed call can find that very connection, even if the channel has reconnected since.
type watchedAddr struct {
	net.Addr
	conn *watchedConn
}

func (c *watchedConn) RemoteAddr() net.Addr { return watchedAddr{c.Conn.RemoteAddr(), c} }

// watch is the connection's watchdog.
func (c *watchedConn) watch(ctx context.Context) {
	ticks := time.NewTicker(tick)
	defer ticks.Stop()
	for quietTicks := 0; quietTicks < int(silenceLimit/tick); {
		select {
		case <-ctx.Done():
			return
		case <-ticks.C:
		}
		quietTicks++
		heard := c.heard.Swap(false)
		if heard || c.channel.users.Load() == 0 {
			quietTicks = 0
		}
		if quietTicks >= ticksBeforePing {
			pingCtx, cancel := context.WithTimeout(ctx, tick)
			// The result does not matter: an error or a late reply also brings bytes, which Read notices.
			_, _ = batonv1.NewPeerServiceClient(c.channel.conn).Ping(pingCtx, &batonv1.PingRequest{})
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
		// gRPC puts this text in the status of each call, where it tells the operator more than "use of closed connection".
		err = errSilent
	}
	return n, err
}

func (c *watchedConn) Close() error {
	// gRPC closes a connection several times, and only the first time says why it ended.
	c.closeOnce.Do(func() { c.channel.lastFailureWasSilence.Store(c.silenced.Load()) })
	c.stopWatching()
	return c.Conn.Close()
}
