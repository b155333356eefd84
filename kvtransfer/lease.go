package kvtransfer

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"
)

var (
	errUnclaimed = errors.New("the lease expired before anyone pulled")
	errStalled   = errors.New("the lease expired because its puller stopped reading")
	errCancelled = fmt.Errorf("the job was cancelled%.0w", context.Canceled)
)

// Lease is one job's claim on the store. It ends when its blocks are pulled, when
// its puller leaves, or when nobody takes what it offers for its time to live.
type Lease struct {
	ctx    context.Context
	end    context.CancelCauseFunc
	queue  *Queue
	server *Server
	key    JobKey
	count  int
	accept func([]int32) error
	expiry *time.Timer

	timeToLive time.Duration

	mu      sync.Mutex
	claimed time.Time
	chain   Chain
	extents []Extent
	offered int
}

// Context is done once the lease has ended, and its job should stop.
func (l *Lease) Context() context.Context { return l.ctx }

// Fail ends the lease and tells its puller why, even one that comes later.
func (l *Lease) Fail(cause error) { l.end(cause) }

// withdraw ends the lease, and the server forgets it.
func (l *Lease) withdraw(cause error) {
	l.server.mu.Lock()
	defer l.server.mu.Unlock()
	l.expiry.Stop()
	if l.server.leases[l.key] == l {
		delete(l.server.leases, l.key)
	}
	l.end(cause)
}

// Chain has no tokens until they have arrived.
func (l *Lease) Chain() Chain {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.chain
}

func (l *Lease) setTokens(tokens []int32) error {
	if len(tokens) != l.count {
		return fmt.Errorf("the job announced %d tokens and has %d", l.count, len(tokens))
	}
	if err := l.accept(tokens); err != nil {
		return err
	}
	l.chain = NewChain(l.server.model.Fingerprint, l.queue.hold.plan.GetSalt(), tokens)
	l.extents = l.chain.Blocks(0, len(tokens))
	return nil
}

// claim admits the one puller, which brings the tokens if the job did not.
func (l *Lease) claim(tokens []int32) (blocks int, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.claimed.IsZero() {
		return 0, errors.New("the lease already has a puller")
	}
	if l.extents == nil {
		if err := l.setTokens(tokens); err != nil {
			return 0, err
		}
		defer l.server.store.changed()
	}
	l.claimed = time.Now()
	l.expiry.Stop()
	return len(l.extents), nil
}

func (l *Lease) expire() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.claimed.IsZero() {
		l.withdraw(errUnclaimed)
	} else {
		l.withdraw(errStalled)
	}
}

// Next returns the block to offer next; ok is false once all have been offered.
func (l *Lease) Next() (next Extent, ok bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.offered == len(l.extents) {
		return Extent{}, false
	}
	return l.extents[l.offered], true
}

// HasRoom reports whether the store can take another of this lease's blocks.
func (l *Lease) HasRoom() bool {
	l.queue.store.mu.Lock()
	defer l.queue.store.mu.Unlock()
	return l.queue.hasRoom()
}

// Offer hands the block that Next named to the puller.
func (l *Lease) Offer(data []byte, progress Progress) {
	l.mu.Lock()
	b := Block{Extent: l.extents[l.offered], Data: data, Progress: progress}
	l.offered++
	l.mu.Unlock()
	b.checksum = l.server.store.checksumOf(b)
	l.queue.push(b, 0)
}

// Hold is the job's use of the store. It is closed when the lease ends.
func (l *Lease) Hold() *Hold { return l.queue.hold }
