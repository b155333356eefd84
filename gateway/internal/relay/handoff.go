package relay

import (
	"context"
	"errors"
	"fmt"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/baton/baton/gateway/internal/fleet"
	"github.com/baton/baton/gateway/internal/record"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/bus"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/policy/retry"
)

// handOffState is where the gateway's side of a hand-off stands. The decode worker's messages drive it:
//
//	planned ── Reserved ──▶ prefilling ── a token, or Released ──▶ idle
//	                            ▲                                    │
//	                            └────────────── Reserved ────────────┘
//
// If no prefill worker takes the job, Reserved leads to idle. An attempt on the local route gets no Reserved, and so has no job.
type handOffState int

const (
	// planned means that no job has been offered. The first offer goes to the prefill worker of the attempt's placement.
	planned handOffState = iota
	// prefilling means that a prefill worker has the job, and the decode worker has its lease.
	prefilling
	// idle means that no job is running. A later job is routed anew, since the fleet's load has changed.
	idle
)

// handOff runs the prefill jobs of one attempt. The KV itself goes from worker to worker, never through the gateway.
type handOff struct {
	config *Config
	gen    *generation
	router *router
	placed *placement

	state handOffState
	// job is the latest job that was offered, and reservation counts it against its prefill worker.
	job         *batonv1.JobID
	reservation *fleet.Reservation
}

// dispatch offers the prompt to prefill workers until one takes it, and returns the lease with which the decode worker pulls the KV.
// The lease is nil if no worker takes the job, and the record then has the reasons.
func (h *handOff) dispatch(ctx context.Context) *batonv1.Lease {
	h.endJob()
	var refused []string
	for len(refused) < retry.MaxJobOffers && ctx.Err() == nil {
		reservation, err := h.nextPrefiller(refused)
		if err != nil {
			// After a refusal, the record already says why there is no hand-off.
			if len(refused) == 0 {
				h.gen.timeline.FallBack(record.PrefillFallback, err.Error())
			}
			return nil
		}
		prefiller := reservation.Prefill.Worker
		lease, err := h.offer(ctx, reservation)
		if err == nil {
			h.gen.timeline.JobAccepted(prefiller)
			return lease
		}

		// A worker whose answer was lost or late may have started the job all the same.
		h.endJob()
		if errors.Is(err, bus.ErrNoAnswer) && ctx.Err() == nil {
			h.config.Registry.MarkOffBus(prefiller.GetIncarnation())
		}
		h.gen.timeline.FallBack(record.PrefillFallback, fmt.Sprintf("%s did not take the job: %v", prefiller.GetId(), err))
		refused = append(refused, prefiller.GetIncarnation())
	}
	return nil
}

func (h *handOff) nextPrefiller(refused []string) (*fleet.Reservation, error) {
	if h.state == planned {
		return h.placed.Reservation, nil
	}
	return h.router.choosePrefiller(h.placed, refused)
}

// offer sends one job over NATS, and waits for the prefill worker's lease or refusal.
// The job is taken by Leases.Take in workers/internal/session/lease.go.
func (h *handOff) offer(ctx context.Context, reservation *fleet.Reservation) (*batonv1.Lease, error) {
	h.state = prefilling
	h.job = h.gen.newJobID(reservation.Prefill.Worker)
	h.reservation = reservation

	decoder := h.placed.decoder()
	tokens := h.placed.input.tokens
	// The decode worker pulls only between its engine calls, so the prefill worker must keep the blocks for longer than such a call.
	longestCall := cost.LongestCall(decoder, int(decoder.GetCapacity().GetContextTokens()))
	return h.config.Jobs.Dispatch(ctx, &batonv1.PrefillJob{
		Id: h.job,
		// The prefill worker refuses the job unless its model and KV format match this fingerprint.
		Fingerprint: decoder.GetFingerprint(),
		// The decode worker runs the last token itself, because a prefill worker never samples. Dispatch fills in TokenCount.
		Tokens:  tokens[:len(tokens)-1],
		Cache:   h.gen.prompt.cache.plan(reservation.Prefill),
		Urgency: h.gen.urgency(h.placed.Ticket),
		// Patience is added to the lease's time to live.
		Patience: durationpb.New(cost.Duration(timeoutFactor * longestCall)),
	})
}

// tokenArrived ends the hand-off, since a token proves that the decode worker has the prompt's KV. Later calls do nothing.
// A job whose blocks the worker has pulled has ended with that pull, so only another job needs to be cancelled.
func (h *handOff) tokenArrived(report *batonv1.DecodeReport) {
	if h.state == prefilling && report.GetKvBytes() > 0 && report.GetFallback() == "" {
		h.state = idle
		h.reservation.PrefillDone()
	}
	h.endJob()
	h.placed.PrefillDone()
}

// released follows the decode worker's giving up of its lease: after a failed pull, or without a failure after a preemption.
func (h *handOff) released(failure string) {
	h.endJob()
	if failure != "" {
		h.router.failedPrefillers = append(h.router.failedPrefillers, h.job.GetIncarnation())
		h.gen.timeline.HandOffFailed(failure)
	}
}

// decoderFailed follows the failure of the Decode stream. If the decode worker's engine failed, that worker and not the prefill workers
// broke the hand-offs. That matters for a server that cannot prefill, because its successor needs those prefill workers.
func (h *handOff) decoderFailed(err error) {
	failure, ok := errors.AsType[*workerFailure](err)
	if ok && failure.kind == retry.EngineError && h.placed.decoder().GetServer().GetNeedsPrefill() {
		h.router.failedPrefillers = nil
	}
}

// endJob cancels the running job, if there is one. A prefill worker also drops a job when the decode worker
// closes its pull, but the decode worker may never have opened one.
func (h *handOff) endJob() {
	if h.state != prefilling {
		return
	}
	h.state = idle
	h.config.Jobs.Cancel(h.job)
	h.reservation.PrefillDone()
}
