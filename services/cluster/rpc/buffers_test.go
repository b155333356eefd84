package rpc

import "testing"

func TestPooledBuffersHaveTheLengthAskedFor(t *testing.T) {
	var pool framePool
	for _, length := range []int{1, frameBytes, frameBytes + 1, 2, 4 * frameBytes, frameBytes - 1, frameBytes} {
		buffer := pool.Get(length)
		if len(*buffer) != length {
			t.Fatalf("got %d bytes, want %d", len(*buffer), length)
		}
		// gRPC may return a buffer that it has resliced.
		if length%2 == 1 {
			*buffer = (*buffer)[1:]
		}
		pool.Put(buffer)
	}
}
