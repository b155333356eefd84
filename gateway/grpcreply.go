package gateway

import (
	"runtime"

	"google.golang.org/grpc/encoding"
	protocodec "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"
)

// largeReply is a unary reply that is larger than a stream's window. grpc-go only queues a message, and keeps it for as long as
// the client does not read, also after the handler has returned. So the request's memory is given back by sent.
type largeReply struct {
	message proto.Message
	// sent is called once grpc-go has let go of the message's bytes, and perhaps again.
	sent func()
}

// Get and Put make the reply the mem.BufferPool of its own bytes, which is how grpc-go says that it is done with them.
func (largeReply) Get(length int) *[]byte { return new(make([]byte, length)) }
func (r largeReply) Put(*[]byte)          { r.sent() }

// replyCodec is gRPC's protobuf codec, which also marshals a largeReply.
type replyCodec struct{ encoding.CodecV2 }

func newReplyCodec() replyCodec { return replyCodec{encoding.GetCodecV2(protocodec.Name)} }

func (c replyCodec) Marshal(message any) (mem.BufferSlice, error) {
	reply, isLarge := message.(largeReply)
	if !isLarge {
		return c.CodecV2.Marshal(message)
	}
	data, err := proto.Marshal(reply.message)
	if err != nil {
		return nil, err
	}
	reply.message = nil
	// A connection that breaks drops its queue without a Put.
	runtime.AddCleanup(&data[0], func(sent func()) { sent() }, reply.sent)
	return mem.BufferSlice{mem.NewBuffer(&data, reply)}, nil
}
