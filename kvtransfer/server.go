package kvtransfer

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// Server is the KVService of one worker.
type Server struct {
	batonv1.UnimplementedKVServiceServer
	// Link, if set before it serves, paces what it sends.
	Link *Link

	store       *Store
	model       Model
	incarnation string
	timeToLive  time.Duration

	mu     sync.Mutex
	leases map[JobKey]*Lease
}

// JobKey tells one worker's jobs apart.
type JobKey struct {
	request string
	attempt int32
}

// KeyOf returns a job's key.
func KeyOf(job *batonv1.JobID) JobKey { return JobKey{job.GetRequestId(), job.GetAttempt()} }

// NewServer returns a server whose leases wait for their puller for timeToLive, and for the patience that a job asks.
func NewServer(store *Store, model Model, incarnation string, timeToLive time.Duration) *Server {
	return &Server{store: store, model: model, incarnation: incarnation, timeToLive: timeToLive, leases: map[JobKey]*Lease{}}
}

func (s *Server) check(incarnation string, puller *batonv1.Fingerprint) error {
	if incarnation != s.incarnation {
		return errors.New("the request was meant for another worker process")
	}
	return Compatible(s.model.Fingerprint, puller)
}

// Grant starts a lease that lasts no longer than ctx. Its tokens must pass accept, whenever they arrive.
func (s *Server) Grant(ctx context.Context, job *batonv1.PrefillJob, accept func([]int32) error) (*Lease, error) {
	if err := s.check(job.GetId().GetIncarnation(), job.GetFingerprint()); err != nil {
		return nil, err
	}
	hold := s.store.NewHold(job.GetCache())
	lease := &Lease{
		queue: hold.NewQueue(), server: s, key: KeyOf(job.GetId()), count: int(job.GetTokenCount()), accept: accept,
		timeToLive: s.timeToLive + max(0, job.GetPatience().AsDuration()),
	}
	if len(job.GetTokens()) > 0 {
		if err := lease.setTokens(job.GetTokens()); err != nil {
			return nil, err
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.leases[lease.key] != nil {
		return nil, errors.New("the job already has a lease")
	}
	s.leases[lease.key] = lease
	lease.ctx, lease.end = context.WithCancelCause(ctx)
	lease.expiry = time.AfterFunc(lease.timeToLive, lease.expire)
	context.AfterFunc(lease.ctx, func() {
		lease.queue.Close()
		hold.Close()
	})
	return lease, nil
}

func (s *Server) find(job *batonv1.JobID) *Lease {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.leases[KeyOf(job)]
}

// Leased reports whether any job's blocks are yet to be pulled.
func (s *Server) Leased() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.leases) > 0
}

// Cancel ends a job's lease, if it has one.
func (s *Server) Cancel(job *batonv1.JobID) {
	if lease := s.find(job); lease != nil {
		lease.withdraw(errCancelled)
	}
}

// Pull implements KVService.
func (s *Server) Pull(request *batonv1.PullRequest, stream grpc.ServerStreamingServer[batonv1.PullResponse]) error {
	if err := s.check(request.GetJob().GetIncarnation(), request.GetFingerprint()); err != nil {
		return status.Error(codes.FailedPrecondition, err.Error())
	}
	lease := s.find(request.GetJob())
	if lease == nil {
		return status.Error(codes.NotFound, "the lease has expired or was cancelled")
	}
	blocks, err := lease.claim(request.GetTokens())
	if err != nil {
		return status.Error(codes.FailedPrecondition, err.Error())
	}
	defer lease.withdraw(errCancelled)
	defer context.AfterFunc(stream.Context(), func() { lease.withdraw(errCancelled) })()

	// The puller takes this for the moment of the claim.
	if err := stream.SendHeader(nil); err != nil {
		return err
	}
	wire := s.model.wireFormat(request.GetFingerprint(), request.GetQuantized())
	for range blocks {
		var block Block
		err := s.store.await(lease.ctx, func() (ok bool) {
			block, ok = lease.queue.first()
			return ok
		})
		if err != nil {
			return status.Error(codes.Aborted, err.Error())
		}
		if block.End > int(request.GetHeldTokens()) {
			err := s.send(stream, block, wire, lease.claimed, func() { lease.expiry.Reset(lease.timeToLive) })
			lease.expiry.Stop()
			if err != nil {
				return fmt.Errorf("send a block: %w", err)
			}
		}
		lease.queue.Pop()
	}
	return nil
}

// Fetch implements KVService. It pins nothing, so a slow peer costs one block's memory.
// The blocks become spare here, since the peer's request keeps them.
func (s *Server) Fetch(request *batonv1.FetchRequest, stream grpc.ServerStreamingServer[batonv1.PullResponse]) error {
	if err := s.check(request.GetIncarnation(), request.GetFingerprint()); err != nil {
		return status.Error(codes.FailedPrecondition, err.Error())
	}
	if err := stream.SendHeader(nil); err != nil {
		return err
	}
	wire := s.model.wireFormat(request.GetFingerprint(), request.GetQuantized())
	for _, key := range request.GetKeys() {
		if len(key) != len(Key{}) {
			return status.Errorf(codes.InvalidArgument, "a key has %d bytes", len(key))
		}
		block, err := s.store.find(Key(key))
		if errors.Is(err, errEvicted) {
			return nil
		}
		if err == nil {
			err = s.send(stream, block, wire, time.Now(), func() {})
		}
		if err != nil {
			return fmt.Errorf("send a block: %w", err)
		}
		s.store.handOn(block.Key)
	}
	return nil
}

// send calls sending before each message.
func (s *Server) send(stream grpc.ServerStreamingServer[batonv1.PullResponse], b Block, wire Format, claimed time.Time, sending func()) error {
	b, err := s.model.convert(b, FormatOf(s.model.Fingerprint), wire)
	if err != nil {
		return err
	}
	sending()
	err = stream.Send(&batonv1.PullResponse{Kind: &batonv1.PullResponse_Header{Header: &batonv1.BlockHeader{
		Key:                b.Key[:],
		Start:              int32(b.Start),
		End:                int32(b.End),
		Size:               int64(len(b.Data)),
		Checksum:           b.checksum,
		KvType:             wire.Type,
		KvRotation:         wire.Rotated,
		Prefill:            durationpb.New(b.Prefill),
		ComputedAfterClaim: durationpb.New(max(0, b.Computed.Sub(claimed))),
		Cache:              b.Hits,
		Loading:            durationpb.New(b.Loading),
		EnergyJoules:       b.Joules,
	}}})
	if err == nil {
		err = s.Link.carry(stream.Context(), int64(len(b.Data)))
	}
	if err != nil {
		return err
	}
	for data := range slices.Chunk(b.Data, frameBytes) {
		sending()
		if err := stream.SendMsg(&frame{data}); err != nil {
			return err
		}
	}
	return nil
}
