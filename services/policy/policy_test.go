package policy

import (
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/fixtures"
)

func sum(values []int) (total int) {
	for _, v := range values {
		total += v
	}
	return total
}

func TestReservationCoversTheNextStepAndNoMoreThanTheAnswer(t *testing.T) {
	fixtures.Property(t, func(t *rapid.T) {
		prompt, maxTokens := rapid.IntRange(1, 5000).Draw(t, "prompt"), rapid.IntRange(1, 5000).Draw(t, "maxTokens")
		generated := rapid.IntRange(0, maxTokens-1).Draw(t, "generated")
		if got := Reservation(prompt, generated, maxTokens); got < prompt+generated || got > prompt+min(maxTokens, generated+growthTokens)-1 {
			t.Fatalf("reserved %d", got)
		}
	})
}

func TestFitSeatsTheLongestPrefixThatFits(t *testing.T) {
	fixtures.Property(t, func(t *rapid.T) {
		slots, space := rapid.IntRange(1, 8).Draw(t, "slots"), rapid.IntRange(1, 300).Draw(t, "space")
		wants := rapid.SliceOfN(rapid.IntRange(1, 100), 0, 12).Draw(t, "wants")
		fits := func(count int) bool { return count <= min(slots, len(wants)) && sum(wants[:count]) <= space }
		if count := Fit(slots, space, wants); !fits(count) || fits(count+1) {
			t.Fatalf("seated %d", count)
		}
	})
}

func TestChunksFinishEveryPromptOnBlockBoundaries(t *testing.T) {
	fixtures.Property(t, func(t *rapid.T) {
		limit := rapid.IntRange(1, 8).Draw(t, "blocks") * kvtransfer.BlockTokens
		for remaining := rapid.SliceOfN(rapid.IntRange(1, 1500), 1, 5).Draw(t, "prompts"); len(remaining) > 0; {
			counts := slices.Clone(Chunk(limit, remaining))
			if len(counts) == 0 || sum(counts) > limit || slices.Min(counts) < 1 {
				t.Fatalf("%d of %d", counts, remaining)
			}
			for i, count := range counts {
				remaining[i] -= count
				needlesslyShort := remaining[i] < kvtransfer.BlockTokens && limit > kvtransfer.BlockTokens
				if remaining[i] < 0 || remaining[i] > 0 && (count%kvtransfer.BlockTokens != 0 || needlesslyShort) {
					t.Fatalf("a chunk of %d leaves %d", count, remaining[i])
				}
			}
			remaining = slices.DeleteFunc(remaining, func(n int) bool { return n == 0 })
		}
	})
}

func candidate(id string, context, slots int32, load *batonv1.Load) Candidate {
	return Candidate{Worker: &batonv1.Worker{
		Id: id, Model: "m", Load: load, Capacity: &batonv1.Capacity{ContextTokens: context, Slots: slots},
	}}
}

func TestDecoderIsTheLeastLoadedThatHoldsThePrompt(t *testing.T) {
	small, large := candidate("small", 100, 4, nil), candidate("large", 1000, 16, &batonv1.Load{Running: 5, Waiting: 1})
	claimed := small
	claimed.Requests = 1
	for _, c := range []struct {
		candidates []Candidate
		prompt     int
		want       string
	}{
		{[]Candidate{large, small}, 100, "small"},
		{[]Candidate{large, small}, 101, "large"},
		{[]Candidate{claimed, large}, 10, "large"},
		{[]Candidate{large, small}, 1001, ""},
	} {
		if got, ok := Decoder(c.candidates, c.prompt); got.GetId() != c.want || ok != (c.want != "") {
			t.Errorf("%d tokens went to %q, want %q", c.prompt, got.GetId(), c.want)
		}
	}
}

func TestWhichPromptsSplit(t *testing.T) {
	idle, busy := candidate("idle", 1000, 4, nil), candidate("busy", 1000, 4, &batonv1.Load{Running: 1, BacklogTokens: 900})
	for i, c := range []struct {
		mode       Split
		decoder    Candidate
		prefillers []Candidate
		prompt     int
		want       bool
	}{
		{Never, idle, []Candidate{idle}, 500, false},
		{Always, idle, []Candidate{idle}, 1, false},
		{Always, idle, nil, 2, true},
		{Auto, idle, nil, 500, false},
		{Auto, idle, []Candidate{busy, idle}, 10, true},
		{Auto, idle, []Candidate{busy}, 10, false},
		{Auto, busy, []Candidate{busy}, 10, true},
		{Auto, idle, []Candidate{busy}, 500, true},
	} {
		if got := Splits(c.mode, c.decoder, c.prefillers, c.prompt); got != c.want {
			t.Errorf("case %d: got %t", i, got)
		}
	}
}

func TestPrefillerHasTheLeastBacklogAndCanPair(t *testing.T) {
	decoder, short, other := candidate("d", 1000, 4, nil), candidate("short", 99, 4, nil), candidate("other", 1000, 4, nil)
	other.Fingerprint = &batonv1.Fingerprint{Tokenizer: "x"}
	busy, busier := candidate("busy", 1000, 4, &batonv1.Load{BacklogTokens: 10}), candidate("busier", 1000, 4, nil)
	busier.Tokens = 20
	for prompt, want := range map[int]string{100: "short", 101: "busy"} {
		if got, _ := Prefiller([]Candidate{other, busier, busy, short}, decoder, prompt); got.GetId() != want {
			t.Errorf("%d tokens went to %q, want %q", prompt, got.GetId(), want)
		}
	}
	for want, candidates := range map[string][]Candidate{"no prefill worker": nil, "differ in tokenizer": {other}, "holds only 99": {short}} {
		_, err := Prefiller(candidates, decoder, 500)
		fixtures.WantError(t, err, want)
	}
}

func TestAllowance(t *testing.T) {
	at := func(seconds int) time.Time { return time.Unix(int64(1000+seconds), 0) }
	a := Allowance{PerMinute: 60}
	for _, step := range []struct{ second, spend, wait int }{
		{0, 59, 0}, {0, 1, 1}, {1, 0, 0}, // a minute's worth at once, then one each second
		{1, 31, 31}, {1, -30, 1}, // overdrawn, and given back
		{1000, 60, 1}, // idling saves up no more than a minute's worth
		{999, 0, 1},   // a clock that goes back gives nothing
	} {
		a.Spend(at(step.second), step.spend)
		if got := a.Wait(at(step.second)).Round(time.Millisecond); got != time.Duration(step.wait)*time.Second {
			t.Errorf("%+v: the wait is %s", step, got)
		}
	}
}
