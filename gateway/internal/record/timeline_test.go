package record

import (
	"slices"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/telemetry/stats"
)

func at(ms int) time.Time { return time.Unix(1000, 0).Add(time.Duration(ms) * time.Millisecond) }

func planOn(decoder string) route.Plan {
	return route.Plan{Decode: route.Assignment{Candidate: &route.Candidate{Worker: &batonv1.Worker{Id: decoder}}}, Reason: "to " + decoder}
}

func TestTheStagesAddUpToTheTTFT(t *testing.T) {
	for prefill, want := range map[time.Duration][]float64{
		60 * time.Millisecond: {1, 4, 25, 60, 0, 10},
		// A worker whose clock runs fast cannot make the stages exceed the TTFT.
		time.Second: {1, 4, 0, 85, 0, 10},
	} {
		timeline := NewTimeline(Origin{Arrived: at(0), Admitted: at(1), Tokenizing: 4 * time.Millisecond})
		timeline.Routed(at(5), planOn("d"))
		timeline.AddReport(&batonv1.DecodeReport{Prefill: durationpb.New(prefill), FirstStep: durationpb.New(10 * time.Millisecond)})
		timeline.AddToken(at(100), 0)
		var got []float64
		for _, ms := range stats.EachStage(timeline.Record().GetStagesMs()) {
			got = append(got, ms)
		}
		if !slices.Equal(got, want) {
			t.Errorf("with %s of prefill, the stages %s are %g, want %g", prefill, stats.StageNames, got, want)
		}
	}
}

func TestARecordCoversAllAttempts(t *testing.T) {
	var kinds []Fallback
	timeline := NewTimeline(Origin{Arrived: at(0), OnFallback: func(kind Fallback, _ string) { kinds = append(kinds, kind) }})
	timeline.Routed(at(0), planOn("d1"))
	timeline.AttemptFailed("d1 is full")

	timeline.Routed(at(1), planOn("d2"))
	timeline.JobAccepted(&batonv1.Worker{Id: "p"})
	timeline.AddReport(&batonv1.DecodeReport{KvBytes: 7, PromptTokensComputed: 1, Cache: &batonv1.CacheHits{MemoryTokens: 64}})
	timeline.AddToken(at(10), 0)
	timeline.AddToken(at(11), 1)
	timeline.AttemptFailed("d2 died")

	timeline.Routed(at(20), planOn("d3"))
	timeline.AddReport(&batonv1.DecodeReport{PromptTokensComputed: 100, Cache: &batonv1.CacheHits{MemoryTokens: 128}})
	timeline.AddToken(at(40), 0)

	r := timeline.Record()
	if r.GetRoute() != "split" || r.GetPrefillWorker() != "p" || r.GetDecodeWorker() != "d3" || r.GetReason() != "to d2" {
		t.Errorf("the route is wrong in %v", r)
	}
	if r.GetMigrations() != 1 || r.GetKvBytes() != 7 || r.GetPromptTokensOnDecode() != 101 || r.GetCache().GetMemoryTokens() != 64 {
		t.Errorf("the counts are wrong in %v", r)
	}
	if r.GetTtftMs() != 10 || r.GetTotalMs() != 40 || r.GetItlMs().GetMax() != 30 {
		t.Errorf("the times are wrong in %v", r)
	}
	if !slices.Equal(kinds, []Fallback{DecodeFallback, MigrationFallback}) || len(r.GetFallbacks()) != 2 {
		t.Errorf("the fallbacks are %q, of the kinds %q", r.GetFallbacks(), kinds)
	}
}
