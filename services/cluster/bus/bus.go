// Package bus carries Baton's control messages over core NATS. KV blocks and generated tokens never pass through
// it (they use gRPC, see package rpc), and the broker stores nothing.
//
// There are two conversations:
//
//   - Prefill jobs. For a request that is split, the gateway calls Dispatch to offer the prompt to the prefill worker
//     that it chose. That worker listens with ServeJobs, and replies with a lease or a refusal. The gateway passes
//     the lease to the decode worker, which uses it to pull the KV blocks from the prefill worker.
//   - Discovery. Each worker publishes its presence (identity, capacity, load and cache changes) with Announce,
//     and gateways build their view of the fleet with WatchPresence. Gateways announce themselves too.
//
// A worker is addressed by its incarnation: an id that is new each time that its process starts, so that a restarted
// worker never receives what was meant for its predecessor.
//
// Delivery is at most once. Every lost message is made up for by a later heartbeat or by a timeout.
package bus

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"
	"golang.org/x/time/rate"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/auth"
	"github.com/baton/baton/services/telemetry"
)

// Heartbeat is the longest that a live worker goes without announcing its presence.
const Heartbeat = time.Second

// ShuttingDown is the reason for draining that a worker gives once it has been told to stop.
const ShuttingDown = "it is shutting down"

// The NATS subjects. A prefix is followed by the incarnation of the worker that the message is for.
const (
	prefillSubjectPrefix  = "baton.v1.prefill."  // gateway to prefill worker: a job, or its cancellation
	presenceSubject       = "baton.v1.presence"  // worker to all gateways: the worker's presence
	rollCallSubject       = "baton.v1.rollcall"  // gateway to all workers: announce your presence now
	snapshotSubjectPrefix = "baton.v1.snapshot." // gateway to worker: report your whole prefix cache
	gatewaySubject        = "baton.v1.gateways"  // gateway to all gateways: a heartbeat
)

const (
	// replyTimeout is how long Dispatch waits for a prefill worker to accept or refuse a job.
	replyTimeout = 2 * time.Second
	// defaultMaxPayload is NATS's default message limit, which is assumed until a broker has stated its own.
	defaultMaxPayload = 1 << 20
)

// ErrNoAnswer is wrapped by Dispatch's error when the worker neither accepted nor refused the job.
var ErrNoAnswer = errors.New("no answer over NATS")

// Bus is one process's connection to NATS, made by Connect. It reconnects for as long as it is open,
// and is safe for concurrent use.
type Bus struct {
	conn    *nats.Conn
	members *auth.Cluster
	log     *slog.Logger
	// unreadableWarnings limits how often a message that cannot be decrypted or parsed is logged.
	unreadableWarnings rate.Sometimes

	mu        sync.Mutex
	onConnect []func()
}

// Dispatch offers a job to the prefill worker that the job's id names, and returns that worker's lease.
// The reply means that the job is queued, not that it is computed. If the worker refuses, the error gives its reason.
//
// Dispatch fills in the job's token count, trace context and time left. If the job exceeds the broker's message limit,
// Dispatch removes its tokens; the lease then asks the decode worker to send them with its pull.
func (b *Bus) Dispatch(ctx context.Context, job *batonv1.PrefillJob) (_ *batonv1.Lease, err error) {
	if !b.Connected() {
		return nil, fmt.Errorf("%w, which is not connected", ErrNoAnswer)
	}
	ctx, span := telemetry.Start(ctx, "send prefill job",
		trace.WithSpanKind(trace.SpanKindProducer), trace.WithAttributes(attribute.String("messaging.system", "nats")))
	defer func() { telemetry.End(span, err) }()

	traceContext := telemetry.TraceContextOf(ctx)
	job.Traceparent = traceContext.Parent
	job.Tracestate = traceContext.State
	job.TokenCount = int32(len(job.GetTokens()))
	if deadline, ok := ctx.Deadline(); ok {
		job.TimeLeft = durationpb.New(time.Until(deadline))
	}
	command := &batonv1.PrefillCommand{Kind: &batonv1.PrefillCommand_Job{Job: job}}
	if proto.Size(command) > b.MaxBytes() {
		job.Tokens = nil
	}

	reply, err := b.request(ctx, prefillSubjectPrefix+job.GetId().GetIncarnation(), command)
	if err != nil {
		return nil, err
	}
	if reply.GetLease() == nil {
		return nil, errors.New(reply.GetRefusal())
	}
	return reply.GetLease(), nil
}

// request sends a command to a prefill worker and waits for the reply.
func (b *Bus) request(ctx context.Context, subject string, command *batonv1.PrefillCommand) (*batonv1.PrefillReply, error) {
	data, err := proto.Marshal(command)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, replyTimeout)
	defer cancel()
	message, err := b.conn.RequestWithContext(ctx, subject, b.members.Seal(subject, data))
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNoAnswer, err)
	}
	reply := new(batonv1.PrefillReply)
	// A reply is sealed for a subject that is used only once, so it cannot be replayed.
	if err := b.unmarshal(message, reply, new(auth.ReplayFilter)); err != nil {
		return nil, fmt.Errorf("malformed answer: %w", err)
	}
	return reply, nil
}

// Cancel withdraws a dispatched job. If the message is lost, the job's lease expires instead.
func (b *Bus) Cancel(id *batonv1.JobID) {
	b.publish(prefillSubjectPrefix+id.GetIncarnation(), &batonv1.PrefillCommand{Kind: &batonv1.PrefillCommand_Cancel{Cancel: id}})
}

// JobTaker is the prefill worker's side of Dispatch and Cancel.
type JobTaker interface {
	// Take queues a job and returns its lease. An error refuses the job, and its text is sent to the gateway.
	Take(*batonv1.PrefillJob) (*batonv1.Lease, error)
	// Cancel drops a job whose KV is no longer wanted.
	Cancel(*batonv1.JobID)
}

