package admission

import (
	"context"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/budget"
)

// A request is charged an estimate of its memory, from these figures in bytes.
const (
	// freeBytes of each request are not charged, so that an ordinary request never waits for the budget.
	freeBytes = 512 << 10
	// parsingByte is for each byte of a body while that is read, parsed and passed on, and keptByte from then on.
	parsingByte = 7
	keptByte    = 3
	// parsedValue is for each object, string or number of a body, other than a token id.
	parsedValue = 200
	// replyToken and replyLogprob are for a reply that is not streamed, until it has been sent.
	replyToken   = 64
	replyLogprob = 512
)

// maxWaitingBodies is for each tenant. Each body that waits has its start in a connection's buffers.
const maxWaitingBodies = 256

var (
	// ErrNoMemory refuses a request while other requests have the budget.
	ErrNoMemory = status.Error(codes.ResourceExhausted,
		"other large requests and replies take all of the gateway's --request-memory; retry later")
	errReplyTooLong = status.Error(codes.InvalidArgument,
		"the answers are too long for one reply; ask for a stream or for fewer log probabilities, or raise the gateway's --request-memory")
)

// Permit is an admitted request's hold on its key's concurrency and on the gateway's memory. It is safe for concurrent use.
type Permit struct {
	budget *budget.Budget
	tenant *batonv1.Tenant
	// valid is done once the permit is withdrawn or closed.
	valid    context.Context
	withdraw context.CancelCauseFunc
	leave    func()

	mu sync.Mutex
	// bodyBytes is the size of the body.
	bodyBytes int64
	// body, values and reply are the estimates of memory, and charged is what the budget has given for them.
	body, values, reply, charged int64
	closed                       bool
}

// OnWithdrawal calls end, in a goroutine of its own, if the request loses its permit before stop is called: because its key is revoked,
// or because it is a prefill ahead whose place is needed.
func (p *Permit) OnWithdrawal(end func(cause error)) (stop func() bool) {
	return context.AfterFunc(p.valid, func() { end(context.Cause(p.valid)) })
}

// AwaitBody waits until there is memory for so many more bytes of body. It returns the context's cause if that is done first.
func (p *Permit) AwaitBody(ctx context.Context, bytes int) error {
	p.mu.Lock()
	p.bodyBytes += int64(bytes)
	p.body += int64(bytes) * parsingByte
	missing := p.needed() - p.charged
	p.mu.Unlock()
	if missing <= 0 {
		return nil
	}
	if p.budget.Waiting(p.tenant) >= maxWaitingBodies {
		return ErrNoMemory
	}
	if err := p.budget.Acquire(ctx, p.tenant, missing); err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.charged += missing
	return p.settle()
}

// SetBody says how much of the bytes that AwaitBody was given the request has in the end, and gives back the memory for the rest.
func (p *Permit) SetBody(bytes int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.bodyBytes = int64(bytes)
	p.body = min(p.body, p.bodyBytes*parsingByte)
	// Giving memory back cannot fail.
	_ = p.settle()
}

// BodyBytes returns the size of the body so far.
func (p *Permit) BodyBytes() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return int(p.bodyBytes)
}

// AddValues takes the memory for parsing so many values of the body. It does not wait, since two requests could wait for each other.
func (p *Permit) AddValues(values int) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.values += int64(values) * parsedValue
	return p.settle()
}

// Tokenized gives back the memory for parsing. The workers' queues bound how many prompts are in flight, so from here on the request is
// charged only for the part of its body that its longest prompt does not account for.
func (p *Permit) Tokenized(longestPrompt int) {
	const bytesOfAToken = 16
	p.mu.Lock()
	defer p.mu.Unlock()
	p.values = 0
	p.body = min(p.body, max(0, p.bodyBytes-int64(longestPrompt)*bytesOfAToken)*keptByte)
	// Giving memory back cannot fail.
	_ = p.settle()
}

// AddReply takes the memory for more of a reply that is not streamed.
func (p *Permit) AddReply(tokens, logprobs int) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.reply += int64(tokens)*replyToken + int64(logprobs)*replyLogprob
	if p.reply > p.budget.TenantLimit() {
		return errReplyTooLong
	}
	return p.settle()
}

// needed is capped, so that a small budget lets the largest bodies in one at a time, and does not refuse them.
func (p *Permit) needed() int64 {
	if p.closed {
		return 0
	}
	return min(max(0, p.body+p.values+p.reply-freeBytes), p.budget.TenantLimit())
}

// settle takes from the budget, or gives back to it, until the charge is what the request needs.
func (p *Permit) settle() error {
	missing := p.needed() - p.charged
	if missing < 0 {
		p.budget.Release(p.tenant, -missing)
	}
	if missing > 0 && !p.budget.TryAcquire(p.tenant, missing) {
		return ErrNoMemory
	}
	p.charged += missing
	return nil
}

// Leave ends the request's count against its key and the gateway. That comes before the end of the reply, so that a client
// which sends its next request at once finds the place free.
func (p *Permit) Leave() { p.leave() }

// Close follows the end of the reply. It leaves, and gives the memory back.
func (p *Permit) Close() {
	p.leave()
	p.withdraw(nil)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	// Giving memory back cannot fail.
	_ = p.settle()
}
