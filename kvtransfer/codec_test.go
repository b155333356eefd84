package kvtransfer

import (
	"bytes"
	"testing"

	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// Whatever the raw codec takes for a frame, protobuf must read the same way.
func FuzzFrame(f *testing.F) {
	f.Add(append(envelope(3), "abc"...), uint8(1), uint8(3))
	f.Add(append(envelope(200), make([]byte, 200)...), uint8(2), uint8(199))
	f.Add(envelope(1<<40), uint8(0), uint8(9))
	f.Fuzz(func(t *testing.T, wire []byte, cut, room uint8) {
		at, got := min(int(cut), len(wire)), newBlockBuffer(int(room))
		if (codec{}).Unmarshal(mem.BufferSlice{mem.SliceBuffer(wire[:at]), mem.SliceBuffer(wire[at:])}, got) != nil {
			return
		}
		want := new(batonv1.PullResponse)
		if proto.Unmarshal(wire, want) != nil || !bytes.Equal(got.bytes(), want.GetData()) || got.checksum != Checksum(want.GetData()) {
			t.Fatalf("read %q, want %q", got.bytes(), want.GetData())
		}
	})
}