// ServeJobs subscribes a prefill worker to its jobs and cancellations, and returns at once.
// The worker's methods are called one at a time, in the order in which the messages arrive.
func (b *Bus) ServeJobs(incarnation string, worker JobTaker) error {
	return subscribe(b, prefillSubjectPrefix+incarnation, func(m *nats.Msg, command *batonv1.PrefillCommand) {
		if command.GetJob() == nil {
			worker.Cancel(command.GetCancel())
			return
		}
		lease, err := worker.Take(command.GetJob())
		reply := &batonv1.PrefillReply{Kind: &batonv1.PrefillReply_Lease{Lease: lease}}
		if err != nil {
			reply.Kind = &batonv1.PrefillReply_Refusal{Refusal: err.Error()}
		}
		b.publish(m.Reply, reply)
	})
}

// Announce publishes a worker's presence to all gateways.
func (b *Bus) Announce(presence *batonv1.Presence) { b.publish(presenceSubject, presence) }

// WatchPresence calls onPresence with every presence that a worker announces. After each connection to the broker it
// sends a roll call, so that the gateway learns of the workers without waiting for their heartbeats.
func (b *Bus) WatchPresence(onPresence func(*batonv1.Presence)) error {
	err := subscribe(b, presenceSubject, func(_ *nats.Msg, presence *batonv1.Presence) { onPresence(presence) })
	// If the roll call is lost, the next heartbeats bring the same information.
	b.whenConnected(func() { _ = b.conn.Publish(rollCallSubject, nil) })
	return err
}

// AskSnapshot asks a worker to report its whole prefix cache. A presence normally carries only the cache's changes,
// so a gateway needs a snapshot after it has missed one. If this message is lost, the gateway asks again.
func (b *Bus) AskSnapshot(incarnation string) {
	_ = b.conn.Publish(snapshotSubjectPrefix+incarnation, nil)
}

// OnRollCall is the worker's side of WatchPresence and AskSnapshot. It calls announce whenever a gateway may not know
// this worker: on a roll call, and after each connection to the broker. When a gateway asks for a snapshot,
// it calls snapshot and then announce. Neither function may block.
func (b *Bus) OnRollCall(incarnation string, announce, snapshot func()) error {
	_, err := b.conn.Subscribe(rollCallSubject, func(*nats.Msg) { announce() })
	if err == nil {
		_, err = b.conn.Subscribe(snapshotSubjectPrefix+incarnation, func(*nats.Msg) {
			snapshot()
			announce()
		})
	}
	b.whenConnected(announce)
	return err
}

// AnnounceGateway publishes a gateway's heartbeat, by which gateways count each other and workers learn the size of the fleet.
func (b *Bus) AnnounceGateway(heartbeat *batonv1.GatewayPresence) {
	b.publish(gatewaySubject, heartbeat)
}

// WatchGateways calls onHeartbeat for every gateway's heartbeat, including this process's own.
func (b *Bus) WatchGateways(onHeartbeat func(*batonv1.GatewayPresence)) error {
	return subscribe(b, gatewaySubject, func(_ *nats.Msg, presence *batonv1.GatewayPresence) { onHeartbeat(presence) })
}

// MaxBytes returns the size of the largest protobuf message that the broker accepts, allowing for encryption.
func (b *Bus) MaxBytes() int {
	return int(cmp.Or(b.conn.MaxPayload(), defaultMaxPayload)) - auth.SealBytes
}

// Connected reports whether the broker is reachable.
func (b *Bus) Connected() bool { return b.conn.IsConnected() }

// Close flushes pending messages and disconnects.
func (b *Bus) Close() { b.conn.Close() }

// whenConnected runs callback now, and again after every connection to the broker.
func (b *Bus) whenConnected(callback func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.onConnect = append(b.onConnect, callback)
	callback()
}

// handleConnect is called by nats.go after the first connection and after each reconnection.
func (b *Bus) handleConnect(*nats.Conn) {
	b.log.Info("connected to NATS")
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, callback := range b.onConnect {
		callback()
	}
}

// publish sends a message without waiting for a reply. It returns no error, because a later message or a timeout
// makes up for a lost one. While the broker is unreachable it logs nothing, since the disconnection was logged.
func (b *Bus) publish(subject string, message proto.Message) {
	data, err := proto.Marshal(message)
	if err == nil {
		err = b.conn.Publish(subject, b.members.Seal(subject, data))
	}
	if err != nil && b.Connected() {
		b.log.Warn("cannot publish", "subject", subject, "error", err)
	}
}

// unmarshal decrypts and parses a message.
func (b *Bus) unmarshal(m *nats.Msg, into proto.Message, seen *auth.ReplayFilter) error {
	data, err := b.members.Unseal(m.Subject, m.Data, seen)
	if err != nil {
		return err
	}
	if err := proto.Unmarshal(data, into); err != nil {
		return fmt.Errorf("it is malformed, or sealed with a cluster secret: %w", err)
	}
	return nil
}

// subscribe calls handle with each message of a subject, one at a time. It ignores and logs a message that is replayed
// or unreadable, which usually comes from a process with another cluster secret on the same broker.
func subscribe[M any, P interface {
	*M
	proto.Message
}](b *Bus, subject string, handle func(*nats.Msg, P)) error {
	var seen auth.ReplayFilter
	_, err := b.conn.Subscribe(subject, func(m *nats.Msg) {
		message := P(new(M))
		if err := b.unmarshal(m, message, &seen); err != nil {
			b.unreadableWarnings.Do(func() { b.log.Warn("ignoring a message", "subject", m.Subject, "error", err) })
			return
		}
		handle(m, message)
	})
	return err
}
