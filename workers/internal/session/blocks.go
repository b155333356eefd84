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

// BlockJobConfig is what a BlockJob needs of its worker.
type BlockJobConfig struct {
	Sender *kvtransfer.Sender
	// Refs are the job's references in the block store.
	Refs *store.Refs
	// CheckTokens refuses a prompt that the engine cannot compute.
	CheckTokens func([]int32) error
	// TokensArrived is called when a pull brings a prompt that the job came without. It must not block.
	TokensArrived func()
}

// BlockJob is the Job of an in-process engine. The worker's loop offers the blocks as it computes them,
// and Serve streams them to the decode worker meanwhile. Blocks wait in between in a store.Queue.
type BlockJob struct {
	config BlockJobConfig
	lease  *Lease
	queue  *store.Queue

	mu sync.Mutex
	// chain and blocks are empty until the prompt is known.
	chain   kvtransfer.Chain
	blocks  []kvtransfer.Extent
	offered int
}

// NewBlockJob returns the job of a lease. Its blocks are unpinned when the lease ends.
func NewBlockJob(lease *Lease, c BlockJobConfig) (*BlockJob, error) {
	j := &BlockJob{config: c, lease: lease, queue: c.Refs.NewQueue()}
	if tokens := lease.Request.GetTokens(); len(tokens) > 0 {
		if err := j.setTokens(tokens); err != nil {
			return nil, err
		}
	}
	context.AfterFunc(lease.ctx, j.queue.Close)
	return j, nil
}

func (j *BlockJob) setTokens(tokens []int32) error {
	request := j.lease.Request
	if len(tokens) != int(request.GetTokenCount()) {
		return fmt.Errorf("the job announced %d tokens and has %d", request.GetTokenCount(), len(tokens))
	}
	if err := j.config.CheckTokens(tokens); err != nil {
		return err
	}
	chain := kvtransfer.NewChain(j.config.Sender.Fingerprint, request.GetCache().GetSalt(), tokens)
	j.mu.Lock()
	defer j.mu.Unlock()
	j.chain = chain
	j.blocks = chain.Blocks(0, chain.Len())
	return nil
}

// Chain returns the job's prompt, which is empty until it is known.
func (j *BlockJob) Chain() kvtransfer.Chain {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.chain
}

// Next returns the block to offer next. ok is false if there is none, or if the store has no room for it yet.
func (j *BlockJob) Next() (next kvtransfer.Extent, ok bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.offered == len(j.blocks) || !j.queue.HasRoom() {
		return next, false
	}
	return j.blocks[j.offered], true
}

// Offer queues the block that Next named for the decode worker.
func (j *BlockJob) Offer(data []byte, progress kvtransfer.Progress) {
	j.mu.Lock()
	block := kvtransfer.Block{Extent: j.blocks[j.offered], Data: data, Progress: progress}
	j.offered++
	j.mu.Unlock()
	j.queue.Offer(block)
}

// Accept implements Job. It takes the prompt from the pull if the job came without one.
func (j *BlockJob) Accept(request *batonv1.PullRequest) error {
	if j.Chain().Len() > 0 {
		return nil
	}
	if err := j.setTokens(request.GetTokens()); err != nil {
		return err
	}
	j.config.TokensArrived()
	return nil
}

// Serve implements Job. It sends each block as soon as it is offered, except those that the decode worker already has.
func (j *BlockJob) Serve(request *batonv1.PullRequest, stream kvtransfer.Stream) error {
	transfer, err := j.config.Sender.NewTransfer(stream, request.GetFingerprint(), request.GetQuantized())
	if err != nil {
		return err
	}
	// The lease expires only while the puller is the one that holds the transfer up.
	transfer.BeforeSend = func() { j.lease.expiry.Reset(j.lease.timeToLive) }
	for sent, end := 0, j.Chain().Len(); sent < end; {
		block, err := j.queue.Await(j.lease.ctx)
		if err != nil {
			return status.Error(codes.Aborted, err.Error())
		}
		if block.End > int(request.GetHeldTokens()) {
			err := transfer.Send(block)
			j.lease.expiry.Stop()
			if err != nil {
				return fmt.Errorf("send a block: %w", err)
			}
		}
		j.queue.Pop()
		sent = block.End
	}
	return nil
}
