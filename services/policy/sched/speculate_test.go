package sched

import (
	"slices"
	"testing"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/testkit"
)

func TestDraftsGoWhereTheyPay(t *testing.T) {
	option := func(rate, draftTime float64) draftOption {
		return draftOption{context: 1000, most: MaxDrafts, first: rate, next: rate, draftTime: draftTime}
	}
	for name, c := range map[string]struct {
		device  string
		options []draftOption
		room    int
		itl     float64
		want    []int
	}{
		"a copy on a GPU":            {"gpu", []draftOption{option(0.95, 0)}, 100, 0.1, []int{16}},
		"prose on a GPU":             {"gpu", []draftOption{option(0.2, 0)}, 100, 0.1, []int{3}},
		"no match":                   {"gpu", []draftOption{option(0, 0)}, 100, 0.1, []int{0}},
		"a draft model":              {"gpu", []draftOption{option(0.7, 0.001)}, 100, 0.1, []int{3}},
		"too slow a draft model":     {"gpu", []draftOption{option(0.7, 0.004)}, 100, 0.1, []int{0}},
		"little room":                {"gpu", []draftOption{option(0.3, 0), option(0.9, 0)}, 4, 0.1, []int{0, 4}},
		"a tight objective":          {"gpu", []draftOption{option(0.9, 0.001)}, 100, 0.008, []int{1}},
		"prose on a CPU":             {"cpu", []draftOption{option(0.5, 0)}, 100, 0.1, []int{0}},
		"a copy on a CPU":            {"cpu", []draftOption{option(0.99, 0)}, 100, 0.1, []int{2}},
		"a copy in a batch on a CPU": {"cpu", []draftOption{option(0.7, 0), option(0, 0)}, 100, 0, []int{0, 0}},
	} {
		got, speedup := countDrafts(testkit.DeviceCosts[c.device], c.options, c.room, c.itl)
		if !slices.Equal(got, c.want) || speedup > 1 != (sum(got) > 0) {
			t.Errorf("%s: drafted %d for %.2f times the rate, want %d", name, got, speedup, c.want)
		}
	}
}

func stepWithDraftModel(stream Stream) DraftStep {
	stream.Context = 1000
	stream.MaxDrafts = MaxDrafts
	small := &batonv1.Costs{Step: 0.001}
	return DraftStep{Costs: testkit.DeviceCosts["gpu"], ModelCosts: small, BatchTokens: 100, ITL: 0.1, Streams: []Stream{stream}}
}

func TestTheBetterSourceDrafts(t *testing.T) {
	for name, c := range map[string]struct {
		stream  Stream
		byModel bool
	}{
		"a weak match":         {Stream{LookupFirst: 0.3, LookupNext: 0.5, Model: ModelReady}, true},
		"a strong match":       {Stream{LookupFirst: 0.9, LookupNext: 0.9, Model: ModelReady}, false},
		"a model that is late": {Stream{LookupFirst: 0.3, LookupNext: 0.5, Model: ModelBehind}, false},
	} {
		if drafts, _ := new(Speculator).Plan(stepWithDraftModel(c.stream)); drafts[0].ByModel != c.byModel || drafts[0].Tokens == 0 {
			t.Errorf("%s: planned %+v", name, drafts[0])
		}
	}
}

func TestADraftModelThatIsAlwaysWrongIsOnlyProbed(t *testing.T) {
	var speculator Speculator
	stream := Stream{Model: ModelReady}
	var total, drafting float64
	for i := range 10_000 {
		step := stepWithDraftModel(stream)
		drafts, probe := speculator.Plan(step)
		seconds := float64(drafts[0].Tokens) * step.ModelCosts.GetStep()
		if probe {
			speculator.SpendProbe(seconds)
		}
		speculator.Observe(&stream.ModelRate, drafts[0].Tokens, 0)
		// The first steps are needed to learn that it is wrong.
		if i >= 100 {
			total += step.PlainTime()
			drafting += seconds
		}
	}
	if share := drafting / total; share < probeShare/2 || share > probeShare*1.1 {
		t.Errorf("the draft model took %.1f%% of the time", 100*share)
	}
}

func TestADraftModelCatchesUpOnlyIfTheRestOfTheOutputRepaysThat(t *testing.T) {
	for maxTokens, want := range map[int]int{1000: 0, 5: -1} {
		step := stepWithDraftModel(Stream{Model: ModelBehind, Generated: 1, MaxTokens: maxTokens, CatchUpTime: 0.1})
		if got, _ := new(Speculator).PlanCatchUp(step); got != want {
			t.Errorf("with %d tokens at most, it chose stream %d", maxTokens, got)
		}
	}
}
