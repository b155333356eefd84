package relay

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/keys"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/telemetry/stats"
)

// output is a request's stream of events. It merges the events of the request's prompts, counts their usage, and sends keep-alives.
// It is safe for concurrent use.
type output struct {
	request           *request
	emit              api.Emit
	keepAliveInterval time.Duration

	mu        sync.Mutex
	model     string
	keepAlive *idleTimer
	// unfinished counts the choices that have no finish yet.
	unfinished int
	sentAny    bool

	// promptTokens is 0 while a fallback endpoint answers, because only that endpoint knows the usage.
	promptTokens, cachedTokens, completionTokens, reasoningTokens int32
	// deltas stands in for an endpoint's completion tokens, until the endpoint tells its usage.
	deltas int32
	// lastUsage is the usage in the latest finish.
	lastUsage *batonv1.Usage
	// counted is what has been added to the key's usage.
	counted keys.Amounts
	// pausedUntil is when the stream may go on. It is zero unless the key has been deep in debt.
	pausedUntil time.Time
}

// newOutput returns a stream that the caller closes.
func newOutput(req *request, emit api.Emit, keepAlive time.Duration) *output {
	return &output{request: req, emit: emit, keepAliveInterval: keepAlive, unfinished: req.Choices()}
}

// open says which model is about to answer. Keep-alives start only here, because the first one commits an HTTP reply to status 200,
// and up to here the request could still be refused as invalid.
func (o *output) open(model string, promptTokens int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.model = model
	o.promptTokens = int32(promptTokens)
	if o.keepAliveInterval > 0 && o.keepAlive == nil {
		o.keepAlive = newIdleTimer(o.keepAliveInterval, o.sendKeepAlive)
	}
}

// send passes a delta or a finish to the client.
func (o *output) send(event *api.Event, more bool) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if delta := event.GetDelta(); delta != nil && !o.sentAny && o.promptTokens > 0 {
		delta.Usage = o.countedUsage()
	}
	o.sentAny = true
	if !more {
		o.request.stall.restart(0)
	}
	if delta := event.GetDelta(); delta != nil {
		o.deltas++
		o.completionTokens += int32(len(delta.GetTokenIds()))
		pause := o.request.caller.Account.SpendOutput(max(1, len(delta.GetTokenIds())))
		if pause > 0 {
			o.pausedUntil = time.Now().Add(pause)
			o.request.stall.postpone(o.pausedUntil)
			more = false
		}
	}
	if finish := event.GetFinish(); finish != nil {
		o.unfinished--
		finish.Last = o.unfinished == 0
		if o.promptTokens > 0 {
			finish.Usage = o.countedUsage()
		}
		o.lastUsage = finish.GetUsage()
	}
	o.countForKey()
	return o.write(event, more)
}

// countForKey brings the key's usage up to date with this request's.
func (o *output) countForKey() {
	total := keys.Amounts{PromptTokens: int64(o.promptTokens), CachedTokens: int64(o.cachedTokens), GeneratedTokens: int64(o.completionTokens)}
	switch {
	case o.request.ahead:
		total.GeneratedTokens = 0
	case o.promptTokens == 0:
		total.PromptTokens = int64(o.lastUsage.GetPromptTokens())
		total.CachedTokens = int64(o.lastUsage.GetCachedTokens())
		total.GeneratedTokens = int64(max(o.deltas, o.lastUsage.GetCompletionTokens()))
	}
	// An endpoint may tell a lower count after a higher one, and a counter must not fall.
	more := keys.Amounts{
		PromptTokens:    max(0, total.PromptTokens-o.counted.PromptTokens),
		CachedTokens:    max(0, total.CachedTokens-o.counted.CachedTokens),
		GeneratedTokens: max(0, total.GeneratedTokens-o.counted.GeneratedTokens),
	}
	o.counted = total
	o.request.caller.Account.Usage.Add(more)
}

// pace follows each token. It waits if the key is deep in debt, and flow control then passes the delay on to the worker.
func (o *output) pace(ctx context.Context) {
	o.mu.Lock()
	until := o.pausedUntil
	o.mu.Unlock()
	if !until.IsZero() && time.Now().Before(until) {
		sleep(ctx, time.Until(until))
	}
}

// wasSlowed reports whether the stream has had to pause for its key's debt.
func (o *output) wasSlowed() bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return !o.pausedUntil.IsZero()
}

func (o *output) sendKeepAlive(time.Duration) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.unfinished > 0 {
		// If the write fails because the client is gone, the request's context ends too.
		_ = o.write(&api.Event{Kind: &batonv1.Event_KeepAlive{KeepAlive: &batonv1.KeepAlive{}}}, false)
	}
}

func (o *output) write(event *api.Event, more bool) error {
	event.RequestId = o.request.caller.RequestID
	event.Model = cmp.Or(event.GetModel(), o.model)
	err := o.emit(event, more)
	if o.keepAlive != nil && !more {
		o.keepAlive.restart(0)
	}
	return err
}

func (o *output) addCached(hits *batonv1.CacheHits) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.cachedTokens += stats.Cached(hits)
}

func (o *output) addReasoning(tokens int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.reasoningTokens += int32(tokens)
}

func (o *output) countedUsage() *batonv1.Usage {
	return &batonv1.Usage{
		PromptTokens: o.promptTokens, CompletionTokens: o.completionTokens, CachedTokens: o.cachedTokens, ReasoningTokens: o.reasoningTokens,
	}
}

// started reports whether the client has any part of an answer.
func (o *output) started() bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.sentAny
}

// close ends the keep-alives, so that emit is not called again. It returns the request's usage, which is nil if no token was sent.
func (o *output) close() *batonv1.Usage {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.unfinished = 0
	if o.keepAlive != nil {
		o.keepAlive.stop()
	}
	switch {
	case !o.sentAny:
		return nil
	case o.promptTokens == 0:
		return cmp.Or(o.lastUsage, &batonv1.Usage{CompletionTokens: o.deltas})
	default:
		return o.countedUsage()
	}
}
