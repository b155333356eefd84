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

// Pull streams the blocks of tokens from the lease's worker into a queue, and
// returns once the last is there. A block enters only after it has been verified.
func Pull(ctx context.Context, peer grpc.ClientConnInterface, lease *batonv1.Lease, model Model, tokens []int32, into *Queue) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	request := &batonv1.PullRequest{Job: lease.GetJob(), Fingerprint: model.Fingerprint}
	if lease.GetNeedsTokens() {
		request.Tokens = tokens
	}
	stream, err := batonv1.NewKVServiceClient(peer).Pull(ctx, request, grpc.CallContentSubtype(codecName))
	if err == nil {
		err = receive(ctx, stream, model, tokens, into)
	}
	switch {
	case err == nil:
		return nil
	case errors.Is(err, io.EOF):
		return fmt.Errorf("pull KV from %s: the stream ended early", lease.GetAddress())
	default:
		return fmt.Errorf("pull KV from %s: %s", lease.GetAddress(), status.Convert(err).Message())
	}
}

type pullStream = grpc.ServerStreamingClient[batonv1.PullResponse]

func receive(ctx context.Context, stream pullStream, model Model, tokens []int32, into *Queue) error {
	if _, err := stream.Header(); err != nil {
		return err
	}
	claimed := time.Now()
	for _, extent := range Extents(model.Fingerprint, "", tokens, model.WholeState) {
		response, err := stream.Recv()
		if err != nil {
			return err
		}
		header := response.GetHeader()
		if err := model.checkHeader(header, extent); err != nil {
			return err
		}
		if err := into.reserve(ctx, header.GetSize()); err != nil {
			return err
		}
		data, err := receiveData(stream, header)
		if err != nil {
			into.release(header.GetSize())
			return err
		}
		into.push(Block{
			Extent:   extent,
			Data:     data,
			checksum: header.GetChecksum(),
			Prefill:  header.GetPrefill().AsDuration(),
			Computed: claimed.Add(header.GetComputedAfterClaim().AsDuration()),
		}, header.GetSize())
	}
	return nil
}

func (m Model) checkHeader(header *batonv1.BlockHeader, want Extent) error {
	largest := int64(m.BlockBytes) * int64((want.End-want.Start+BlockTokens-1)/BlockTokens)
	switch {
	case int(header.GetStart()) != want.Start || int(header.GetEnd()) != want.End:
		return fmt.Errorf("positions %d to %d came in place of %d to %d", header.GetStart(), header.GetEnd(), want.Start, want.End)
	case !bytes.Equal(header.GetKey(), want.Key[:]):
		return fmt.Errorf("the block at position %d has the key of another prompt or model", want.Start)
	case header.GetKvType() != m.Fingerprint.GetKvType() || header.GetKvRotation() != m.Fingerprint.GetKvRotation():
		return fmt.Errorf("the block at position %d has another kv_type or kv_rotation", want.Start)
	case header.GetSize() <= 0 || header.GetSize() > largest:
		return fmt.Errorf("the block at position %d claims %d bytes, but can have %d at most", want.Start, header.GetSize(), largest)
	}
	return nil
}

func receiveData(stream pullStream, header *batonv1.BlockHeader) ([]byte, error) {
	data := make([]byte, header.GetSize())
	for rest := data; len(rest) > 0; {
		next := frame{rest}
		if err := stream.RecvMsg(&next); err != nil {
			return nil, err
		}
		rest = rest[len(next.data):]
	}
	if checksum(data) != header.GetChecksum() {
		return nil, fmt.Errorf("the block at position %d fails its checksum", header.GetStart())
	}
	return data, nil
}
