package sim

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers/engine"
)

func TestLogitsDependOnlyOnTheSlotsTokens(t *testing.T) {
	testkit.Property(t, func(t *rapid.T) {
		tokens := testkit.Prompt(rapid.Int().Draw(t, "seed"), rapid.IntRange(1, 300).Draw(t, "length"))
		size := rapid.IntRange(idBytes, 64).Draw(t, "token bytes")
		worker := func() (*Engine, int) {
			kvType := rapid.SampledFrom([]string{"f16", "q8_0"}).Draw(t, "type")
			e := open(Config{KVType: kvType, TokenBytes: size, Slots: 4, Prefill: rapid.Bool().Draw(t, "role")})
			return e, rapid.IntRange(1, 3).Draw(t, "slot")
		}
		e, slot := worker()
		for cached := 0; cached < len(tokens); {
			end := rapid.IntRange(cached+1, len(tokens)).Draw(t, "end")
			wrong := testkit.Prompt(end, rapid.IntRange(0, 70).Draw(t, "wrong drafts"))
			right := rapid.IntRange(0, min(3, end-cached-1)).Draw(t, "right drafts")
			logits := testkit.Must(e.Compute(t.Context(), []engine.Span{
				{Start: len(e.slots[0].tokens), Tokens: []int32{7}, Logits: rapid.Bool().Draw(t, "neighbour's logits")},
				{Slot: slot, Start: cached, Tokens: slices.Concat(tokens[cached:end], wrong), Logits: true, Drafts: right + len(wrong)},
			}))[1]
			if len(logits) != (right+len(wrong)+1)*minVocabulary {
				t.Fatalf("%d logits for %d drafts", len(logits), right+len(wrong))
			}
			for i := range right + 1 {
				want := compute(open(Config{Slots: 1}), 0, tokens[:end-right+i]...)
				if !slices.Equal(logits[i*minVocabulary:][:minVocabulary], want) {
					t.Fatalf("the logits after %d tokens differ from those of one plain call", end-right+i)
				}
			}
			if err := e.Truncate(slot, end); err != nil {
				t.Fatal(err)
			}
			cached = end
			if rapid.Bool().Draw(t, "moves") {
				next, nextSlot := worker()
				move(t, e, slot, next, nextSlot)
				e, slot = next, nextSlot
			}
		}
	})
}

func move(t *rapid.T, from *Engine, fromSlot int, to *Engine, toSlot int) {
	target := kvtransfer.Format{Type: to.info.Fingerprint.GetKvType(), Rotated: rapid.Bool().Draw(t, "rotated")}
	for start, length := 0, len(from.slots[fromSlot].tokens); start < length; {
		end := rapid.IntRange(start+1, length).Draw(t, "block end")
		state := testkit.Must(from.Export(fromSlot, start, end))
		state = testkit.Must(to.Convert(state, kvtransfer.FormatOf(from.info.Fingerprint), target))
		if err := to.Import(toSlot, start, end, state); err != nil {
			t.Fatal(err)
		}
		start = end
	}
}

func TestEveryTokenOfThePromptCounts(t *testing.T) {
	prompt := testkit.Prompt(1, 200)
	want := greedy(open(Config{}), 0, prompt, 12)
	for i := range prompt {
		changed := slices.Clone(prompt)
		changed[i]++
		if slices.Equal(greedy(open(Config{}), 0, changed, 12), want) {
			t.Errorf("token %d changes nothing", i)
		}
	}
}

func TestOutputsArePeakedTextOfAboutAHundredTokens(t *testing.T) {
	const positions = 50_000
	e := open(Config{})
	ends := 0
	top := 0.0
	token := int32(0)
	for range positions {
		logits := compute(e, 0, token)
		sum := 0.0
		for id, logit := range logits {
			if logit == unlikelyLogit {
				continue
			}
			sum += math.Exp(float64(logit))
			if id != endToken && !strings.ContainsRune(alphabet, rune(id)) {
				t.Fatalf("token %d is likely, and is no text", id)
			}
		}
		token = likeliest(logits)
		top += 1 / sum
		if e.vocabulary.IsEnd(token) {
			ends++
		}
	}
	if length := positions / ends; length < 85 || length > 115 {
		t.Errorf("the mean length is %d", length)
	}
	top /= positions
	if top < 0.7 || top > 0.9 {
		t.Errorf("the likeliest token has a mean probability of %.2f", top)
	}
}

func TestAgreementIsTheShareOfEqualPredictions(t *testing.T) {
	const positions = 5000
	for _, agreement := range []float64{0, 0.7, 1} {
		target := open(Config{})
		draft := open(Config{Profile: variant(t, fmt.Sprint("model: draft\nagreement: ", agreement))})
		equal := 0.0
		for _, token := range testkit.Prompt(2, positions) {
			if likeliest(compute(target, 0, token)) == likeliest(compute(draft, 0, token)) {
				equal++
			}
		}
		if slack := 0.1 * agreement * (1 - agreement); math.Abs(equal/positions-agreement) > slack {
			t.Errorf("an agreement of %g gave %g", agreement, equal/positions)
		}
	}
}

func TestAReplayIsFollowedWhileTheSequenceIsItsPrefix(t *testing.T) {
	dir := t.TempDir()
	write(t, dir, "answers.jsonl", "\ufeff[0, 0, 900, 901, 902]\r\n\r\n[0, 0, 800, 801]\r\n")
	path := write(t, dir, "p.yaml", "version: 1\nbase: instant\nreplay: answers.jsonl\nvocabulary: 1000")
	e := open(Config{Profile: testkit.Must(LoadProfile(path))})
	for slot, c := range []struct{ prompt, want []int32 }{
		{[]int32{0}, []int32{0, 900, 901, 902}},
		{[]int32{0, 0, 800}, []int32{801}},
		{[]int32{0, 0, 0}, greedy(open(Config{}), 0, []int32{0, 0, 0}, 5)},
	} {
		if got := greedy(e, slot, c.prompt, len(c.want)); !slices.Equal(got, c.want) {
			t.Errorf("%v went on with %v, not %v", c.prompt, got, c.want)
		}
	}
	if piece := string(e.Vocabulary().Piece(900)); piece != " p0" {
		t.Errorf("token 900 is %q", piece)
	}
}

func TestControlTokensAreReadWithinAPart(t *testing.T) {
	v := open(Config{}).Vocabulary()
	want := []int32{testkit.StartToken, 0xc3, 0xa9, '<', testkit.EndToken}
	if got := v.Tokenize("<|im_start|>é<", "<|im_end|>"); !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	if got := v.Tokenize("<|im_", "end|>"); len(got) != len("<|im_end|>") {
		t.Errorf("a token spans two parts: %v", got)
	}
	if v.Size() != testkit.VocabularySize || v.ChatFormat().Template != testkit.ChatML || len(v.Piece(endToken)) != 0 {
		t.Errorf("%d tokens, the format %v and the end piece %q", v.Size(), v.ChatFormat(), v.Piece(endToken))
	}
}
