package observe

import (
	"io"
	"log/slog"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/protobuf/encoding/prototext"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/testkit"
)

func BenchmarkRequestOf16Tokens(b *testing.B) {
	o := New(Config{Registry: prometheus.NewRegistry(), Log: slog.New(slog.NewTextHandler(io.Discard, nil))})
	record := new(batonv1.Record)
	testkit.Check(b, prototext.Unmarshal([]byte(`
		route: "split" prefill_worker: "p" decode_worker: "d" kv_bytes: 1447224 prompt_tokens_on_decode: 1 ttft_ms: 464.849
		stages_ms {admit: 0.319 tokenize: 3.04 queue: 5.567 prefill: 393.385 transfer: 32.985 first_step: 29.553}
		itl_ms {p50: 27.6 p90: 43.911 p95: 44.51 p99: 44.51 max: 44.51}
		answered_by: "m" class: "interactive"
		reason: "split: the first token comes sooner (first token in 429.6 ms through p, or 464.9 ms on d alone)"
		predicted_ttft_ms: 433.216 cache {} kv_type: "f16" wire_kv_type: "f16"`), record))
	gaps := make([]time.Duration, 15)
	usage := &batonv1.Usage{PromptTokens: 256, CompletionTokens: 16}
	b.ReportAllocs()
	for b.Loop() {
		now := time.Now()
		_, r := o.Begin(b.Context(), Arrival{ID: "pfqygmqohqfb45utlhg43dwudh", At: now, Operation: "chat"})
		r.Admitted("m", policy.Interactive)
		p := r.FirstToken(record, 256)
		for i := range gaps {
			p.Gap(now, time.Duration(i%4)*time.Millisecond)
		}
		p.End(record, gaps)
		r.End(usage, nil)
	}
}

func BenchmarkToken(b *testing.B) {
	o := New(Config{Registry: prometheus.NewRegistry()})
	now := time.Now()
	_, r := o.Begin(b.Context(), Arrival{ID: "pfqygmqohqfb45utlhg43dwudh", At: now, Operation: "chat"})
	r.Admitted("m", policy.Interactive)
	p := r.FirstToken(&batonv1.Record{Route: "split"}, 256)
	b.ReportAllocs()
	// The gaps lie between 10 and 50 ms, and come 10,000 a second.
	for i := 0; b.Loop(); i++ {
		now = now.Add(100 * time.Microsecond)
		p.Gap(now, time.Duration(10_000+i*7919%40_000)*time.Microsecond)
	}
}
