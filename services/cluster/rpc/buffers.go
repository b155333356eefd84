package rpc

import "sync"

// frameBytes is the most that gRPC puts in an HTTP/2 frame.
const frameBytes = 16 << 10

// framePool is gRPC's buffer pool without the zeroing, which is a pass over all KV that it overwrites at once.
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
