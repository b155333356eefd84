package kvtransfer

import (
	"context"
	"fmt"
	"io"
	"time"

	"google.golang.org/grpc/metadata"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// Partner is a worker in the same process. Its KVService is called directly, and its blocks are shared and not copied.
type Partner struct {
	Incarnation string
	Service     batonv1.KVServiceServer
}

func (p *Partner) is(incarnation string) bool { return p != nil && p.Incarnation == incarnation }

// directStream is the Stream of a call to a Partner. A Transfer hands it whole blocks, so it sends no messages.
type directStream struct {
	Stream
	ctx    context.Context
	puller Puller
	from   Arrival
	// expected are the blocks that have yet to come.
	expected []Extent
	into     Sink
}

// receiveDirectly is receive for a call to a Partner, which serve makes on this goroutine.
func (p Puller) receiveDirectly(ctx context.Context, serve func(Stream) error, from Arrival, blocks []Extent, into Sink) (int, error) {
	stream := &directStream{ctx: ctx, puller: p, from: from, expected: blocks, into: into}
	err := serve(stream)
	if err == nil && len(stream.expected) > 0 {
		err = io.EOF
	}
	return len(blocks) - len(stream.expected), err
}

func (s *directStream) Context() context.Context { return s.ctx }

func (s *directStream) SendHeader(metadata.MD) error { return nil }

// deliver passes a block in the given format on to the sink.
func (s *directStream) deliver(b Block, format Format) error {
	if len(s.expected) == 0 || b.Key != s.expected[0].Key {
		return fmt.Errorf("the block at position %d has the key of another prompt or model", b.Start)
	}
	b.Extent = s.expected[0]
	b.Arrival = s.from
	b.Wire = format
	b.WireBytes = len(b.Data)
	size := int64(len(b.Data))
	if err := s.into.Reserve(s.ctx, size); err != nil {
		return err
	}
	started := time.Now()
	err := s.puller.Link.wait(s.ctx, size)
	if err == nil {
		b, err = s.puller.convert(b, format, FormatOf(s.puller.Fingerprint))
	}
	if err != nil {
		s.into.Unreserve(size)
		return err
	}
	b.Took = time.Since(started)
	s.into.Push(b, size)
	s.expected = s.expected[1:]
	return nil
}
