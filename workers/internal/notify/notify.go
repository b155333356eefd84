// Package notify wakes a goroutine without ever blocking the caller.
package notify

// Signal wakes one goroutine, which receives from it. Several raises before a receive count as one.
type Signal chan struct{}

// New returns a signal that has not been raised.
func New() Signal { return make(Signal, 1) }

// Raise wakes the goroutine, now or at its next receive.
func (s Signal) Raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}
