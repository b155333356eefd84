package session

import (
	"context"
	"fmt"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/kvtransfer/store"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// BlockStreamConfig is what a BlockStream needs of its worker.
type BlockStreamConfig struct {
	Sender *kvtransfer.Sender
	// Refs are the job's references in the block store.
	Refs *store.Refs
	// CheckTokens refuses a prompt that the engine cannot compute.
	CheckTokens func([]int32) error
	// TokensArrived is called when a pull brings a prompt that the job came without. It must not block.
	TokensArrived func()
}

// BlockStream is the PullHandler of an in-process engine. The worker's loop enqueues the blocks as it computes them,
// and Serve streams them to the decode worker meanwhile. Blocks wait in between in a store.Queue.
type BlockStream struct {
	config BlockStreamConfig
	lease  *Lease
	queue  *store.Queue

	mu sync.Mutex
	// chain and extents are empty until the prompt is known.
	chain    kvtransfer.Chain
	extents  []kvtransfer.Extent
	enqueued int
}

// NewBlockStream returns the stream of a lease. Its blocks are unpinned when the lease ends.
func NewBlockStream(lease *Lease, c BlockStreamConfig) (*BlockStream, error) {
	s := &BlockStream{config: c, lease: lease, queue: c.Refs.NewQueue()}
	if tokens := lease.Request.GetTokens(); len(tokens) > 0 {
		if err := s.setTokens(tokens); err != nil {
			return nil, err
		}
	}
	context.AfterFunc(lease.ctx, s.queue.Close)
	return s, nil
}

func (s *BlockStream) setTokens(tokens []int32) error {
	request := s.lease.Request
	if len(tokens) != int(request.GetTokenCount()) {
		return fmt.Errorf("the job announced %d tokens and has %d", request.GetTokenCount(), len(tokens))
	}
	if err := s.config.CheckTokens(tokens); err != nil {
		return err
	}
	chain := kvtransfer.NewChain(s.config.Sender.Fingerprint, request.GetCache().GetSalt(), tokens)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.chain = chain
	s.extents = chain.HandOff(0)
	return nil
}

// Chain returns the job's prompt, which is empty until it is known.
func (s *BlockStream) Chain() kvtransfer.Chain {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.chain
}

// Next returns the block to enqueue next. ok is false if there is none, or if the store has no room for it yet.
func (s *BlockStream) Next() (next kvtransfer.Extent, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.enqueued == len(s.extents) || !s.queue.HasRoom() {
		return next, false
	}
	return s.extents[s.enqueued], true
}

// Enqueue queues the block that Next named for the decode worker, and reports whether it was the last.
func (s *BlockStream) Enqueue(data []byte, progress kvtransfer.Progress) (last bool) {
	s.mu.Lock()
	block := kvtransfer.Block{Extent: s.extents[s.enqueued], Data: data, Progress: progress}
	s.enqueued++
	last = s.enqueued == len(s.extents)
	s.mu.Unlock()
	s.queue.PushOwn(block)
	return last
}

// Accept implements PullHandler. It takes the prompt from the pull if the job came without one.
func (s *BlockStream) Accept(request *batonv1.PullRequest) error {
	if s.Chain().Len() > 0 {
		return nil
	}
	if err := s.setTokens(request.GetTokens()); err != nil {
		return err
	}
	s.config.TokensArrived()
	return nil
}

// Serve implements PullHandler. It sends each block as soon as it is enqueued, except those that the decode worker already has.
func (s *BlockStream) Serve(request *batonv1.PullRequest, stream kvtransfer.Stream) error {
	transfer, err := s.config.Sender.NewTransfer(stream, request.GetFingerprint(), request.GetQuantized())
	if err != nil {
		return err
	}
	// The lease expires only while the puller is the one that holds the transfer up.
	transfer.BeforeSend = func() { s.lease.expiry.Reset(s.lease.timeToLive) }
	s.mu.Lock()
	count := len(s.extents)
	s.mu.Unlock()
	for range count {
		block, err := s.queue.Await(s.lease.ctx)
		if err != nil {
			return status.Error(codes.Aborted, err.Error())
		}
		if block.End > int(request.GetHeldTokens()) || block.IsCheckpoint() {
			err := transfer.Send(block)
			s.lease.expiry.Stop()
			if err != nil {
				return fmt.Errorf("send a block: %w", err)
			}
		}
		s.queue.Pop()
	}
	return nil
}
