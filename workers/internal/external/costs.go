package external

import (
	"context"
	"crypto/rand"
	"slices"
	"sync"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/workers/internal/external/engineclient"
)

// costLearner learns a server's costs from the outside, by timing requests. It is safe for concurrent use.
type costLearner struct {
	mu      sync.Mutex
	learner cost.Learner
	// computed counts the prompt tokens that the server has computed.
	computed int64
	// prefills counts the prompts that the server is computing. While there are any, the time of a step cannot be told.
	prefills int
	// streams are the choices that have had a token, the oldest first.
	streams []*stepTimer
}

func (l *costLearner) current() *batonv1.Costs {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.learner.Costs(time.Now())
}

func (l *costLearner) computedTokens() int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.computed
}

// attentionPairs is cost.Pairs, but 0 for a short prompt, in whose time noise would pass for attention. Long prompts
// would then seem so slow on this worker that the router never sent the one that could correct the mistake.
func attentionPairs(start, tokens int) float64 {
	const shortPrompt = 1024
	if start+tokens < shortPrompt {
		return 0
	}
	return cost.Pairs(start, tokens)
}

// startPrefill is called when the server is asked to compute a prompt. The timer must be stopped.
func (l *costLearner) startPrefill() *prefillTimer {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.prefills++
	return &prefillTimer{costs: l, started: time.Now(), alone: l.prefills == 1}
}

// startStream is called when the server is asked for a choice. The timer must be stopped.
func (l *costLearner) startStream(promptTokens int) *stepTimer {
	return &stepTimer{costs: l, context: promptTokens}
}

// calibrate times prompts of growing length for about as long as budget. It must not run beside any other method.
// A server that needs a peer for every request is timed only by real requests.
func (l *costLearner) calibrate(ctx context.Context, server *engineclient.Server, budget time.Duration) error {
	const shortest, growth, leastRounds = 16, 4, 3
	if server.NeedsPeer {
		return nil
	}
	words, err := server.Tokenize(ctx, "A relay is won at the hand-off.", false)
	if err != nil || len(words) == 0 || shortest+calibrationTokens > server.ContextTokens {
		return err
	}
	prompt := func(length int) []int32 { return slices.Repeat(words, length)[:length] }
	// The first request may make the server set itself up, so its times are thrown away.
	if _, err := timeRequest(ctx, server, prompt(shortest), new(cost.Learner)); err != nil {
		return err
	}
	deadline := time.Now().Add(budget)
	for round, length := 1, shortest; length+calibrationTokens <= server.ContextTokens; round, length = round+1, length*growth {
		ttft, err := timeRequest(ctx, server, prompt(length), &l.learner)
		if err != nil {
			return err
		}
		if round >= leastRounds && time.Until(deadline) < growth*ttft {
			break
		}
	}
	return nil
}

// calibrationTokens is the output length of a calibration request.
const calibrationTokens = 4

// timeRequest runs one uncached prompt, and teaches its times to a learner.
func timeRequest(ctx context.Context, server *engineclient.Server, prompt []int32, learner *cost.Learner) (ttft time.Duration, err error) {
	parameters := &batonv1.Parameters{MaxTokens: new(int32(calibrationTokens)), IgnoreEos: true}
	request := engineclient.Request{Prompt: prompt, Salt: rand.Text(), Sampling: &batonv1.Sampling{Parameters: parameters}}
	previous := time.Now()
	err = server.Generate(ctx, request, func(chunk engineclient.Chunk) error {
		gap := time.Since(previous)
		previous = time.Now()
		if ttft == 0 {
			ttft = gap
			learner.Chunk(len(prompt), attentionPairs(0, len(prompt)), ttft)
		} else if len(chunk.Tokens) > 0 {
			learner.Step(cost.Step{Sequences: 1, Context: len(prompt)}, gap/time.Duration(len(chunk.Tokens)))
		}
		return nil
	})
	return ttft, err
}

// prefillTimer times one prompt.
type prefillTimer struct {
	costs   *costLearner
	started time.Time
	// alone is set if no other prompt was being computed at the start, so that the time is this prompt's own.
	alone   bool
	stopped bool
}

// observe takes in that the prompt has been computed. Without hits from the server, the sequence's estimate stands.
// On a nil timer it does nothing.
func (t *prefillTimer) observe(s *sequence, hits *batonv1.CacheHits) {
	if t == nil {
		return
	}
	t.stop()
	cached := s.cached
	if hits != nil {
		cached = int(hits.GetMemoryTokens())
	}
	tokens := max(1, s.entry.PromptTokens-cached)
	l := t.costs
	l.mu.Lock()
	defer l.mu.Unlock()
	l.computed += int64(tokens)
	if t.alone {
		l.learner.Chunk(tokens, attentionPairs(cached, tokens), time.Since(t.started))
	}
}

func (t *prefillTimer) stop() {
	t.costs.mu.Lock()
	defer t.costs.mu.Unlock()
	if !t.stopped {
		t.stopped = true
		t.costs.prefills--
	}
}

// stepTimer times the gaps between one choice's chunks.
type stepTimer struct {
	costs   *costLearner
	context int
	// previous is when the latest chunk came. It is zero before the first.
	previous time.Time
}

// observe takes in a chunk of so many tokens.
func (t *stepTimer) observe(tokens int) {
	l := t.costs
	l.mu.Lock()
	defer l.mu.Unlock()
	previous := t.previous
	t.previous = time.Now()
	t.context += tokens
	if previous.IsZero() {
		l.streams = append(l.streams, t)
		return
	}
	// All streams step together, so only the oldest one's gaps are counted.
	if tokens == 0 || l.prefills > 0 || t != l.streams[0] {
		return
	}
	step := cost.Step{Sequences: len(l.streams)}
	for _, stream := range l.streams {
		step.Context += stream.context
	}
	l.learner.Step(step, t.previous.Sub(previous)/time.Duration(tokens))
}

func (t *stepTimer) stop() {
	t.costs.mu.Lock()
	defer t.costs.mu.Unlock()
	t.costs.streams = slices.DeleteFunc(t.costs.streams, func(other *stepTimer) bool { return other == t })
}
