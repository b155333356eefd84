package decode

import (
	"context"
	"fmt"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

const (
	// maxHandOffs is how often a sequence asks for a prefill worker.
	maxHandOffs = 4
	// maxFailedPulls keeps a prompt that ends prefill workers from ending them all.
	maxFailedPulls = 2
)

// handOff is one try at getting the prompt's KV from a prefill worker.
type handOff struct {
	leases chan *batonv1.Lease
	// dropped is closed if the loop gives the lease up, after failure is set if it will ask again.
	dropped chan struct{}
	failure string
}

func (s *sequence) beginHandOff() {
	s.handOff = &handOff{leases: make(chan *batonv1.Lease, 1), dropped: make(chan struct{})}
	s.tries++
	s.worker.line.HandOff(s, s.handOff.leases)
	s.handOffs <- s.handOff
}

// endHandOff leaves what is missing to another hand-off, after a preemption or a failed pull, or else to local prefill.
func (s *sequence) endHandOff(preempted bool) {
	h, failure, again := s.handOff, s.Tally.Abandoned, false
	if !preempted && failure != nil && s.Cached < s.Needs() && !s.Distrusts() && !s.Gone() {
		s.failedPulls++
		again = s.failedPulls < maxFailedPulls && s.tries < maxHandOffs
	}
	if again {
		h.failure, s.Tally.Abandoned = failure.Error(), nil
	}
	if s.Cached < s.Needs() {
		close(h.dropped)
	}
	s.handOff, s.awaiting = nil, again || preempted && s.tries < maxHandOffs
	switch {
	case again:
		s.beginHandOff()
	case preempted && !s.awaiting:
		s.Tally.Abandoned = fmt.Errorf("other requests took its KV space during %d hand-offs", s.tries)
	}
}

// askForLeases serves the loop's hand-offs until there is output. It returns
// an error only if the request has ended; a failed pull is left to the loop.
func (r *request) askForLeases(ctx context.Context, stream Stream) error {
	var h *handOff
	next, dropped := r.handOffs, (chan struct{})(nil)
	for {
		select {
		case h = <-next:
			if err := stream.Send(&batonv1.DecodeResponse{Kind: &batonv1.DecodeResponse_Reserved{Reserved: &batonv1.Reserved{}}}); err != nil {
				return err
			}
			request, err := stream.Recv()
			if err != nil {
				return err
			}
			h.leases <- request.GetSource().GetLease()
			next, dropped = nil, h.dropped
		case <-dropped:
			// A lease that was never pulled would pin the prefill worker's store until it expires.
			if err := stream.Send(&batonv1.DecodeResponse{Kind: &batonv1.DecodeResponse_Released{Released: &batonv1.Released{Failure: h.failure}}}); err != nil {
				return err
			}
			next, dropped = r.handOffs, nil
		case <-r.out.posted:
			r.out.posted.Raise()
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
