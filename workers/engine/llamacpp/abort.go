package llamacpp

import (
	"context"
	"runtime"
	"sync/atomic"
	"unsafe"

	"github.com/hybridgroup/yzma/pkg/llama"
)

// abortFlag cancels a context's computation on the CPU while it is set.
//
// llama.cpp polls an abort callback after every operation. A callback in Go would enter Go's scheduler each time, so the
// callback is C's strlen, with the flag as its argument: the result is nonzero exactly when the flag's first byte is.
type abortFlag struct {
	word   *atomic.Uint32
	pinned runtime.Pinner
}

// newAbortFlag installs a flag in a context. Call free after the context has been freed.
func newAbortFlag(context llama.Context) *abortFlag {
	f := &abortFlag{word: new(atomic.Uint32)}
	f.pinned.Pin(f.word)
	native.setAbortCallback(context, native.strlen, unsafe.Pointer(f.word))
	return f
}

func (f *abortFlag) free() { f.pinned.Unpin() }

// setWhenDone sets the flag once ctx is done. The returned function stops watching ctx and clears the flag.
func (f *abortFlag) setWhenDone(ctx context.Context) (reset func()) {
	set := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		f.word.Store(1)
		close(set)
	})
	// AfterFunc runs its function in another goroutine, which could come too late for a short computation.
	if ctx.Err() != nil {
		<-set
	}
	return func() {
		if !stop() {
			<-set
			f.word.Store(0)
		}
	}
}
