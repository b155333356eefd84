package relay

import (
	"cmp"
	"sync"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/telemetry/stats"
)

// Emit takes an event. If more is set, another follows at once, so it need not be flushed yet.
type Emit func(event *batonv1.Event, more bool) error

// output makes one stream of the events of a request's prompts, and breaks its silences.
type output struct {
	request *admitted
	emit    Emit

	mu                                        sync.Mutex
	model                                     string
	promptTokens, cachedTokens, sampledTokens int32
	// deltas stand in for an endpoint's tokens, until it tells its usage.
	deltas int32
	// reported is the usage of the latest finish.
	reported   *batonv1.Usage
	unfinished int
	sent       bool
	silence    *silence
}

// open says who is about to answer. Keep-alives start here, when nothing is left that could be refused beforehand.
func (o *output) open(model string, promptTokens int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.model, o.promptTokens = model, int32(promptTokens)
	if interval := o.request.relay.KeepAlive; interval > 0 && o.silence == nil {
		o.silence = newSilence(interval, o.keepAlive)
	}
}

func (o *output) keepAlive(time.Duration) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.unfinished > 0 {
		// If the client is gone, its context says so.
		_ = o.write(&batonv1.Event{Kind: &batonv1.Event_KeepAlive{KeepAlive: &batonv1.KeepAlive{}}}, false)
	}
}

func (o *output) countCached(hits *batonv1.CacheHits) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.cachedTokens += stats.Cached(hits)
}

// begun reports whether the client has seen any of an answer.
func (o *output) begun() bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.sent
}

func (o *output) send(event *batonv1.Event, more bool) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.sent = true
	if !more {
		o.request.stall.restart(0)
	}
	if delta := event.GetDelta(); delta != nil {
		o.sampledTokens, o.deltas = o.sampledTokens+int32(len(delta.GetTokenIds())), o.deltas+1
		o.request.caller.account.Spend(max(1, len(delta.GetTokenIds())))
	}
	if finish := event.GetFinish(); finish != nil {
		o.unfinished--
		finish.Last = o.unfinished == 0
		if o.promptTokens > 0 {
			finish.Usage = o.counted()
		}
		o.reported = finish.GetUsage()
	}
	return o.write(event, more)
}

func (o *output) counted() *batonv1.Usage {
	return &batonv1.Usage{PromptTokens: o.promptTokens, CompletionTokens: o.sampledTokens, CachedTokens: o.cachedTokens}
}

// used returns the usage so far: an endpoint's own, or else what has been counted. It is nil before any token.
func (o *output) used() *batonv1.Usage {
	o.mu.Lock()
	defer o.mu.Unlock()
	switch {
	case !o.sent:
		return nil
	case o.promptTokens == 0:
		return cmp.Or(o.reported, &batonv1.Usage{CompletionTokens: o.deltas})
	default:
		return o.counted()
	}
}

func (o *output) write(event *batonv1.Event, more bool) error {
	event.RequestId, event.Model = o.request.caller.RequestID, cmp.Or(event.GetModel(), o.model)
	if o.silence != nil && !more {
		defer o.silence.restart(0)
	}
	return o.emit(event, more)
}

// close returns once emit will not be called again.
func (o *output) close() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.unfinished = 0
	if o.silence != nil {
		o.silence.stop()
	}
}
