// Package rpc sets up the gRPC connections between Baton's own processes: from a gateway to a worker, and from
// a worker to the worker whose KV it pulls. It provides the workers' server and a pool of client connections,
// both with the cluster's TLS and with trace propagation. The pool also detects a worker that has fallen silent.
package rpc

import (
	"time"

	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"

	"github.com/baton/baton/services/cluster/auth"
)

const (
	// MaxMessageBytes is the largest request from a client. It holds a prompt of about two million tokens, as text or as ids.
	MaxMessageBytes = 8 << 20
	// envelopeBytes is room for the fields that a gateway adds to a client's request.
	envelopeBytes = 1 << 20
	// MaxReplyBytes is the largest reply. In the worst case, each byte of a text becomes a token id of three bytes.
	MaxReplyBytes = 3 * (MaxMessageBytes + envelopeBytes)

	// A worker drops a caller that is frozen or cut off when a keep-alive ping times out.
	pingInterval = 10 * time.Second
	pingTimeout  = 10 * time.Second
	// connectTimeout exceeds silenceLimit, so that a worker that freezes during the handshake is reported as silent.
	connectTimeout = silenceLimit + 2*tick

	// bulkBufferBytes is the size of the socket reads and writes that carry KV.
	bulkBufferBytes = 1 << 20
)

// PrefillUnavailable is the reason in a decode worker's error when the prefill worker failed, and the decode worker is not at fault.
const PrefillUnavailable = "prefill_unavailable"

// NewServer returns a worker's gRPC server. With a tracer, it records a span for each call.
// With a nil tracer, it still propagates the caller's trace context.
func NewServer(members *auth.Cluster, tracer trace.Tracer) *grpc.Server {
	return grpc.NewServer(append(serverTracing(tracer),
		grpc.Creds(credentialsOf(members)),
		// A Decode stream starts with a prompt's tokens, and with the tools and the schema from its request.
		grpc.MaxRecvMsgSize(MaxMessageBytes+MaxReplyBytes),
		grpc.WriteBufferSize(bulkBufferBytes),
		grpc.WaitForHandlers(true),
		grpc.ConnectionTimeout(connectTimeout),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: pingInterval, Timeout: pingTimeout}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: pingInterval / 2, PermitWithoutStream: true}),
	)...)
}

func credentialsOf(members *auth.Cluster) credentials.TransportCredentials {
	if !members.Authenticated() {
		return insecure.NewCredentials()
	}
	return credentials.NewTLS(members.TLS())
}
