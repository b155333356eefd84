package kvtransfer

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// ErrEvicted says that a store no longer has a block.
var ErrEvicted = errors.New("the block has been evicted")

// ErrWrongIncarnation refuses a request that was meant for an earlier process at the same address.
var ErrWrongIncarnation = errors.New("the request was meant for another worker process")

// Stream is the sending side of a Pull or Fetch call.
type Stream = grpc.ServerStreamingServer[batonv1.PullResponse]

// Cache is the part of a block store that peers fetch from.
type Cache interface {
	// Find returns a block from any tier, or ErrEvicted.
	Find(Key) (Block, error)
	// MarkRedundant says that another worker now has the block too.
	MarkRedundant(Key)
}

// Sender streams one worker's blocks to other workers. It implements KVService's Fetch.
// Pull is left to the worker's lease table, which sends its blocks through NewTransfer.
type Sender struct {
	batonv1.UnimplementedKVServiceServer
	Model
	Incarnation string
	Cache       Cache
	// Link, if set, limits the rate of sending.
	Link *Link
}

// CheckPeer refuses a peer that means another worker process, or that could not use this worker's KV.
func CheckPeer(incarnation, wanted string, own, theirs *batonv1.Fingerprint) error {
	if wanted != incarnation {
		return ErrWrongIncarnation
	}
	return Compatible(own, theirs)
}

// Fetch implements KVService. It pins nothing in the store, so a slow peer costs only one block's memory.
func (s *Sender) Fetch(request *batonv1.FetchRequest, stream Stream) error {
	if err := CheckPeer(s.Incarnation, request.GetIncarnation(), s.Fingerprint, request.GetFingerprint()); err != nil {
		return status.Error(codes.FailedPrecondition, err.Error())
	}
	transfer, err := s.NewTransfer(stream, request.GetFingerprint(), request.GetQuantized())
	if err != nil {
		return err
	}
	for _, key := range request.GetKeys() {
		if len(key) != len(Key{}) {
			return status.Errorf(codes.InvalidArgument, "a key has %d bytes", len(key))
		}
		block, err := s.Cache.Find(Key(key))
		if errors.Is(err, ErrEvicted) {
			return nil
		}
		if err != nil {
			return fmt.Errorf("read a block: %w", err)
		}
		if err := transfer.Send(block); err != nil {
			return fmt.Errorf("send a block: %w", err)
		}
		// The peer's request keeps the block cached there, so this copy can be evicted early.
		s.Cache.MarkRedundant(block.Key)
	}
	return nil
}

// Transfer sends blocks on one stream.
type Transfer struct {
	// BeforeSend, if set, is called before each message, so that the caller can notice a receiver that has stopped reading.
	BeforeSend func()

	sender *Sender
	stream Stream
	wire   Format
	opened time.Time
}

// NewTransfer sends the stream's header. The receiver notes when that arrives, and blocks give their times
// relative to it, so the two workers' clocks need not agree.
func (s *Sender) NewTransfer(stream Stream, receiver *batonv1.Fingerprint, quantized bool) (*Transfer, error) {
	t := &Transfer{BeforeSend: func() {}, sender: s, stream: stream, wire: s.wireFormat(receiver, quantized), opened: time.Now()}
	return t, stream.SendHeader(nil)
}

// Send sends a block's header, and then its data in frames.
func (t *Transfer) Send(b Block) error {
	b, err := t.sender.convert(b, FormatOf(t.sender.Fingerprint), t.wire)
	if err != nil {
		return err
	}
	if direct, ok := t.stream.(*directStream); ok {
		t.BeforeSend()
		return direct.deliver(b, t.wire)
	}
	header := &batonv1.BlockHeader{
		Key:                b.Key[:],
		Start:              int32(b.Start),
		End:                int32(b.End),
		Size:               int64(len(b.Data)),
		Checksum:           b.Checksum,
		KvType:             t.wire.Type,
		KvRotation:         t.wire.Rotated,
		Prefill:            durationpb.New(b.Prefill),
		ComputedAfterClaim: durationpb.New(max(0, b.Computed.Sub(t.opened))),
		Cache:              b.Hits,
		Loading:            durationpb.New(b.Loading),
		EnergyJoules:       b.Joules,
		DeviceSeconds:      float32(b.DeviceSeconds),
	}
	t.BeforeSend()
	if err := t.stream.Send(&batonv1.PullResponse{Kind: &batonv1.PullResponse_Header{Header: header}}); err != nil {
		return err
	}
	if err := t.sender.Link.wait(t.stream.Context(), header.GetSize()); err != nil {
		return err
	}
	for data := range slices.Chunk(b.Data, frameBytes) {
		t.BeforeSend()
		if err := t.stream.SendMsg(&frame{data}); err != nil {
			return err
		}
	}
	return nil
}
