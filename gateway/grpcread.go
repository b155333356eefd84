package gateway

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	_ "google.golang.org/grpc/encoding/gzip" // Clients may compress their messages.
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/services/cluster/rpc"
)

// wireStream is the part of grpc-go's transport stream that reads a message's length apart from the message. The public API only reads
// both at once, which leaves no moment to wait for memory. Every test over gRPC fails if a new grpc-go changes these methods.
type wireStream interface {
	ReadMessageHeader(header []byte) error
	Read(bytes int) (mem.BufferSlice, error)
	RecvCompress() string
}

// guardedStream is an admitted call. It reads the call's messages in place of grpc-go, by the steps that guard lists.
type guardedStream struct {
	grpc.ServerStream
	ctx    context.Context
	guard  guard
	method string
	// fromREST is set if the message has passed those steps as JSON.
	fromREST bool
	// received is set after the call's first message.
	received bool
	// replyQueued is set once a largeReply has taken over the closing of the permit.
	replyQueued bool
}

func (s *guardedStream) Context() context.Context { return s.ctx }

// SendMsg sends a stream's event, or a unary call's reply.
func (s *guardedStream) SendMsg(message any) error {
	reply, _ := message.(proto.Message)
	if _, isEvent := message.(*api.Event); isEvent || s.fromREST || proto.Size(reply) <= streamWindowBytes {
		return s.ServerStream.SendMsg(message)
	}
	err := s.ServerStream.SendMsg(largeReply{message: reply, sent: api.CallerOf(s.ctx).Permit.Close})
	s.replyQueued = err == nil
	return err
}

// close follows the handler's return.
func (s *guardedStream) close() {
	permit := api.CallerOf(s.ctx).Permit
	permit.Leave()
	if !s.replyQueued {
		permit.Close()
	}
}

// RecvMsg returns io.EOF once the client has closed its half of the stream.
func (s *guardedStream) RecvMsg(into any) error {
	c := begin(s.ctx)
	isFirst := !s.received
	s.received = true
	message, _ := into.(proto.Message)
	err := s.receive(c, message)
	c.watchdog.Stop()
	if err == nil || errors.Is(err, io.EOF) {
		return err
	}
	if isFirst {
		s.guard.backend.Rejected(s.ctx, s.method, err)
	}
	return c.end(err)
}

func (s *guardedStream) receive(c call, into proto.Message) error {
	data, err := s.read(c)
	if err != nil {
		return err
	}
	if !s.fromREST && len(data) > api.OutlinedBytes {
		outline, err := outlineOf(data, into.ProtoReflect().Descriptor())
		if err != nil {
			return err
		}
		if err := outline.Admit(s.guard.backend, api.CallerOf(s.ctx)); err != nil {
			return err
		}
	}
	if err := proto.Unmarshal(data, into); err != nil {
		return &api.Error{Code: codes.InvalidArgument, Message: "the message is malformed: " + err.Error()}
	}
	return nil
}

// read returns the next message's bytes. On the wire, a byte that says whether they are compressed and four with their length come first.
func (s *guardedStream) read(c call) ([]byte, error) {
	wire, ok := grpc.ServerTransportStreamFromContext(s.ctx).(wireStream)
	if !ok {
		return nil, &api.Error{Code: codes.Internal, Message: "this build's grpc-go does not let the gateway read messages"}
	}
	var header [5]byte
	c.watchdog.Reset(s.guard.timeouts.Body)
	if err := wire.ReadMessageHeader(header[:]); err != nil {
		return nil, err
	}
	compressed := header[0] != 0
	length := int(binary.BigEndian.Uint32(header[1:]))

	permit := api.CallerOf(s.ctx).Permit
	earlierBytes := permit.BodyBytes()

	// JSON can grow on its way to protobuf, and validation says so in its own words.
	if !s.fromREST {
		if length > rpc.MaxMessageBytes {
			return nil, errMessageTooLarge
		}
		size := length
		if compressed {
			size = min(length*maxCompression, rpc.MaxMessageBytes)
		}
		c.watchdog.Stop()
		if err := s.guard.awaitMemory(s.ctx, size); err != nil {
			return nil, err
		}
		c.watchdog.Reset(s.guard.timeouts.Body)
	}

	frames, err := wire.Read(length)
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	if err != nil {
		return nil, err
	}
	defer frames.Free()
	if !compressed {
		return frames.Materialize(), nil
	}
	data, err := decompress(wire.RecvCompress(), frames.Materialize())
	permit.SetBody(earlierBytes + len(data))
	return data, err
}

// maxCompression is the best ratio that gzip reaches.
const maxCompression = 1032

// errMessageTooLarge has the code and the words of gRPC's own refusal.
var errMessageTooLarge = &api.Error{
	Code: codes.ResourceExhausted, Reason: api.TooLarge,
	Message: fmt.Sprintf("the message is larger than max (%d MiB); shorten it", rpc.MaxMessageBytes>>20),
}

func decompress(method string, compressed []byte) (data []byte, err error) {
	compressor := encoding.GetCompressor(method)
	if compressor == nil {
		return nil, &api.Error{Code: codes.InvalidArgument, Message: "the message is compressed, but the call names no grpc-encoding"}
	}
	reader, err := compressor.Decompress(bytes.NewReader(compressed))
	if err == nil {
		data, err = io.ReadAll(io.LimitReader(reader, rpc.MaxMessageBytes+1))
	}
	switch {
	case err != nil:
		return nil, &api.Error{Code: codes.InvalidArgument, Message: "the message cannot be decompressed: " + err.Error()}
	case len(data) > rpc.MaxMessageBytes:
		return nil, errMessageTooLarge
	default:
		return data, nil
	}
}
