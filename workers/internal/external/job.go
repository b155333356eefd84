package external

import (
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/workers/internal/external/engineclient"
	"github.com/baton/baton/workers/internal/session"
)

// job is a session.PullHandler. The server is asked only once the decode worker pulls, so it never holds KV for a lease that nobody claims.
type job struct {
	*sequence
	worker *Worker
	lease  *session.Lease
}

// Accept implements session.PullHandler.
func (j *job) Accept(request *batonv1.PullRequest) error {
	if len(request.GetTokens()) != j.entry.PromptTokens || request.GetSampling().GetParameters() == nil {
		return fmt.Errorf("the pull lacks its parameters, or the job's %d tokens", j.entry.PromptTokens)
	}
	return nil
}

// Serve implements session.PullHandler. It sends the server's ticket in place of blocks, and returns once the server has done its part.
func (j *job) Serve(request *batonv1.PullRequest, stream kvtransfer.Stream) error {
	if err := j.await(j.admitted); err != nil {
		return status.Error(codes.Aborted, err.Error())
	}
	w := j.worker
	plan := j.lease.Request.GetCache()
	timer := w.costs.startPrefill()
	defer timer.stop()
	prompt := engineclient.Request{Prompt: request.GetTokens(), Sampling: request.GetSampling(), Salt: plan.GetSalt()}
	hits, err := w.server.Prefill(stream.Context(), prompt, func(ticket *batonv1.Ticket) error {
		return stream.Send(&batonv1.PullResponse{Kind: &batonv1.PullResponse_Ticket{Ticket: ticket}})
	})
	if err != nil {
		w.Health.checkAfter(err)
		return err
	}
	timer.observe(j.sequence, hits)
	w.recordSent(plan, w.chain(plan, request.GetTokens()))
	return nil
}
