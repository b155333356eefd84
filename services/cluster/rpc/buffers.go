package rpc

import "sync"

// frameBytes is the largest payload of the HTTP/2 frames that gRPC sends.
const frameBytes = 16 << 10

// framePool replaces gRPC's default buffer pool, which zeroes each buffer before use. For a KV transfer that
// zeroing is a wasted pass over all of the data, because the buffer is overwritten at once.
type framePool struct{ frames sync.Pool }

func (p *framePool) Get(length int) *[]byte {
	if length > frameBytes {
		return new(make([]byte, length))
	}
	buffer, ok := p.frames.Get().(*[]byte)
	if !ok {
		return new(make([]byte, length, frameBytes))
	}
	*buffer = (*buffer)[:length]
	return buffer
}

func (p *framePool) Put(buffer *[]byte) {
	if cap(*buffer) == frameBytes {
		p.frames.Put(buffer)
	}
}
