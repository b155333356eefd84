package inprocess

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	natstest "github.com/nats-io/nats-server/v2/test"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/baton/baton/gateway"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/engine/llamacpp"
)

func wantFallback(t *testing.T, completion *batonv1.Completion, onDecode int, reason ...string) {
	t.Helper()
	record := completion.GetRecord()
	testkit.WantText(t, strings.Join(record.GetFallbacks(), "\n"), reason...)
	if int(record.GetPromptTokensOnDecode()) != onDecode {
		t.Errorf("want %d prompt tokens on decode in %v", onDecode, record)
	}
}

func failAt(position int) hooks {
	return hooks{compute: func(_ context.Context, spans []engine.Span) error {
		if spans[0].Start >= position {
			return errors.New("out of order")
		}
		return nil
	}}
}

// newDecoderAlone splits as soon as it has a prefill worker.
func newDecoderAlone(t *testing.T) *cluster {
	c := newCluster(t, tiny(t).Model, gateway.Config{Split: route.Always})
	c.add(workers.Config{Role: roles.Decode}, tiny(t))
	return c
}

func TestWorkersThatDifferAreNeverPaired(t *testing.T) {
	for field, other := range map[string]llamacpp.Config{
		"weights":   {Model: testkit.Tiny{Seed: 1}.Write(t)},
		"tokenizer": {Model: testkit.Tiny{Splitter: "qwen2"}.Write(t)},
		"rope":      {Model: testkit.Tiny{RoPEBase: 1e6}.Write(t)},
	} {
		t.Run(field, func(t *testing.T) {
			c := newDecoderAlone(t)
			stranger := c.add(workers.Config{Role: roles.Prefill, ID: "a-stranger"}, other)
			wantFallback(t, c.generate(greedy(seeded(100), 2)), 100, "a-stranger cannot pair with decode", "differ in "+field)
			c.add(workers.Config{Role: roles.Prefill}, tiny(t))
			wantSplit(t, c.generate(greedy(seeded(100), 2)))
			if stranger.counts().calls > 0 {
				t.Error("the stranger was given work")
			}
		})
	}
}

func TestAPromptBeyondTheBrokersLimitIsStillSplit(t *testing.T) {
	// The same path as 500,000 tokens take past a default broker; the bus's own test sends those.
	broker := natstest.RunServer(&server.Options{Host: "127.0.0.1", Port: server.RANDOM_PORT, MaxPayload: 1536, NoSigs: true, NoLog: true})
	t.Cleanup(broker.Shutdown)
	c := newCluster(t, "", gateway.Config{NATS: broker.ClientURL(), Split: route.Always})
	c.add(workers.Config{Role: roles.Prefill}, tiny(t))
	c.add(workers.Config{Role: roles.Decode}, tiny(t))
	request := greedy(seeded(1024), 1)
	got := c.generate(request)
	wantSplit(t, got)
	wantSameAnswer(t, got, newColocated(t, tiny(t)).generate(request))
}

func TestDecodeFinishesWhatTheHandOffLeft(t *testing.T) {
	request := greedy(seeded(385), 8)
	want := newColocated(t, tiny(t)).generate(request)
	try := func(name string, onDecode int, reason string, breaking func(*testing.T, pair) *call) {
		t.Run(name, func(t *testing.T) {
			p := newPair(t, tiny(t))
			got := breaking(t, p).result()
			wantSameAnswer(t, got, want)
			wantFallback(t, got, onDecode, reason)
			p.awaitIdle(p.decode)
		})
	}
	try("no prefill worker", 385, "no prefill worker", func(_ *testing.T, p pair) *call {
		p.remove(p.prefill)
		return p.begin(request)
	})
	try("prefill fails", 385, "prefill failed: out of order", func(_ *testing.T, p pair) *call {
		p.prefill.set(failAt(0))
		return p.begin(request)
	})
	try("prefill stops halfway", 257, "the hand-off from prefill was given up", func(t *testing.T, p pair) *call {
		p.prefill.set(hooks{compute: func(ctx context.Context, spans []engine.Span) error {
			if spans[0].Start > 0 {
				<-ctx.Done()
			}
			return ctx.Err()
		}})
		started := p.begin(request)
		testkit.Eventually(t, "a chunk is imported", func() bool { return p.decode.counts().imported == 128 })
		p.prefill.stop()
		return started
	})
	try("an import is refused", 257, "llama.cpp refused the KV", func(_ *testing.T, p pair) *call {
		p.decode.set(hooks{imports: func(start int, state []byte) error {
			if start == 128 {
				clear(state[:16])
			}
			return nil
		}})
		return p.begin(request)
	})
}

