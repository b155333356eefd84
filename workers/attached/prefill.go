package attached

import (
	"cmp"
	"errors"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/workers/engine/remote"
)

// job waits for its puller. The server is asked only then, so it never holds KV for a lease that nobody claimed.
type job struct {
	*entry
	salt   string
	expiry *time.Timer
}

func (w *Worker) checkPeer(id *batonv1.JobID, puller *batonv1.Fingerprint) error {
	if id.GetIncarnation() != w.config.Incarnation {
		return errors.New("the request was meant for another worker process")
	}
	return kvtransfer.Compatible(w.server.Fingerprint, puller)
}

// Take implements bus.JobTaker.
func (w *Worker) Take(request *batonv1.PrefillJob) (*batonv1.Lease, error) {
	// A job leaves out the last token, which a server needs too.
	id, count, salt := request.GetId(), int(request.GetTokenCount())+1, request.GetCache().GetSalt()
	if err := cmp.Or(w.checkPeer(id, request.GetFingerprint()), w.checkLength(count)); err != nil {
		return nil, err
	}
	j := &job{salt: salt, entry: &entry{
		urgency: request.GetUrgency(), chain: kvtransfer.NewChain(w.server.Fingerprint, salt, request.GetTokens()), slots: 1, prompt: count, reserved: count, computes: true,
	}}
	// A job that comes twice takes the place of the first.
	w.Cancel(id)
	if err := w.join(j.entry); err != nil {
		return nil, err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.jobs[kvtransfer.KeyOf(id)], j.expiry = j, time.AfterFunc(w.config.LeaseTime, func() { w.Cancel(id) })
	return &batonv1.Lease{Job: id, Address: w.config.Address, NeedsTokens: true}, nil
}

// claim returns a job to one caller only.
func (w *Worker) claim(id *batonv1.JobID) *job {
	w.mu.Lock()
	defer w.mu.Unlock()
	j := w.jobs[kvtransfer.KeyOf(id)]
	delete(w.jobs, kvtransfer.KeyOf(id))
	if j != nil {
		j.expiry.Stop()
	}
	return j
}

// Cancel implements bus.JobTaker. A claimed job ends only with its pull: the
// gateway cancels at the first token, when SGLang's prefill may not have ended yet.
func (w *Worker) Cancel(id *batonv1.JobID) {
	if j := w.claim(id); j != nil {
		w.leave(j.entry)
	}
}

// Pull implements KVService.
func (w *Worker) Pull(request *batonv1.PullRequest, stream grpc.ServerStreamingServer[batonv1.PullResponse]) error {
	if err := w.checkPeer(request.GetJob(), request.GetFingerprint()); err != nil {
		return status.Error(codes.FailedPrecondition, err.Error())
	}
	j := w.claim(request.GetJob())
	if j == nil {
		return status.Error(codes.NotFound, "the lease has expired, was cancelled, or already has a puller")
	}
	defer w.leave(j.entry)
	if len(request.GetTokens()) != j.prompt || request.GetSampling().GetParameters() == nil {
		return status.Errorf(codes.FailedPrecondition, "the pull lacks its parameters, or the job's %d tokens", j.prompt)
	}
	if err := j.awaitSeat(stream.Context()); err != nil {
		return err
	}
	started := time.Now()
	hits, err := w.server.Prefill(stream.Context(), remote.Request{Prompt: request.GetTokens(), Sampling: request.GetSampling(), Salt: j.salt}, func(ticket *batonv1.Ticket) error {
		return stream.Send(&batonv1.PullResponse{Kind: &batonv1.PullResponse_Ticket{Ticket: ticket}})
	})
	w.suspect(err)
	if err == nil {
		w.notePrefill(j.entry, hits, time.Since(started))
		w.remember(w.chain(j.salt, request.GetTokens()))
	}
	return err
}
