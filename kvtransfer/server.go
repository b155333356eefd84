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

// Model is what both ends of a transfer know of their engine.
type Model struct {
	Fingerprint *batonv1.Fingerprint
	// WholeState makes each prompt one block.
	WholeState bool
	// BlockBytes bounds the size of each BlockTokens tokens' KV.
	BlockBytes int
}

// Server is the KVService of one prefill worker.
type Server struct {
	batonv1.UnimplementedKVServiceServer
	store       *Store
	model       Model
	incarnation string
	timeToLive  time.Duration

	mu     sync.Mutex
	leases map[jobKey]*Lease
}

type jobKey struct {
	request string
	attempt int32
}

func keyOf(job *batonv1.JobID) jobKey { return jobKey{job.GetRequestId(), job.GetAttempt()} }

// NewServer returns a server whose leases wait timeToLive for their puller.
func NewServer(store *Store, model Model, incarnation string, timeToLive time.Duration) *Server {
	return &Server{store: store, model: model, incarnation: incarnation, timeToLive: timeToLive, leases: map[jobKey]*Lease{}}
}

func (s *Server) check(job *batonv1.JobID, puller *batonv1.Fingerprint) error {
	if job.GetIncarnation() != s.incarnation {
		return errors.New("the job was meant for another worker process")
	}
	return Compatible(s.model.Fingerprint, puller)
}

// Grant starts a lease that lasts no longer than ctx. Its tokens must pass accept, whenever they arrive.
func (s *Server) Grant(ctx context.Context, job *batonv1.PrefillJob, accept func([]int32) error) (*Lease, error) {
	if err := s.check(job.GetId(), job.GetFingerprint()); err != nil {
		return nil, err
	}
	lease := &Lease{queue: s.store.NewQueue(), server: s, key: keyOf(job.GetId()), count: int(job.GetTokenCount()), accept: accept}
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
	lease.expiry = time.AfterFunc(s.timeToLive, lease.expire)
	context.AfterFunc(lease.ctx, lease.queue.Close)
	return lease, nil
}

func (s *Server) find(job *batonv1.JobID) *Lease {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.leases[keyOf(job)]
}

// Cancel ends a job's lease, if it has one.
func (s *Server) Cancel(job *batonv1.JobID) {
	if lease := s.find(job); lease != nil {
		lease.withdraw(errCancelled)
	}
}

// Pull implements KVService.
func (s *Server) Pull(request *batonv1.PullRequest, stream grpc.ServerStreamingServer[batonv1.PullResponse]) error {
	if err := s.check(request.GetJob(), request.GetFingerprint()); err != nil {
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
	for range blocks {
		var block Block
		err := s.store.await(lease.ctx, func() (ok bool) {
			block, ok = lease.queue.first()
			return ok
		})
		if err != nil {
			return status.Error(codes.Aborted, err.Error())
		}
		if err := s.send(stream, lease, block); err != nil {
			return fmt.Errorf("send a block: %w", err)
		}
		lease.queue.Pop()
	}
	return nil
}

func (s *Server) send(stream grpc.ServerStreamingServer[batonv1.PullResponse], lease *Lease, b Block) error {
	lease.expiry.Reset(s.timeToLive)
	defer lease.expiry.Stop()
	err := stream.Send(&batonv1.PullResponse{Kind: &batonv1.PullResponse_Header{Header: &batonv1.BlockHeader{
		Key:                b.Key[:],
		Start:              int32(b.Start),
		End:                int32(b.End),
		Size:               int64(len(b.Data)),
		Checksum:           b.checksum,
		KvType:             s.model.Fingerprint.GetKvType(),
		KvRotation:         s.model.Fingerprint.GetKvRotation(),
		Prefill:            durationpb.New(b.Prefill),
		ComputedAfterClaim: durationpb.New(max(0, b.Computed.Sub(lease.claimed))),
	}}})
	if err != nil {
		return err
	}
	for data := range slices.Chunk(b.Data, frameBytes) {
		if err := stream.SendMsg(&frame{data}); err != nil {
			return err
		}
		lease.expiry.Reset(s.timeToLive)
	}
	return nil
}
