package session

import (
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/sched"
)

// unsentLimit is how many tokens may wait for gRPC to take them, if the gateway is of a release that sends no Flow.
const unsentLimit = 1024

// flowControl decides whether a session may go on generating. Its Session's lock guards it.
type flowControl struct {
	// byGateway is set if the gateway sends Flow messages.
	byGateway      bool
	emitted, limit int64
	maxRunning     int
	// onChange may be nil.
	onChange func(sched.Flow)
	// resumed is closed when a pause ends. It is nil unless the session is paused.
	resumed chan struct{}
}

func newFlowControl(first *batonv1.Flow) flowControl {
	if first == nil {
		return flowControl{limit: unsentLimit}
	}
	return flowControl{byGateway: true, limit: first.GetTokenLimit(), maxRunning: int(first.GetMaxRunning())}
}

func (f *flowControl) emit() {
	f.emitted++
	f.set(f.limit, f.maxRunning)
}

// sent follows the writing of so many tokens to the stream.
func (f *flowControl) sent(tokens int) {
	if !f.byGateway {
		f.set(f.limit+int64(tokens), 0)
	}
}

func (f *flowControl) set(limit int64, maxRunning int) {
	before := sched.Flow{Paused: f.resumed != nil, MaxRunning: f.maxRunning}
	now := sched.Flow{Paused: f.emitted >= limit, MaxRunning: maxRunning}
	f.limit = limit
	f.maxRunning = maxRunning
	switch {
	case now.Paused && !before.Paused:
		f.resumed = make(chan struct{})
	case before.Paused && !now.Paused:
		close(f.resumed)
		f.resumed = nil
	}
	if now != before && f.onChange != nil {
		f.onChange(now)
	}
}
