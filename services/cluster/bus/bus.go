// Package bus carries Baton's control messages over core NATS: presence and
// prefill jobs, never KV or output. Nothing is stored in the broker.
package bus

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/baton/baton/services/cluster/auth"

	"github.com/nats-io/nats.go"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/telemetry"
)

// Heartbeat is the longest that a live worker goes without announcing itself.
const Heartbeat = time.Second

const (
	presenceSubject = "baton.v1.presence"
	// A message here asks every worker for its presence.
	rollCallSubject = "baton.v1.rollcall"
	gatewaySubject  = "baton.v1.gateways"
	// The worker's incarnation follows these.
	prefillSubjects  = "baton.v1.prefill."
	snapshotSubjects = "baton.v1.snapshot."

	replyLimit = 2 * time.Second
)

// Announce publishes a worker's presence.
func (b *Bus) Announce(presence *batonv1.Presence) { b.publish(presenceSubject, presence) }

// MaxBytes returns the size of the largest message that the broker takes.
func (b *Bus) MaxBytes() int { return int(cmp.Or(b.conn.MaxPayload(), 1<<20)) - auth.SealBytes }

// OnRollCall calls announce whenever a gateway may not know this worker, and snapshot before
// that if a gateway has missed reports of its cache. Neither may block.
func (b *Bus) OnRollCall(incarnation string, announce, snapshot func()) error {
	_, err := b.conn.Subscribe(rollCallSubject, func(*nats.Msg) { announce() })
	if err == nil {
		_, err = b.conn.Subscribe(snapshotSubjects+incarnation, func(*nats.Msg) {
			snapshot()
			announce()
		})
	}
	b.whenConnected(announce)
	return err
}

// AskSnapshot has a worker report its whole cache. If the message is lost, the gateway asks again.
func (b *Bus) AskSnapshot(incarnation string) { _ = b.conn.Publish(snapshotSubjects+incarnation, nil) }

// AnnounceGateway tells the other gateways of this one.
func (b *Bus) AnnounceGateway(incarnation string) {
	b.publish(gatewaySubject, &batonv1.GatewayPresence{Incarnation: incarnation})
}

// WatchGateways passes on every gateway's announcements, this one's too.
func (b *Bus) WatchGateways(seen func(incarnation string)) error {
	_, err := b.conn.Subscribe(gatewaySubject, func(m *nats.Msg) {
		if presence := new(batonv1.GatewayPresence); b.decode(m, presence) {
			seen(presence.GetIncarnation())
		}
	})
	return err
}

// WatchPresence passes on every worker's presence, and asks for it after each connection.
func (b *Bus) WatchPresence(seen func(*batonv1.Presence)) error {
	_, err := b.conn.Subscribe(presenceSubject, func(m *nats.Msg) {
		if presence := new(batonv1.Presence); b.decode(m, presence) {
			seen(presence)
		}
	})
	// If this is lost, the next heartbeat tells the same.
	b.whenConnected(func() { _ = b.conn.Publish(rollCallSubject, nil) })
	return err
}

// ErrNoAnswer is the cause when a job was neither taken nor refused.
var ErrNoAnswer = errors.New("no answer over NATS")

// JobTaker is a prefill worker.
type JobTaker interface {
	Take(*batonv1.PrefillJob) (*batonv1.Lease, error)
	Cancel(*batonv1.JobID)
}

// ServeJobs passes the commands for one incarnation to taker, in order.
func (b *Bus) ServeJobs(incarnation string, taker JobTaker) error {
	_, err := b.conn.Subscribe(prefillSubjects+incarnation, func(m *nats.Msg) {
		command := new(batonv1.PrefillCommand)
		if !b.decode(m, command) {
			return
		}
		if command.GetJob() == nil {
			taker.Cancel(command.GetCancel())
			return
		}
		lease, err := taker.Take(command.GetJob())
		reply := &batonv1.PrefillReply{Kind: &batonv1.PrefillReply_Lease{Lease: lease}}
		if err != nil {
			reply.Kind = &batonv1.PrefillReply_Refusal{Refusal: err.Error()}
		}
		b.publish(m.Reply, reply)
	})
	return err
}

// Dispatch completes a job and offers it to a prefill worker. Tokens beyond the broker's limit
// stay behind, and the lease then asks the puller for them.
func (b *Bus) Dispatch(ctx context.Context, job *batonv1.PrefillJob) (_ *batonv1.Lease, err error) {
	if !b.Connected() {
		return nil, fmt.Errorf("%w, which is not connected", ErrNoAnswer)
	}
	ctx, span := telemetry.Start(ctx, "send prefill job", trace.WithSpanKind(trace.SpanKindProducer), trace.WithAttributes(attribute.String("messaging.system", "nats")))
	defer func() { telemetry.End(span, err) }()
	link := telemetry.LinkTo(ctx)
	job.TokenCount, job.Traceparent, job.Tracestate = int32(len(job.GetTokens())), link.Parent, link.State
	if deadline, ok := ctx.Deadline(); ok {
		job.TimeLeft = durationpb.New(time.Until(deadline))
	}
	command := &batonv1.PrefillCommand{Kind: &batonv1.PrefillCommand_Job{Job: job}}
	if proto.Size(command) > b.MaxBytes() {
		job.Tokens = nil
	}
	data, err := proto.Marshal(command)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, replyLimit)
	defer cancel()
	subject := prefillSubjects + job.GetId().GetIncarnation()
	answer, err := b.conn.RequestWithContext(ctx, subject, b.members.Seal(subject, data))
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNoAnswer, err)
	}
	reply := new(batonv1.PrefillReply)
	if err := b.read(answer, reply); err != nil {
		return nil, fmt.Errorf("malformed answer: %w", err)
	}
	if reply.GetLease() == nil {
		return nil, errors.New(reply.GetRefusal())
	}
	return reply.GetLease(), nil
}

// Cancel withdraws a job. If the message is lost, the lease expires instead.
func (b *Bus) Cancel(id *batonv1.JobID) {
	b.publish(prefillSubjects+id.GetIncarnation(), &batonv1.PrefillCommand{Kind: &batonv1.PrefillCommand_Cancel{Cancel: id}})
}
