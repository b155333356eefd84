package simulate

import (
	"math"
	"slices"
	"testing"
	"time"

	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/policy/sched"
	"github.com/baton/baton/services/testkit"
)

func gpu(slots int32, storeBlocks int64) Kind {
	return Kind{Costs: testkit.DeviceCosts["gpu"], Capacity: &batonv1.Capacity{
		ContextTokens: 100_000, KvTokens: 1 << 20, Slots: slots, BatchTokens: 2048,
		KvTokenBytes: 1, StoreBytes: storeBlocks * kvtransfer.BlockTokens,
	}}
}

// ask returns a request whose prompt is a prefix, which prompts with the same id share, and then one more token.
func ask(at time.Duration, prefixID uint64, prefixTokens int) workload.Request {
	parts := []workload.Part{{ID: prefixID, Tokens: prefixTokens}, {Tokens: 1}}
	return workload.Request{At: at, Input: prefixTokens + 1, Output: 2, Parts: parts}
}

func cachedTokens(t *testing.T, c Cluster, requests ...workload.Request) (cached []int) {
	for _, sample := range testkit.Must(c.Run(t.Context(), requests)) {
		if sample.Output != sample.Asked {
			t.Errorf("a request did not finish: %+v", sample)
		}
		cached = append(cached, sample.Cached)
	}
	return cached
}

func TestABurstComputesItsSharedPrefixOnce(t *testing.T) {
	for _, prefillers := range []int{0, 1} {
		c := Cluster{Fleet: policy.Fleet{Prefill: prefillers, Decode: 1}, Prefiller: gpu(8, 100), Decoder: gpu(8, 100), Split: route.Always}
		if got := cachedTokens(t, c, ask(0, 1, 640), ask(0, 1, 640), ask(0, 1, 640)); !slices.Equal(got, []int{0, 640, 640}) {
			t.Errorf("with %d prefill workers, the requests had %d tokens cached", prefillers, got)
		}
	}
}

func TestTheLeastRecentPromptLosesItsLastBlocks(t *testing.T) {
	c := Cluster{Fleet: policy.Fleet{Decode: 1}, Decoder: gpu(8, 16)}
	got := cachedTokens(t, c, ask(0, 1, 640), ask(time.Second, 2, 640), ask(2*time.Second, 1, 640))
	if !slices.Equal(got, []int{0, 0, 6 * kvtransfer.BlockTokens}) {
		t.Errorf("the requests had %d tokens cached", got)
	}
}

func TestARequestIsRefusedOnlyAfterOtherWorkersWereTried(t *testing.T) {
	// All requests share a long prefix, which draws them to one worker until its queue is full.
	const room = 2 * sched.MaxWaiting
	requests := slices.Repeat([]workload.Request{ask(0, 1, 64_000)}, room+10)
	c := Cluster{Fleet: policy.Fleet{Decode: 2}, Decoder: gpu(1024, 2000)}
	samples := testkit.Must(c.Run(t.Context(), requests))
	if first := slices.IndexFunc(samples, func(s score.Sample) bool { return s.Error != "" }); first < room {
		t.Errorf("the first refusal came at request %d, with room for %d", first, room)
	}
}

func TestPreemptedStreamsAllFinish(t *testing.T) {
	c := Cluster{Fleet: policy.Fleet{Prefill: 1, Decode: 1}, Prefiller: gpu(8, 100), Decoder: gpu(8, 100), Split: route.Always}
	c.Decoder.Capacity.KvTokens = 2000
	var requests []workload.Request
	for i := range uint64(3) {
		r := ask(0, i, 100)
		r.Output = 1200
		requests = append(requests, r)
	}
	samples := testkit.Must(c.Run(t.Context(), requests))
	unfinished := slices.ContainsFunc(samples, func(s score.Sample) bool { return s.Output != 1200 })
	if stalled := slices.ContainsFunc(samples, func(s score.Sample) bool { return s.WorstGap > 1000 }); unfinished || !stalled {
		t.Errorf("want whole outputs, one of them after a preemption, in %+v", samples)
	}
}

func TestARunIsRepeatableWhileBlocksAreEvicted(t *testing.T) {
	// Requests come in groups that end at the same instant, so their blocks are last used together.
	var requests []workload.Request
	for i := range 200 {
		requests = append(requests, ask(time.Duration(i/8)*time.Second, uint64(i*7%13), 192))
	}
	c := Cluster{Fleet: policy.Fleet{Decode: 1}, Decoder: gpu(8, 31)}
	want := cachedTokens(t, c, requests...)
	for range 10 {
		if got := cachedTokens(t, c, requests...); !slices.Equal(got, want) {
			t.Fatalf("one run had %d tokens cached, and another %d", want, got)
		}
	}
}

func TestATurnArrivesAfterTheAnswersThatItWaitsForAndItsThinkTime(t *testing.T) {
	// The second turn is too long for the context, and the last waits for it and for the third.
	turns := []workload.Request{ask(time.Second, 1, 640), ask(time.Second, 1, 200_000), ask(time.Second, 2, 6400), ask(time.Second, 1, 1280)}
	for i, after := range [][]int{nil, {1}, {2}, {1, 2}} {
		turns[i].Conversation = 1
		turns[i].After = after
		turns[i].Think = time.Duration(i) * time.Second
	}
	samples := testkit.Must(Cluster{Fleet: policy.Fleet{Decode: 1}, Decoder: gpu(8, 1000)}.Run(t.Context(), turns))
	end := func(i int) float64 { return samples[i].Scheduled + samples[i].Total }
	for i, want := range []float64{1000, end(0) + 1000, end(0) + 2000, end(2) + 3000} {
		if got := samples[i].Scheduled; math.Abs(got-want) > 0.01 {
			t.Errorf("turn %d arrived at %g ms, and not at %g", i, got, want)
		}
	}
	if samples[1].Error == "" || samples[3].Cached != 640 {
		t.Errorf("want the second turn refused, and the first turn's prompt cached for the last, in %+v", samples)
	}
}
