package llamacpp

import "os"

// These limit the memory that a worker keeps ready for exports, in addition to its block store.
const maxReadyBytes, maxReadyBlocks = 64 << 20, 32

// exportBuffers holds block-sized buffers whose pages have already been touched. Until the block store is full, every
// export would otherwise write to fresh pages, and in a virtual machine the page faults take ten times as long as the
// copy.
type exportBuffers struct {
	// blockBytes is the size of a full block. It is 0 until that is known.
	blockBytes int
	ready      [][]byte
}

// take returns a ready buffer if there is one of that size, and otherwise allocates one. The caller keeps it.
func (b *exportBuffers) take(size int) []byte {
	if size != b.blockBytes || len(b.ready) == 0 {
		return make([]byte, size)
	}
	last := len(b.ready) - 1
	buffer := b.ready[last]
	b.ready[last] = nil
	b.ready = b.ready[:last]
	return buffer
}

// prepare adds one ready buffer, and reports whether there was room for it.
func (b *exportBuffers) prepare() bool {
	if b.blockBytes == 0 || len(b.ready) >= min(maxReadyBlocks, maxReadyBytes/b.blockBytes) {
		return false
	}
	buffer := make([]byte, b.blockBytes)
	for page := 0; page < len(buffer); page += os.Getpagesize() {
		buffer[page] = 1
	}
	b.ready = append(b.ready, buffer)
	return true
}
