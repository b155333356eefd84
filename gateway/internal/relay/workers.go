package relay

import (
	"context"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/rpc"
)

// Workers is the calls that the relay makes to workers. GRPCWorkers implements it.
type Workers interface {
	// Tokenize also reports whether the call reached the worker, which matters after an error.
	Tokenize(ctx context.Context, w *batonv1.Worker, r *batonv1.TokenizeRequest) (_ *batonv1.TokenizedPrompt, connected bool, _ error)
	Detokenize(ctx context.Context, w *batonv1.Worker, r *batonv1.DetokenizeRequest) (_ *batonv1.DetokenizeResponse, connected bool, _ error)
	// Decode opens a stream, which lasts until it is closed or ctx is done.
	Decode(ctx context.Context, w *batonv1.Worker) (DecodeCall, error)
	// Ping returns the worker's presence, which is nil for a worker of a release that does not send one.
	Ping(ctx context.Context, w *batonv1.Worker) (*batonv1.Presence, error)
	// Retain has a worker keep a prefix in its cache.
	Retain(ctx context.Context, w *batonv1.Worker, r *batonv1.RetainRequest) error
	// MeasureLink has one worker measure its link to another.
	MeasureLink(ctx context.Context, from, to *batonv1.Worker) (*batonv1.LinkSpeed, error)
}

// DecodeCall is the gateway's end of a Decode stream.
type DecodeCall interface {
	Send(*batonv1.DecodeRequest) error
	Recv() (*batonv1.DecodeResponse, error)
	Close()
}

// Jobs carries prefill jobs to the workers. *bus.Bus implements it.
type Jobs interface {
	// Dispatch returns the worker's lease, or an error if the worker refuses the job or does not answer.
	Dispatch(ctx context.Context, job *batonv1.PrefillJob) (*batonv1.Lease, error)
	Cancel(id *batonv1.JobID)
}

func ping(ctx context.Context, workers Workers, w *batonv1.Worker, limit time.Duration) (*batonv1.Presence, error) {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	return workers.Ping(ctx, w)
}

// GRPCWorkers calls workers over a pool of connections.
type GRPCWorkers struct{ Pool *rpc.Pool }

func peerOf(w *batonv1.Worker) rpc.Peer {
	return rpc.Peer{Address: w.GetAddress(), Incarnation: w.GetIncarnation()}
}

// Tokenize implements Workers.
func (g GRPCWorkers) Tokenize(ctx context.Context, w *batonv1.Worker, r *batonv1.TokenizeRequest) (*batonv1.TokenizedPrompt, bool, error) {
	conn, release, err := g.Pool.Get(peerOf(w))
	if err != nil {
		return nil, false, err
	}
	defer release()
	var reached peer.Peer
	tokenized, err := batonv1.NewTokenizerServiceClient(conn).Tokenize(ctx, r, grpc.Peer(&reached))
	return tokenized, reached.Addr != nil, err
}

// Detokenize implements Workers.
func (g GRPCWorkers) Detokenize(
	ctx context.Context, w *batonv1.Worker, r *batonv1.DetokenizeRequest,
) (*batonv1.DetokenizeResponse, bool, error) {
	conn, release, err := g.Pool.Get(peerOf(w))
	if err != nil {
		return nil, false, err
	}
	defer release()
	var reached peer.Peer
	text, err := batonv1.NewTokenizerServiceClient(conn).Detokenize(ctx, r, grpc.Peer(&reached))
	return text, reached.Addr != nil, err
}

// Retain implements Workers.
func (g GRPCWorkers) Retain(ctx context.Context, w *batonv1.Worker, r *batonv1.RetainRequest) error {
	conn, release, err := g.Pool.Get(peerOf(w))
	if err != nil {
		return err
	}
	defer release()
	_, err = batonv1.NewPeerServiceClient(conn).Retain(ctx, r)
	return err
}

// Decode implements Workers.
func (g GRPCWorkers) Decode(ctx context.Context, w *batonv1.Worker) (DecodeCall, error) {
	conn, release, err := g.Pool.Get(peerOf(w))
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	stream, err := batonv1.NewDecodeServiceClient(conn).Decode(ctx)
	call := &grpcDecodeCall{DecodeService_DecodeClient: stream, cancel: cancel, release: release}
	if err != nil {
		call.Close()
		return nil, err
	}
	return call, nil
}

// Ping implements Workers.
func (g GRPCWorkers) Ping(ctx context.Context, w *batonv1.Worker) (*batonv1.Presence, error) {
	return g.Pool.Ping(ctx, peerOf(w))
}

// MeasureLink implements Workers.
func (g GRPCWorkers) MeasureLink(ctx context.Context, from, to *batonv1.Worker) (*batonv1.LinkSpeed, error) {
	conn, release, err := g.Pool.Get(peerOf(from))
	if err != nil {
		return nil, err
	}
	defer release()
	request := &batonv1.MeasureLinkRequest{Address: to.GetAddress(), Incarnation: to.GetIncarnation()}
	return batonv1.NewPeerServiceClient(conn).MeasureLink(ctx, request)
}

type grpcDecodeCall struct {
	batonv1.DecodeService_DecodeClient
	cancel  context.CancelFunc
	release func()
}

func (c *grpcDecodeCall) Close() {
	c.cancel()
	c.release()
}
