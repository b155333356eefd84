package kvtransfer

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// Sink takes the blocks that a Puller receives, in order.
type Sink interface {
	// Reserve waits until there is room for a block of so many bytes. Either Push or Unreserve must follow.
	Reserve(ctx context.Context, bytes int64) error
	Unreserve(bytes int64)
	// Push appends a block in place of the bytes that were reserved for it.
	Push(b Block, reserved int64)
}

// Puller receives blocks from other workers. A block reaches the Sink only after it has been verified.
type Puller struct {
	Model
	// Quantized asks for q8_0 on the wire, even if both workers compute in f16.
	Quantized bool
	// Link, if set, limits the rate of receiving.
	Link *Link
	// Partner, if set, is reached without the connection that Pull and Fetch are given.
	Partner *Partner
}

// Pull claims a prefill job's lease, and receives the chain's blocks as the job computes them.
// It leaves out the blocks before position held, which this worker already has.
func (p Puller) Pull(ctx context.Context, peer grpc.ClientConnInterface, lease *batonv1.Lease, chain Chain, held int, into Sink) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	request := &batonv1.PullRequest{Job: lease.GetJob(), Fingerprint: p.Fingerprint, HeldTokens: int32(held), Quantized: p.Quantized}
	if lease.GetNeedsTokens() {
		request.Tokens = chain.tokens
	}
	from := Arrival{Origin: Job, Address: lease.GetAddress()}
	blocks := chain.HandOff(held)
	if p.Partner.is(lease.GetJob().GetIncarnation()) {
		_, err := p.receiveDirectly(ctx, func(s Stream) error { return p.Partner.Service.Pull(request, s) }, from, blocks, into)
		return pullError(err, lease.GetAddress())
	}
	stream, err := batonv1.NewKVServiceClient(peer).Pull(ctx, request, grpc.CallContentSubtype(codecName))
	if err == nil {
		_, err = p.receive(ctx, stream, from, blocks, into)
	}
	return pullError(err, lease.GetAddress())
}

// Fetch asks a peer for cached blocks, and returns how many came. It is not an error if the peer has evicted some.
func (p Puller) Fetch(
	ctx context.Context, peer grpc.ClientConnInterface, source *batonv1.CacheSource, blocks []Extent, into Sink,
) (fetched int, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	request := &batonv1.FetchRequest{Incarnation: source.GetIncarnation(), Fingerprint: p.Fingerprint, Quantized: p.Quantized}
	for i := range blocks {
		request.Keys = append(request.Keys, blocks[i].Key[:])
	}
	from := Arrival{Origin: Peer, Address: source.GetAddress()}
	if p.Partner.is(source.GetIncarnation()) {
		fetched, err = p.receiveDirectly(ctx, func(s Stream) error { return p.Partner.Service.Fetch(request, s) }, from, blocks, into)
	} else {
		var stream pullStream
		stream, err = batonv1.NewKVServiceClient(peer).Fetch(ctx, request, grpc.CallContentSubtype(codecName))
		if err == nil {
			fetched, err = p.receive(ctx, stream, from, blocks, into)
		}
	}
	if errors.Is(err, io.EOF) {
		return fetched, nil
	}
	return fetched, pullError(err, source.GetAddress())
}

func pullError(err error, address string) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, io.EOF):
		return fmt.Errorf("pull KV from %s: the stream ended early", address)
	default:
		return fmt.Errorf("pull KV from %s: %s", address, status.Convert(err).Message())
	}
}

type pullStream = grpc.ServerStreamingClient[batonv1.PullResponse]

// receive reads the expected blocks from a stream, and returns how many reached the sink.
func (p Puller) receive(ctx context.Context, stream pullStream, from Arrival, blocks []Extent, into Sink) (received int, err error) {
	if _, err := stream.Header(); err != nil {
		return 0, err
	}
	opened := time.Now()
	for i, extent := range blocks {
		waitingSince := time.Now()
		response, err := stream.Recv()
		if err != nil {
			return i, err
		}
		header := response.GetHeader()
		if err := p.checkHeader(header, extent); err != nil {
			return i, err
		}
		b := Block{Extent: extent, Checksum: header.GetChecksum(), Arrival: from, Progress: progressIn(header, opened)}
		b.Wire = formatIn(header)
		b.WireBytes = int(header.GetSize())
		// The wait for the header counts as transfer time only from when the block had been computed.
		b.Took = max(0, min(time.Since(waitingSince), time.Since(b.Computed)))

		if err := into.Reserve(ctx, header.GetSize()); err != nil {
			return i, err
		}
		b, err = p.receiveData(ctx, stream, b)
		if err != nil {
			into.Unreserve(header.GetSize())
			return i, err
		}
		into.Push(b, header.GetSize())
	}
	return len(blocks), nil
}

// receiveData completes a block with the frames that follow its header, in the format of this worker's engine.
func (p Puller) receiveData(ctx context.Context, stream pullStream, b Block) (Block, error) {
	started := time.Now()
	if err := p.Link.wait(ctx, int64(b.WireBytes)); err != nil {
		return b, err
	}
	buffer := newBlockBuffer(b.WireBytes)
	for buffer.missing > 0 {
		if err := stream.RecvMsg(buffer); err != nil {
			return b, err
		}
	}
	if buffer.checksum != b.Checksum {
		return b, fmt.Errorf("the block at position %d fails its checksum", b.Start)
	}
	b.Data = buffer.bytes()
	b, err := p.convert(b, b.Wire, FormatOf(p.Fingerprint))
	b.Took += time.Since(started)
	return b, err
}

// checkHeader refuses any block but the one that is expected. The size of this worker's own blocks is
// a valid upper bound, because the wire format is never larger than the receiver's.
func (p Puller) checkHeader(header *batonv1.BlockHeader, want Extent) error {
	largest := int64(p.BlockBytes)
	if want.IsCheckpoint() {
		largest = p.CheckpointSize.At(want.End)
	}
	switch {
	case int(header.GetStart()) != want.Start || int(header.GetEnd()) != want.End:
		return fmt.Errorf("positions %d to %d came in place of %d to %d", header.GetStart(), header.GetEnd(), want.Start, want.End)
	case !bytes.Equal(header.GetKey(), want.Key[:]):
		return fmt.Errorf("the block at position %d has the key of another prompt or model", want.Start)
	case formatIn(header) != FormatOf(p.Fingerprint) && !p.Fingerprint.GetKvConvertible():
		return fmt.Errorf("the block at position %d has another kv_type or kv_rotation", want.Start)
	case header.GetSize() <= 0 || header.GetSize() > largest:
		return fmt.Errorf("the block at position %d claims %d bytes, but can have %d at most", want.Start, header.GetSize(), largest)
	}
	return nil
}

func formatIn(header *batonv1.BlockHeader) Format {
	return Format{header.GetKvType(), header.GetKvRotation()}
}

func progressIn(header *batonv1.BlockHeader, opened time.Time) Progress {
	return Progress{
		Prefill:  header.GetPrefill().AsDuration(),
		Computed: opened.Add(header.GetComputedAfterClaim().AsDuration()),
		Hits:     header.GetCache(),
		Loading:  header.GetLoading().AsDuration(),
		Joules:   header.EnergyJoules,

		DeviceSeconds: float64(header.GetDeviceSeconds()),
	}
}
