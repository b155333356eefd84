package llamacpp

import (
	"context"
	"runtime"
	"sync/atomic"
	"unsafe"

	"github.com/hybridgroup/yzma/pkg/llama"
)

// abortFlag ends a computation on the CPU while it is set.
//
// llama.cpp asks a callback after every operation. C's strlen serves as that callback, since it
// is nonzero exactly when the flag's first byte is. One in Go would enter the scheduler each time.
type abortFlag struct{ word atomic.Uint32 }

func newAbortFlag(context llama.Context, pinned *runtime.Pinner) *abortFlag {
	f := new(abortFlag)
	pinned.Pin(f)
	native.setAbortCallback(context, native.strlen, unsafe.Pointer(f))
	return f
}

// setWhenDone sets the flag once ctx is done, until reset.
func (f *abortFlag) setWhenDone(ctx context.Context) (reset func()) {
	set := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		f.word.Store(1)
		close(set)
	})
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
