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

// frame is a PullResponse that holds data. The codec writes it to the network without the copies that protobuf would make.
type frame struct{ data []byte }

// blockBuffer collects a block's data from its frames, and computes the checksum on the way.
type blockBuffer struct {
	// data is a Builder because make would first zero a slice, which takes half as long as filling it.
	data     strings.Builder
	missing  int
	checksum uint32
}

func newBlockBuffer(size int) *blockBuffer {
	b := &blockBuffer{missing: size}
	b.data.Grow(size)
	return b
}

func (b *blockBuffer) add(part []byte) {
	_, _ = b.data.Write(part)
	b.missing -= len(part)
	b.checksum = crc32.Update(b.checksum, castagnoli, part)
}

// bytes returns the data without a copy. That is safe because the string is never used again.
func (b *blockBuffer) bytes() []byte {
	return unsafe.Slice(unsafe.StringData(b.data.String()), b.data.Len())
}

// codec is a gRPC codec that writes the same bytes as protobuf would, but copies block data less often. A Puller selects it by name.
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
	into, raw := message.(*blockBuffer)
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
