package session

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/telemetry"
)

var (
	errUnclaimed = errors.New("the lease expired before anyone pulled")
	errStalled   = errors.New("the lease expired because its puller stopped reading")
	// errCancelled wraps context.Canceled without printing it (%.0w), so that a trace does not show it as a failure.
	errCancelled = fmt.Errorf("the job was cancelled%.0w", context.Canceled)
)

// PrefillBackend runs prefill jobs on an engine.
type PrefillBackend interface {
	// StartPrefill queues the job of a new lease, and returns without waiting for it.
	StartPrefill(*Lease) (PullHandler, error)
}

// PullHandler is a backend's side of a lease: it answers the decode worker's pull.
type PullHandler interface {
	// Accept checks a pull. If it fails, the lease stays open for another pull.
	Accept(*batonv1.PullRequest) error
	// Serve answers the accepted pull. The lease ends when it returns.
	Serve(*batonv1.PullRequest, kvtransfer.Stream) error
}

// LeaseConfig describes a prefill worker to its lease table.
type LeaseConfig struct {
	Backend PrefillBackend
	// Self has the worker's incarnation, address and fingerprint.
	Self *batonv1.Worker
	// TimeToLive is how long a lease waits for its puller. A job can ask for more.
	TimeToLive time.Duration
	// External is set for vLLM and SGLang. The pull then always brings the prompt, and a job that is being pulled cannot
	// be cancelled: earlier gateways cancel every job at the first token, and SGLang's prefill may not have ended by then.
	External bool
	// Tracer may be nil.
	Tracer trace.Tracer
}

// Leases is a prefill worker's table of the jobs that it has taken and that have not been pulled to their end.
// It takes jobs from NATS as a bus.JobTaker, and serves KVService's Pull.
type Leases struct {
	ctx    context.Context
	config LeaseConfig

	mu     sync.Mutex
	leases map[jobKey]*Lease
}

type jobKey struct {
	request string
	attempt int32
}

func keyOf(job *batonv1.JobID) jobKey { return jobKey{job.GetRequestId(), job.GetAttempt()} }

// NewLeases returns an empty table, none of whose leases outlasts ctx.
func NewLeases(ctx context.Context, c LeaseConfig) *Leases {
	return &Leases{ctx: ctx, config: c, leases: map[jobKey]*Lease{}}
}

// Take implements bus.JobTaker. It queues a job from a gateway, and returns the message with which a decode worker can claim
// the job's Lease. Nothing has been computed by then. The bus calls Take and Cancel from one goroutine.
func (t *Leases) Take(request *batonv1.PrefillJob) (*batonv1.Lease, error) {
	id := request.GetId()
	if err := t.checkPeer(id, request.GetFingerprint()); err != nil {
		return nil, err
	}
	if t.find(id) != nil {
		return nil, errors.New("the job already has a lease")
	}
	lease := t.newLease(request)
	handler, err := t.config.Backend.StartPrefill(lease)
	if err != nil {
		lease.Fail(err)
		return nil, err
	}
	lease.handler = handler

	t.mu.Lock()
	defer t.mu.Unlock()
	t.leases[keyOf(id)] = lease
	lease.expiry = time.AfterFunc(lease.timeToLive, func() { t.expire(lease) })
	needsTokens := t.config.External || len(request.GetTokens()) == 0
	return &batonv1.Lease{Job: id, Address: t.config.Self.GetAddress(), NeedsTokens: needsTokens}, nil
}

// newLease returns a lease whose context has the client's deadline and the job's span.
func (t *Leases) newLease(request *batonv1.PrefillJob) *Lease {
	ctx, releaseTimer := t.ctx, func() {}
	if left := request.GetTimeLeft(); left != nil {
		ctx, releaseTimer = context.WithTimeout(ctx, left.AsDuration())
	}
	parent := telemetry.TraceContext{Parent: request.GetTraceparent(), State: request.GetTracestate()}
	ctx, span := parent.Continue(ctx, t.config.Tracer, "prefill job",
		trace.WithSpanKind(trace.SpanKindConsumer), trace.WithAttributes(attribute.Int("baton.tokens", int(request.GetTokenCount()))))

	lease := &Lease{Request: request, timeToLive: t.config.TimeToLive + max(0, request.GetPatience().AsDuration())}
	lease.ctx, lease.end = context.WithCancelCause(ctx)
	context.AfterFunc(lease.ctx, func() {
		releaseTimer()
		telemetry.End(span, context.Cause(lease.ctx))
	})
	return lease
}

