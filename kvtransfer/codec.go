package kvtransfer

import (
	"errors"
	"hash/crc32"
	"strings"
	"unsafe"

	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
)

const (
	codecName = "baton-kv"
	// frameBytes keeps a frame and its envelope within gRPC's largest pooled buffer.
	frameBytes = 1<<20 - 16
	// dataField is the number of PullResponse.data.
	dataField = 2
)

// frame is a PullResponse with data, which goes to the network without protobuf's copies.
type frame struct{ data []byte }

// assembly is a block's data that frames are received into.
type assembly struct {
	// data is no slice, because make would first zero it, which takes half as long as filling it.
	data     strings.Builder
	missing  int
	checksum uint32
}

func newAssembly(size int) *assembly {
	a := &assembly{missing: size}
	a.data.Grow(size)
	return a
}

func (a *assembly) add(part []byte) {
	_, _ = a.data.Write(part)
	a.missing, a.checksum = a.missing-len(part), crc32.Update(a.checksum, castagnoli, part)
}

// bytes hands the data over. Nothing else refers to it.
func (a *assembly) bytes() []byte {
	return unsafe.Slice(unsafe.StringData(a.data.String()), a.data.Len())
}

// codec writes the same bytes as protobuf would. A puller asks for it by its name.
type codec struct{ encoding.CodecV2 }

func init() { encoding.RegisterCodecV2(codec{encoding.GetCodecV2(proto.Name)}) }

func (codec) Name() string { return codecName }

func envelope(size int) []byte {
	return protowire.AppendVarint(protowire.AppendTag(nil, dataField, protowire.BytesType), uint64(size))
}

func (c codec) Marshal(message any) (mem.BufferSlice, error) {
	f, raw := message.(*frame)
	if !raw {
		return c.CodecV2.Marshal(message)
	}
	return mem.BufferSlice{mem.SliceBuffer(envelope(len(f.data))), mem.SliceBuffer(f.data)}, nil
}

var errBadFrame = errors.New("a frame does not fit the block that was announced")

func (c codec) Unmarshal(wire mem.BufferSlice, message any) error {
	into, raw := message.(*assembly)
	if !raw {
		return c.CodecV2.Unmarshal(wire, message)
	}
	var head [16]byte
	seen := head[:wire.CopyTo(head[:])]
	field, kind, tagLength := protowire.ConsumeTag(seen)
	if tagLength < 0 || field != dataField || kind != protowire.BytesType {
		return errBadFrame
	}
	size, sizeLength := protowire.ConsumeVarint(seen[tagLength:])
	skip := tagLength + sizeLength
	if sizeLength < 0 || size == 0 || size != uint64(wire.Len()-skip) || size > uint64(into.missing) {
		return errBadFrame
	}
	for _, buffer := range wire {
		part := buffer.ReadOnlyData()
		skipped := min(skip, len(part))
		skip -= skipped
		into.add(part[skipped:])
	}
	return nil
}
