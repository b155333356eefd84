package policy

import (
	"slices"
	"testing"

	"google.golang.org/protobuf/encoding/prototext"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/testkit"
)

func TestDiagnosisLooksAtTheTailAndBehindItsStage(t *testing.T) {
	first := func(tokens int, text string) FirstToken {
		record := new(batonv1.Record)
		testkit.Check(t, prototext.Unmarshal([]byte(text), record))
		return NewFirstToken(record, tokens)
	}
	const cold, warm = "ttft_ms: 50 stages_ms {tokenize: 50}", "ttft_ms: 50 stages_ms {tokenize: 50} cache {peer_tokens: 90}"
	for _, c := range []struct{ usual, slow, stage, cause, advice string }{
		{cold, "stages_ms {prefill: 90, queue: 10}", "prefill", "prefill", "shorten"},
		{warm, "stages_ms {prefill: 90, queue: 10}", "prefill", "cache_miss", "0 tokens cached, and the others 90"},
		{warm, "stages_ms {prefill: 90, queue: 10} cache {disk_tokens: 80}", "prefill", "prefill", "shorten"},
		{warm, `stages_ms {prefill: 90, queue: 10} throttled_workers: "p1"`, "prefill", "throttled_gpu", "A GPU of p1 is"},
		{warm, `stages_ms {transfer: 90, queue: 10} throttled_workers: "p1"`, "transfer", "transfer", "--kv-wire"},
		{warm, "stages_ms {prefill: 10, queue: 90}", "queue", "queue", "Add workers"},
		{warm, "stages_ms {prefill: 10, queue: 90} cold_start_ms: 80", "queue", "cold_start", "/readyz"},
		{warm, `route: "remote"`, "remote", "remote", "fallback endpoint"},
	} {
		usual := slices.Repeat([]FirstToken{first(100, c.usual)}, 38)
		slow := slices.Repeat([]FirstToken{first(1000, "ttft_ms: 100 "+c.slow)}, 2)
		d := Diagnose(slices.Concat(usual, slow))
		if d.GetStage() != c.stage || d.GetCause() != c.cause || d.GetRequests() != 2 || d.GetShare() < 0.9 {
			t.Errorf("%s gave %v", c.slow, d)
		}
		testkit.WantText(t, d.GetAdvice(), c.advice)
	}
	if d := Diagnose(nil); d != nil {
		t.Errorf("no requests gave %v", d)
	}
}
