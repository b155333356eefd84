package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/baton/baton/benchmarks/internal/wait"
)

func withKey(ctx context.Context, key string) context.Context {
	return metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+key)
}

// floodRequest is what every client of a flood sends. Its path is an HTTP route, or a gRPC method if overGRPC is set.
type floodRequest struct {
	key, path string
	overGRPC  bool
	body      []byte
	// bytesPerSecond limits how fast a stream over HTTP is read. With readsNothing it is not read at all.
	bytesPerSecond int
	readsNothing   bool
}

// floodResult is how one request of a flood ended.
type floodResult struct {
	status string
	// afterBody is the time from the body's last byte to the status. A status that came earlier has 0.
	afterBody time.Duration
}

// uploadClock is a dialer whose connections note when they last wrote part of a body.
type uploadClock struct{ lastWrite atomic.Int64 }

func (c *uploadClock) dial(ctx context.Context, address string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	return clockedConn{conn, c}, err
}

// sinceBody returns 0 if the status came before the first write had ended.
func (c *uploadClock) sinceBody() time.Duration {
	last := c.lastWrite.Load()
	if last == 0 {
		return 0
	}
	return time.Since(time.Unix(0, last))
}

type clockedConn struct {
	net.Conn
	clock *uploadClock
}

func (c clockedConn) Write(data []byte) (int, error) {
	// Anything shorter is one of HTTP/2's control frames.
	const shortestBody = 64
	n, err := c.Conn.Write(data)
	if n >= shortestBody {
		c.clock.lastWrite.Store(time.Now().UnixNano())
	}
	return n, err
}

// send makes the request on a connection of its own, and returns when that has ended or ctx is done.
func (r floodRequest) send(ctx context.Context, f *fleet) (floodResult, error) {
	if r.overGRPC {
		return r.call(ctx, f.server.GRPC.String())
	}
	clock := new(uploadClock)
	dial := func(ctx context.Context, _, address string) (net.Conn, error) { return clock.dial(ctx, address) }
	transport := &http.Transport{DialContext: dial}
	defer transport.CloseIdleConnections()
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, f.server.URL()+r.path, bytes.NewReader(r.body))
	if err != nil {
		return floodResult{}, err
	}
	request.Header.Set("Authorization", "Bearer "+r.key)
	response, err := transport.RoundTrip(request)
	if err != nil {
		return floodResult{}, err
	}
	defer func() { _ = response.Body.Close() }()
	result := floodResult{status: strconv.Itoa(response.StatusCode), afterBody: clock.sinceBody()}
	r.read(ctx, response.Body)
	return result, nil
}

func (r floodRequest) read(ctx context.Context, body io.Reader) {
	const readsInASecond = 10
	switch {
	case r.readsNothing:
		<-ctx.Done()
	case r.bytesPerSecond > 0:
		for err := error(nil); err == nil && wait.Sleep(ctx, time.Second/readsInASecond) == nil; {
			_, err = io.CopyN(io.Discard, body, int64(r.bytesPerSecond/readsInASecond))
		}
	default:
		_, _ = io.Copy(io.Discard, body)
	}
}

func (r floodRequest) call(ctx context.Context, address string) (floodResult, error) {
	clock := new(uploadClock)
	conn, err := grpc.NewClient("passthrough:///"+address, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithNoProxy(), grpc.WithContextDialer(clock.dial))
	if err != nil {
		return floodResult{}, err
	}
	defer func() { _ = conn.Close() }()
	err = conn.Invoke(withKey(ctx, r.key), r.path, r.body, nil, grpc.ForceCodecV2(encodedCodec{}))
	return floodResult{status: status.Code(err).String(), afterBody: clock.sinceBody()}, nil
}

// encodedCodec sends a message that has been marshalled once for all clients, and drops the reply.
type encodedCodec struct{}

func (encodedCodec) Name() string                         { return "proto" }
func (encodedCodec) Unmarshal(mem.BufferSlice, any) error { return nil }

func (encodedCodec) Marshal(message any) (mem.BufferSlice, error) {
	data, ok := message.([]byte)
	if !ok {
		return nil, fmt.Errorf("a %T is not marshalled", message)
	}
	return mem.BufferSlice{mem.SliceBuffer(data)}, nil
}
