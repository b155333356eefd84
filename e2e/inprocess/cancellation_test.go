package inprocess

import (
	"context"
	"net/http"
	"strings"
	"testing"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers/engine"
)

// fronts start a request of 600 prompt tokens and an answer of 400, which lasts until ctx ends.
var fronts = map[string]func(ctx context.Context, c *cluster){
	"gRPC": func(ctx context.Context, c *cluster) { _, _ = c.Generate(ctx, greedy(seeded(600), 400)) },
	"gRPC stream": func(ctx context.Context, c *cluster) {
		for stream, err := c.GenerateStream(ctx, greedy(seeded(600), 400)); err == nil; {
			_, err = stream.Recv()
		}
	},
	"OpenAI":        overHTTP("/v1/completions", `"max_tokens": 400, "ignore_eos": true`),
	"OpenAI stream": overHTTP("/v1/completions", `"max_tokens": 400, "ignore_eos": true, "stream": true`),
	"REST":          overHTTP("/baton/v1/generate", `"parameters": {"max_tokens": 400, "ignore_eos": true}`),
	"REST stream":   overHTTP("/baton/v1/generate/stream", `"parameters": {"max_tokens": 400, "ignore_eos": true}`),
}

func overHTTP(path, fields string) func(context.Context, *cluster) {
	return func(ctx context.Context, c *cluster) {
		_, _ = c.try(ctx, http.MethodPost, path, `{"prompt": "`+strings.Repeat("a", 600)+`", `+fields+"}\n", "")
	}
}

func TestCancellingDuringPrefillEndsTheChunkAndFreesBothWorkers(t *testing.T) {
	p := newPair(t, tiny(t))
	// If the job's end reaches decode before the client's does, decode begins a chunk of its own, which must end too.
	p.decode.set(hooks{compute: func(ctx context.Context, _ []engine.Span) error {
		<-ctx.Done()
		return ctx.Err()
	}})
	for name, request := range fronts {
		held := p.prefill.holdAt(128)
		ctx, leave := context.WithCancel(t.Context())
		go request(ctx, p.cluster)
		chunk, calls := held.await(t), p.prefill.counts().calls
		leave()
		testkit.Receive(t, name+" to cancel the chunk", chunk.Done())
		p.awaitIdle(p.decode)
		held.open()
		p.awaitIdle(p.prefill)
		if more := p.prefill.counts().calls - calls; more > 0 {
			t.Errorf("%s: %d more chunks ran", name, more)
		}
	}
	p.decode.set(hooks{})
	wantSameAnswer(t, p.generate(greedy(seeded(200), 8)), newColocated(t, tiny(t)).generate(greedy(seeded(200), 8)))
}

func TestCancellingDuringDecodeRunsNoFurtherStep(t *testing.T) {
	p := newPair(t, tiny(t))
	for name, request := range fronts {
		held := p.decode.holdAt(605)
		ctx, leave := context.WithCancel(t.Context())
		go request(ctx, p.cluster)
		held.await(t)
		calls := p.decode.counts().calls
		p.awaitLoad(p.decode, "has the request", holding(1))
		leave()
		p.awaitLoad(p.decode, "knows that the client left", holding(0))
		held.open()
		p.awaitIdle(p.prefill, p.decode)
		if more := p.decode.counts().calls - calls; more > 0 {
			t.Errorf("%s: %d more steps ran", name, more)
		}
	}
}

func TestCancellingInAQueueCostsNoWorkAndHarmsNobody(t *testing.T) {
	for queue, slots := range map[string]int{"for a decode slot": 1, "for prefill": 2} {
		t.Run(queue, func(t *testing.T) {
			config := tiny(t)
			config.Slots = slots
			p := newPair(t, config)
			held := p.prefill.holdAt(0)
			stays := p.begin(greedy(seeded(900), 5))
			held.await(t)
			leaves := p.begin(greedy(seeded(300), 5))
			p.awaitLoad(p.decode, "has both requests", holding(2))
			p.awaitLoad(p.prefill, "has a job for each slot", holding(slots))
			leaves.leave()
			p.awaitLoad(p.decode, "has one request", holding(1))
			p.awaitLoad(p.prefill, "has one job", holding(1))
			held.open()
			wantSplit(t, stays.result())
			p.awaitIdle(p.prefill, p.decode)
			if computed := p.prefill.counts().computed; computed != 899 {
				t.Errorf("prefill computed %d tokens", computed)
			}
		})
	}
}

func TestCancellingInABatchHarmsNobody(t *testing.T) {
	p := newPair(t, tiny(t))
	held := p.decode.holdAt(0)
	// One token needs no hand-off, so both are in the next step.
	leaves, stays := p.begin(greedy([]int32{1}, 500)), p.begin(greedy([]int32{2}, 500))
	p.awaitLoad(p.decode, "has both requests", holding(2))
	held.await(t)
	p.decode.set(hooks{compute: func(_ context.Context, spans []engine.Span) error {
		if len(spans) == 2 {
			leaves.leave()
		}
		return nil
	}})
	held.open()
	if got := stays.result().GetChoices()[0]; len(got.GetTokenIds()) != 500 ||
		got.GetFinishReason() != batonv1.FinishReason_FINISH_REASON_LENGTH {
		t.Errorf("the other request got %d tokens", len(got.GetTokenIds()))
	}
	p.awaitIdle(p.decode)
}