func TestAnUnreachableAddressIsNamed(t *testing.T) {
	c := newDecoderAlone(t)
	closed := listen(t)
	check(t, closed.Close())
	w := c.add(workers.Config{Role: roles.Prefill, Advertise: closed.Addr().String()}, tiny(t))
	wantFallback(t, c.generate(greedy(seeded(200), 2)), 200, closed.Addr().String())
	c.awaitIdle(w)
}

func TestAPromptBeyondPrefillsContextStaysLocal(t *testing.T) {
	c := newDecoderAlone(t)
	c.add(workers.Config{Role: roles.Prefill}, llamacpp.Config{Context: 128})
	wantSplit(t, c.generate(greedy(seeded(129), 2)))
	wantFallback(t, c.generate(greedy(seeded(130), 2)), 130, "holds only 128 tokens")
}

func TestAFailedStepEndsOnlyItsRequest(t *testing.T) {
	p := newPair(t, tiny(t))
	want := p.generate(greedy(seeded(100), 8))
	p.decode.set(failAt(103))
	testkit.WantError(t, p.begin(greedy(seeded(100), 8)).failure(), "decode on decode failed", "out of order")

	reply := p.post("/v1/completions", `{"prompt": "`+strings.Repeat("a", 100)+`", "stream": true, "ignore_eos": true}`)
	if events := reply.events(); !strings.HasPrefix(events[len(events)-1], `{"error":`) || len(events) != 5 {
		t.Errorf("a cut-off stream must end with an error, and got %q", events)
	}
	p.decode.set(hooks{})
	wantSameAnswer(t, p.generate(greedy(seeded(100), 8)), want)
}

func TestACutOffAnswerNeverLooksComplete(t *testing.T) {
	for part, want := range map[string]codes.Code{"gateway": codes.Unavailable, "worker": codes.Unavailable, "stall": codes.DeadlineExceeded} {
		t.Run(part, func(t *testing.T) {
			config := gateway.Config{Split: route.Never}
			if part == "stall" {
				config.StallLimit = 50 * time.Millisecond
			}
			c := newCluster(t, "", config)
			w := c.add(workers.Config{Role: roles.Decode}, tiny(t))
			w.set(hooks{compute: func(ctx context.Context, spans []engine.Span) error {
				if spans[0].Start > 12 {
					<-ctx.Done()
				}
				return ctx.Err()
			}})
			started := c.begin(greedy(seeded(10), 100))
			if stop := map[string]func(){"gateway": c.stop, "worker": w.stop}[part]; stop != nil {
				testkit.Eventually(t, "tokens flow", func() bool { return w.counts().resident > 13 })
				stop()
			}
			if err := started.failure(); status.Code(err) != want {
				t.Errorf("got %v, want %s", err, want)
			}
		})
	}
}

func TestPresenceGoesOnDuringALongEngineCall(t *testing.T) {
	p := newPair(t, tiny(t))
	held := p.prefill.holdAt(0)
	started := p.begin(greedy(seeded(100), 2))
	held.await(t)
	p.gateway.Forget("prefill")
	p.awaitLoad(p.prefill, "is known again", holding(1))
	second := newCluster(t, "", gateway.Config{NATS: p.nats, Workers: 2, Split: route.Always})
	testkit.Receive(t, "a second gateway to be ready", second.gateway.Ready())
	held.open()
	wantSplit(t, started.result())
	wantSplit(t, second.generate(greedy(seeded(100), 2)))
}
