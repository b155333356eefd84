package llamacpp

import (
	"math"
	"strings"
	"time"

	"github.com/ebitengine/purego"
)

// shortestPart is about how long the engine computes between two pauses, at least. On a GPU each pause waits for the device
// and leaves it idle for a moment, which would be felt after every layer of a fast call.
const shortestPart = 5 * time.Millisecond

// pauser makes a context stop between layers, through llama.cpp's evaluation callback. llama.cpp first asks the callback about
// each tensor of the graph, computes up to the first that it wants, and then calls it again while the device is idle.
type pauser struct {
	// callback is the C function for the context's parameters.
	callback uintptr
	// pause is nil until OnPause.
	pause func()

	// boundaries counts those of the current call so far. The next pause is at the boundary numbered next, and stride after the last.
	boundaries, next, stride int
	resumed                  time.Time
}

func newPauser() *pauser {
	p := new(pauser)
	p.callback = purego.NewCallback(func(tensor uintptr, ask bool, _ uintptr) bool {
		if ask {
			return p.stopsAfter(native.tensorName(tensor))
		}
		p.stopped()
		// False would end the computation.
		return true
	})
	return p
}

// reset is called before each computation, whose layers may take much longer than those of the one before.
func (p *pauser) reset() {
	p.boundaries = 0
	p.next = 1
	p.stride = 1
	p.resumed = time.Now()
}

func (p *pauser) stopsAfter(tensor string) bool {
	// These are the outputs of a layer's attention part, and of the whole layer.
	if !strings.HasPrefix(tensor, "ffn_inp-") && !strings.HasPrefix(tensor, "l_out-") {
		return false
	}
	p.boundaries++
	return p.pause != nil && p.boundaries == p.next
}

func (p *pauser) stopped() {
	each := max(time.Microsecond, time.Since(p.resumed)/time.Duration(p.stride))
	// The stride at most doubles, because one quick part does not prove that the others are quick.
	p.stride = min(2*p.stride, max(1, int(math.Round(float64(shortestPart)/float64(each)))))
	p.next += p.stride
	p.pause()
	p.resumed = time.Now()
}
