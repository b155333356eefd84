package workers

import (
	"context"
	"errors"
	"io"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/kvtransfer/store"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/rpc"
	"github.com/baton/baton/services/telemetry/stats"
)

// A link is measured for fillTime, or until fillBytes have come, in messages of fillerBytes.
const (
	fillTime    = 500 * time.Millisecond
	fillBytes   = 256 << 20
	fillerBytes = 256 << 10
)

// peerService lets gateways and other workers check that they can reach this worker, and how fast.
type peerService struct {
	batonv1.UnimplementedPeerServiceServer
	incarnation string
	reporter    *reporter
	peers       *rpc.Pool
	// store is nil beside an external engine.
	store *store.Store
	model *batonv1.Fingerprint
}

func (p peerService) Retain(_ context.Context, request *batonv1.RetainRequest) (*batonv1.RetainResponse, error) {
	if p.store == nil {
		return nil, status.Error(codes.Unimplemented, "an external engine evicts by its own rules")
	}
	chain := kvtransfer.NewChain(p.model, request.GetSalt(), request.GetTokens())
	p.store.Retain(chain, request.GetTenant(), request.GetTime().AsDuration())
	return &batonv1.RetainResponse{}, nil
}

func (p peerService) Ping(_ context.Context, request *batonv1.PingRequest) (*batonv1.Pong, error) {
	if !request.GetWantPresence() {
		return &batonv1.Pong{}, nil
	}
	if request.GetIncarnation() != p.incarnation {
		return nil, status.Error(codes.FailedPrecondition, "another worker process has that address")
	}
	return &batonv1.Pong{Presence: p.reporter.latest.Load()}, nil
}

func (p peerService) Fill(_ *batonv1.FillRequest, stream grpc.ServerStreamingServer[batonv1.Filler]) error {
	filler := &batonv1.Filler{Data: make([]byte, fillerBytes)}
	for range fillBytes / fillerBytes {
		if err := stream.Send(filler); err != nil {
			return err
		}
	}
	return nil
}

func (p peerService) MeasureLink(ctx context.Context, request *batonv1.MeasureLinkRequest) (*batonv1.LinkSpeed, error) {
	other := rpc.Peer{Address: request.GetAddress(), Incarnation: request.GetIncarnation()}
	speed := new(batonv1.LinkSpeed)
	// The first ping may have to connect, so the second one's time counts.
	for range 2 {
		started := time.Now()
		if _, err := p.peers.Ping(ctx, other); err != nil {
			return nil, err
		}
		speed.RoundTripMs = stats.Milliseconds(time.Since(started))
	}
	conn, release, err := p.peers.Get(other)
	if err != nil {
		return nil, err
	}
	defer release()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	started := time.Now()
	bytes := 0
	stream, err := batonv1.NewPeerServiceClient(conn).Fill(ctx, &batonv1.FillRequest{})
	for err == nil && (bytes == 0 || time.Since(started) < fillTime) {
		var filler *batonv1.Filler
		filler, err = stream.Recv()
		bytes += len(filler.GetData())
	}
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	speed.BytesPerSecond = float64(bytes) / time.Since(started).Seconds()
	return speed, nil
}
