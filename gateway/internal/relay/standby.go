package relay

import (
	"context"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// standby is the stream to the target of a live migration. A goroutine opens it and waits
// for the target's Ready, so that the source's tokens are not held up meanwhile.
type standby struct {
	cancel context.CancelFunc
	// answered is closed when that goroutine ends. Only then may the other fields be read.
	answered chan struct{}
	// call is nil unless the target is ready, and complete is set if it has all the KV that it was to fetch.
	call     DecodeCall
	complete bool
}

// openStandby takes a start message whose cache plan names the source. The caller closes the standby, or else its call.
func openStandby(ctx context.Context, config *Config, target *batonv1.Worker, start *batonv1.DecodeStart) *standby {
	start.Standby = true
	// The source has saved only whole blocks so far.
	source := start.GetCache().GetSources()[0]
	source.End -= source.GetEnd() % kvtransfer.BlockTokens

	ctx, cancel := context.WithCancel(ctx)
	s := &standby{cancel: cancel, answered: make(chan struct{})}
	go func() {
		defer close(s.answered)
		call, err := config.Workers.Decode(ctx, target)
		if err != nil {
			return
		}
		// If the start cannot be sent, the receive fails too.
		_ = call.Send(&batonv1.DecodeRequest{Kind: &batonv1.DecodeRequest_Start{Start: start}})
		message, _ := call.Recv()
		// A draining worker accepts a resumed stream too, so it is asked after it has answered.
		if message.GetReady() == nil || !takesWork(ctx, config, target) {
			call.Close()
			return
		}
		s.call = call
		s.complete = message.GetReady().GetKvTokens() >= source.GetEnd()
	}()
	return s
}

func (s *standby) hasAnswered() bool {
	select {
	case <-s.answered:
		return true
	default:
		return false
	}
}

func (s *standby) close() {
	s.cancel()
	<-s.answered
	if s.call != nil {
		s.call.Close()
	}
}
