package main

import (
	"errors"
	"math"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/fixtures"
)

func TestTheIdealCacheEvictsTheDeepestOfTheOldest(t *testing.T) {
	trace := []traced{
		{Input: 1024, Hashes: []int{1, 2}},
		{Input: 600, Hashes: []int{3, 4}},
		{Input: 1024, Hashes: []int{1, 2}},
		{Input: 600, Hashes: []int{3, 4}},
	}
	for capacity, want := range map[int]int{1624: 1024 + 600, 1623: 512 + 512, 1112: 512, 511: 0} {
		if got := idealHits(trace, capacity); got != want {
			t.Errorf("a cache of %d tokens hits %d, not %d", capacity, got, want)
		}
	}
}

func TestPromptsShareWhatTheirHashesDo(t *testing.T) {
	a, b := traced{Input: 1030, Hashes: []int{0, 1, 2}}.prompt(), traced{Input: 700, Hashes: []int{0, 3}}.prompt()
	if len(a) != 1030 || len(b) != 700 || !slices.Equal(a[:512], b[:512]) || slices.Equal(a[512:520], b[512:520]) {
		t.Errorf("the prompts are %v and %v", a, b)
	}
}

func TestTracesAreChecked(t *testing.T) {
	const good = `{"timestamp": 5, "input_length": 513, "output_length": 1, "hash_ids": [0, 1]}` + "\r\n"
	read := func(content string, most int) ([]traced, error) {
		path := filepath.Join(t.TempDir(), "trace.jsonl")
		fixtures.Check(t, os.WriteFile(path, []byte(content), 0o600))
		return readTrace(path, most)
	}
	if trace := fixtures.Must(read("\ufeff"+good+"\n"+good+good, 2)); len(trace) != 2 || trace[1].Input != 513 {
		t.Errorf("read %v", trace)
	}
	for content, want := range map[string]string{
		"":            "has no requests",
		good + "a,b":  "line 2",
		good + "{}\n": "at least 1",
		good + `{"timestamp": 5, "input_length": 513, "output_length": 1, "hash_ids": [0]}`: "1 hash_ids",
		good + `{"timestamp": 4, "input_length": 1, "output_length": 1, "hash_ids": [0]}`:   "goes back",
	} {
		_, err := read(content, 0)
		fixtures.WantError(t, err, want)
	}
	_, err := readTrace("", 0)
	fixtures.WantError(t, err, "-trace FILE")
}

func TestOutcomesAreJudgedInTheProfilesTime(t *testing.T) {
	served := func(ttft time.Duration, gapMS float64) outcome {
		return outcome{reply: reply{first: ttft, record: &batonv1.Record{ItlMs: &batonv1.Percentiles{P95: gapMS}, TtftMs: 100, PredictedTtftMs: new(80.0)}}}
	}
	outcomes := []outcome{served(100*time.Millisecond, 10), served(101*time.Millisecond, 1), served(0, 11), {refusal: errors.New("full")}}
	if got := attaining(outcomes, 10); got != 1 {
		t.Errorf("%d attain", got)
	}
	tally := tallyOf(outcomes, 10)
	if !slices.Equal(tally.ttfts, []time.Duration{time.Second, 1010 * time.Millisecond, 0}) {
		t.Errorf("the TTFTs are %v", tally.ttfts)
	}
	fixtures.WantText(t, tally.describePredictions(), "200 ms, 20%")
	fixtures.WantText(t, describeRefusals(outcomes), "1 REFUSED", "full")
	fixtures.WantText(t, strain{senders: []time.Duration{11 * time.Millisecond}}.describe(10), "GENERATOR FELL BEHIND")
	fixtures.WantText(t, strain{busyPercent: 99}.describe(1), "MACHINE FELL BEHIND")
}

func TestArrivalsHaveTheirRate(t *testing.T) {
	if count := len(poisson(seeded(1, 1), 500, 20*time.Second)); math.Abs(float64(count)-10_000) > 300 {
		t.Errorf("%d arrivals", count)
	}
}

func TestALoopIsNoCopy(t *testing.T) {
	prompt := []int32{1, 2, 3, 4, 5, 6}
	if copied, looped := copiedShare(prompt, prompt[1:]), copiedShare(prompt, []int32{1, 2, 1, 2, 1, 2}); copied != 1 || looped != 0 {
		t.Errorf("a copy has %g and a loop %g", copied, looped)
	}
}
