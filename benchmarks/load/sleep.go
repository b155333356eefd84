package load

import (
	"time"

	"golang.org/x/sys/unix"
)

// sleepPrecisely blocks its thread, so it is for the last moments only.
func sleepPrecisely(until time.Time) {
	for left := time.Until(until); left > 0; left = time.Until(until) {
		timeout := unix.NsecToTimeval(left.Nanoseconds())
		// A signal only makes the loop go round again.
		_, _ = unix.Select(0, nil, nil, nil, &timeout)
	}
}
