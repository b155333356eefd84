package policy

import (
	"fmt"
	"slices"
	"testing"

	"google.golang.org/protobuf/encoding/prototext"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/fixtures"
)

func TestDiagnosisLooksAtTheTailAndBehindItsStage(t *testing.T) {
	first := func(tokens int, text string) FirstToken {
		record := new(batonv1.Record)
		fixtures.Check(t, prototext.Unmarshal([]byte(text), record))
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
		d := Diagnose(slices.Concat(slices.Repeat([]FirstToken{first(100, c.usual)}, 38), slices.Repeat([]FirstToken{first(1000, "ttft_ms: 100 "+c.slow)}, 2)))
		if d.GetStage() != c.stage || d.GetCause() != c.cause || d.GetRequests() != 2 || d.GetShare() < 0.9 {
			t.Errorf("%s gave %v", c.slow, d)
		}
		fixtures.WantText(t, d.GetAdvice(), c.advice)
	}
	if d := Diagnose(nil); d != nil {
		t.Errorf("no requests gave %v", d)
	}
}

func TestGPUsSuitARoleBesideTheOthers(t *testing.T) {
	kinds := map[string][2]float64{"H100": {989, 3.35}, "H200": {989, 4.8}, "L40S": {362, 0.864}, "L4": {121, 0.3}, "H20": {148, 4}, "unknown": {}}
	for want, names := range map[string][]string{
		"[2 H100 either]":                            {"H100", "H100", "unknown"},
		"[1 L40S either 1 L4 either]":                {"L4", "L40S"},
		"[1 L40S prefill 1 H200 decode]":             {"H200", "L40S"},
		"[1 L4 prefill 1 H200 prefill 1 H20 decode]": {"H20", "H200", "L4"},
	} {
		w := new(batonv1.Worker)
		for i, name := range names {
			w.Gpus = append(w.Gpus, &batonv1.GPU{Uuid: fmt.Sprint(i), Name: name, PeakFlops: new(kinds[name][0]), PeakBandwidthBytesPerSecond: new(kinds[name][1])})
		}
		var got []string
		// Two workers share the GPUs.
		for _, kind := range AdviseGPUs([]*batonv1.Worker{w, w}) {
			got = append(got, fmt.Sprint(kind.GetCount(), " ", kind.GetName(), " ", kind.GetSuits()))
		}
		if fmt.Sprint(got) != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}
