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

// Puller streams blocks from other workers into a queue. A block enters only after it has been verified.
type Puller struct {
	Model
	// Quantized asks for q8_0 on the wire, even if both ends compute in f16.
	Quantized bool
	Link      *Link
}

// Pull claims a lease on a chain's blocks, and returns once all that end after held are there.
func (p Puller) Pull(ctx context.Context, peer grpc.ClientConnInterface, lease *batonv1.Lease, chain Chain, held int, into *Queue) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	request := &batonv1.PullRequest{Job: lease.GetJob(), Fingerprint: p.Fingerprint, HeldTokens: int32(held), Quantized: p.Quantized}
	if lease.GetNeedsTokens() {
		request.Tokens = chain.tokens
	}
	stream, err := batonv1.NewKVServiceClient(peer).Pull(ctx, request, grpc.CallContentSubtype(codecName))
	if err == nil {
		_, err = p.receive(ctx, stream, Arrival{Origin: Job, Address: lease.GetAddress()}, chain.Blocks(held, len(chain.tokens)), into)
	}
	return explain(err, lease.GetAddress())
}

// Fetch asks a peer for cached blocks, and returns how many came. It is no error if the peer has evicted some.
func (p Puller) Fetch(ctx context.Context, peer grpc.ClientConnInterface, source *batonv1.CacheSource, blocks []Extent, into *Queue) (fetched int, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	request := &batonv1.FetchRequest{Incarnation: source.GetIncarnation(), Fingerprint: p.Fingerprint, Quantized: p.Quantized}
	for i := range blocks {
		request.Keys = append(request.Keys, blocks[i].Key[:])
	}
	stream, err := batonv1.NewKVServiceClient(peer).Fetch(ctx, request, grpc.CallContentSubtype(codecName))
	if err == nil {
		fetched, err = p.receive(ctx, stream, Arrival{Origin: Peer, Address: source.GetAddress()}, blocks, into)
	}
	if errors.Is(err, io.EOF) {
		return fetched, nil
	}
	return fetched, explain(err, source.GetAddress())
}

func explain(err error, address string) error {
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

func (p Puller) receive(ctx context.Context, stream pullStream, from Arrival, blocks []Extent, into *Queue) (received int, err error) {
	if _, err := stream.Header(); err != nil {
		return 0, err
	}
	claimed := time.Now()
	for i, extent := range blocks {
		asked := time.Now()
		response, err := stream.Recv()
		if err != nil {
			return i, err
		}
		header := response.GetHeader()
		if err := p.checkHeader(header, extent); err != nil {
			return i, err
		}
		b := Block{Extent: extent, checksum: header.GetChecksum(), Arrival: from, Progress: Progress{
			Prefill: header.GetPrefill().AsDuration(), Computed: claimed.Add(header.GetComputedAfterClaim().AsDuration()),
			Hits: header.GetCache(), Loading: header.GetLoading().AsDuration(), Joules: header.EnergyJoules,
		}}
		b.Wire, b.WireBytes, b.Took = formatIn(header), int(header.GetSize()), max(0, time.Since(later(asked, b.Computed)))
		if err := into.reserve(ctx, header.GetSize()); err != nil {
			return i, err
		}
		reserved := time.Now()
		err = p.Link.carry(ctx, header.GetSize())
		if err == nil {
			b.Data, err = receiveData(stream, header)
		}
		if err == nil {
			b, err = p.convert(b, b.Wire, FormatOf(p.Fingerprint))
		}
		if err != nil {
			into.release(header.GetSize())
			return i, err
		}
		b.Took += time.Since(reserved)
		into.push(b, header.GetSize())
	}
	return len(blocks), nil
}

func formatIn(header *batonv1.BlockHeader) Format {
	return Format{header.GetKvType(), header.GetKvRotation()}
}

// checkHeader can bound the size by the puller's own, since the wire's format is never the larger.
func (m Model) checkHeader(header *batonv1.BlockHeader, want Extent) error {
	largest := int64(m.BlockBytes) * int64((want.Tokens()+BlockTokens-1)/BlockTokens)
	switch {
	case int(header.GetStart()) != want.Start || int(header.GetEnd()) != want.End:
		return fmt.Errorf("positions %d to %d came in place of %d to %d", header.GetStart(), header.GetEnd(), want.Start, want.End)
	case !bytes.Equal(header.GetKey(), want.Key[:]):
		return fmt.Errorf("the block at position %d has the key of another prompt or model", want.Start)
	case formatIn(header) != FormatOf(m.Fingerprint) && !m.Fingerprint.GetKvConvertible():
		return fmt.Errorf("the block at position %d has another kv_type or kv_rotation", want.Start)
	case header.GetSize() <= 0 || header.GetSize() > largest:
		return fmt.Errorf("the block at position %d claims %d bytes, but can have %d at most", want.Start, header.GetSize(), largest)
	}
	return nil
}

func receiveData(stream pullStream, header *batonv1.BlockHeader) ([]byte, error) {
	block := newAssembly(int(header.GetSize()))
	for block.missing > 0 {
		if err := stream.RecvMsg(block); err != nil {
			return nil, err
		}
	}
	if block.checksum != header.GetChecksum() {
		return nil, fmt.Errorf("the block at position %d fails its checksum", header.GetStart())
	}
	return block.bytes(), nil
}