// Cancel implements bus.JobTaker.
func (t *Leases) Cancel(id *batonv1.JobID) {
	lease := t.find(id)
	if lease == nil || t.config.External && lease.isClaimed() {
		return
	}
	t.remove(lease, errCancelled)
}

// Serving returns a KVService that serves Pull from this table, and everything else from another.
func (t *Leases) Serving(rest batonv1.KVServiceServer) batonv1.KVServiceServer {
	return kvService{KVServiceServer: rest, leases: t}
}

// pull serves the decode worker that claims a lease.
func (t *Leases) pull(request *batonv1.PullRequest, stream kvtransfer.Stream) error {
	if err := t.checkPeer(request.GetJob(), request.GetFingerprint()); err != nil {
		return status.Error(codes.FailedPrecondition, err.Error())
	}
	lease := t.find(request.GetJob())
	if lease == nil {
		return status.Error(codes.NotFound, "the lease has expired or was cancelled")
	}
	if err := lease.claim(request); err != nil {
		return status.Error(codes.FailedPrecondition, err.Error())
	}
	defer t.remove(lease, errCancelled)
	// The job stops as soon as its puller leaves, even if Serve is waiting for something else.
	stopWatching := context.AfterFunc(stream.Context(), func() { t.remove(lease, errCancelled) })
	defer stopWatching()
	return lease.handler.Serve(request, stream)
}

// Busy reports whether any job has yet to be pulled.
func (t *Leases) Busy() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.leases) > 0
}

func (t *Leases) checkPeer(id *batonv1.JobID, decoder *batonv1.Fingerprint) error {
	self := t.config.Self
	return kvtransfer.CheckPeer(self.GetIncarnation(), id.GetIncarnation(), self.GetFingerprint(), decoder)
}

func (t *Leases) find(id *batonv1.JobID) *Lease {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.leases[keyOf(id)]
}

func (t *Leases) expire(lease *Lease) {
	if lease.isClaimed() {
		t.remove(lease, errStalled)
	} else {
		t.remove(lease, errUnclaimed)
	}
}

// remove ends a lease and forgets it.
func (t *Leases) remove(lease *Lease, cause error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	lease.expiry.Stop()
	if key := keyOf(lease.Request.GetId()); t.leases[key] == lease {
		delete(t.leases, key)
	}
	lease.end(cause)
}

type kvService struct {
	batonv1.KVServiceServer
	leases *Leases
}

func (s kvService) Pull(request *batonv1.PullRequest, stream kvtransfer.Stream) error {
	return s.leases.pull(request, stream)
}

// Lease is a prefill worker's promise to compute one job and keep its KV for the decode worker. It ends when the
// KV has been pulled, when the job is cancelled, when the puller leaves, or when the puller is idle for the time to live.
type Lease struct {
	Request *batonv1.PrefillJob

	ctx        context.Context
	end        context.CancelCauseFunc
	handler    PullHandler
	timeToLive time.Duration
	// expiry runs until the lease is claimed, and afterwards while a message waits for the puller to read it.
	expiry *time.Timer

	mu      sync.Mutex
	claimed bool
}

// Context is done once the lease has ended, and its job should stop.
func (l *Lease) Context() context.Context { return l.ctx }

// Fail ends the lease. It stays in the table, so that a puller that comes later still learns the cause.
func (l *Lease) Fail(cause error) { l.end(cause) }

func (l *Lease) claim(request *batonv1.PullRequest) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.claimed {
		return errors.New("the lease already has a puller")
	}
	if err := l.handler.Accept(request); err != nil {
		return err
	}
	l.claimed = true
	l.expiry.Stop()
	return nil
}

func (l *Lease) isClaimed() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.claimed
}
