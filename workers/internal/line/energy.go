package line

import (
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/host/gpu"
)

// Energy is a member's share of what the GPUs drew during its engine calls.
type Energy struct {
	joules float64
	// unknown is set once any part of it is.
	unknown bool
}

// Add takes in a part, which is nil if it is not known.
func (e *Energy) Add(joules *float64) {
	e.unknown = e.unknown || joules == nil
	if joules != nil {
		e.joules += *joules
	}
}

// Joules is nil unless every part is known.
func (e *Energy) Joules() *float64 {
	if e.unknown {
		return nil
	}
	return new(e.joules)
}

// Joules returns the energy of so many tokens of the latest engine call, at the latest power reading. It is nil without one.
func (k Kit) Joules(tokens int) *float64 {
	readings, _ := k.GPUs.State()
	watts := gpu.Sum(readings, func(g *batonv1.GPU) *float64 { return g.PowerWatts })
	if watts == nil {
		return nil
	}
	return new(*watts * k.Engine.Share(tokens))
}
