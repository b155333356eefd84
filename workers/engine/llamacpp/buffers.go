package llamacpp

import "os"

// A worker keeps at most so much memory ready for exports, beside its block store.
const mostReadyBytes, mostReadyBlocks = 64 << 20, 32

// exportBuffers holds memory for blocks that the system has already mapped. Until the block store is full, every
// export writes to new pages, and in a virtual machine their faults take ten times as long as the copy.
type exportBuffers struct {
	// blockBytes is 0 if states have no usual size.
	blockBytes int
	ready      [][]byte
}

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

// prepare maps the memory of one more block, and reports whether it did.
func (b *exportBuffers) prepare() bool {
	if b.blockBytes == 0 || len(b.ready) >= min(mostReadyBlocks, mostReadyBytes/b.blockBytes) {
		return false
	}
	buffer := make([]byte, b.blockBytes)
	for page := 0; page < len(buffer); page += os.Getpagesize() {
		buffer[page] = 1
	}
	b.ready = append(b.ready, buffer)
	return true
}
