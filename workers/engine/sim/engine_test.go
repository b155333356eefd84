package sim

import (
	"math"
	"slices"
	"testing"

	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers/engine"
)

func TestBadKVIsRefusedAndLeavesTheSlotAsItWas(t *testing.T) {
	prompt := testkit.Prompt(1, 192)
	block := func(c Config, prompt []int32, start, end int) []byte {
		e := open(c)
		compute(e, 0, prompt...)
		return testkit.Must(e.Export(0, start, end))
	}
	good := block(Config{}, prompt, 64, 128)
	others := [][]byte{
		block(Config{}, prompt, 0, 64),
		block(Config{}, prompt, 128, 192),
		block(Config{}, prompt, 64, 127),
		block(Config{}, slices.Concat([]int32{prompt[0] + 1}, prompt[1:]), 64, 128),
		block(Config{KVType: "q8_0"}, prompt, 64, 128),
		block(Config{TokenBytes: 8}, prompt, 64, 128),
		block(Config{Profile: variant(t, "model: other")}, prompt, 64, 128),
	}
	want := compute(open(Config{}), 0, prompt...)
	testkit.Property(t, func(t *rapid.T) {
		bad := slices.Clone(good)
		at := rapid.IntRange(0, len(good)-1).Draw(t, "offset")
		switch rapid.IntRange(0, 2).Draw(t, "fault") {
		case 0:
			bad[at] ^= rapid.ByteMin(1).Draw(t, "bits")
		case 1:
			bad = bad[:at]
		default:
			bad = rapid.SampledFrom(others).Draw(t, "other")
		}
		e := open(Config{})
		compute(e, 0, prompt[:64]...)
		if e.Import(0, 64, 128, bad) == nil {
			t.Fatal("bad KV was taken")
		}
		if err := e.Import(0, 64, 128, good); err != nil || !slices.Equal(compute(e, 0, prompt[128:]...), want) {
			t.Fatalf("the slot changed: %v", err)
		}
	})
}

func TestPayloadsHaveTheSizeAskedFor(t *testing.T) {
	for _, c := range []struct {
		kvType      string
		asked, want int
	}{{"auto", 0, 16}, {"f16", 131072, 131072}, {"q8_0", 131072, 69632}, {"f16", 32, 32}, {"q8_0", 32, 17}, {"q8_0", 4, 4}} {
		e := testkit.Must(Open(Config{KVType: c.kvType, TokenBytes: c.asked, Speed: maxSpeed}))
		compute(e, 0, testkit.Prompt(1, 64)...)
		if size := len(testkit.Must(e.Export(0, 0, 64))); size != headerBytes+64*c.want || size != e.Info().BlockBytes {
			t.Errorf("%+v: a block has %d bytes, and BlockBytes is %d", c, size, e.Info().BlockBytes)
		}
	}
}

func TestTheFingerprintDependsOnTheModelAndThePayloadSize(t *testing.T) {
	want := open(Config{}).Info().Fingerprint
	device := variant(t, "prefill: {call_seconds: 1, slots: 2}")
	if got := open(Config{Profile: device, Prefill: true, Speed: 3, Context: 128}).Info().Fingerprint; !proto.Equal(got, want) {
		t.Errorf("another device has %v, not %v", got, want)
	}
	for field, c := range map[string]Config{
		"weights":      {Profile: variant(t, "model: other")},
		"tokenizer":    {Profile: variant(t, "vocabulary: 300")},
		"state_format": {TokenBytes: 8},
	} {
		testkit.WantError(t, kvtransfer.Compatible(open(c).Info().Fingerprint, want), field)
	}
}

func TestMisuseIsRefused(t *testing.T) {
	e := open(Config{Profile: variant(t, "context: 100"), Context: 128, Slots: 2, Batch: 64})
	tokens := testkit.Prompt(1, 65)
	compute(e, 0, tokens[:60]...)
	compute(e, 1, tokens[:50]...)
	for want, spans := range map[string][]engine.Span{
		"no slot 2":              {{Slot: 2, Tokens: tokens[:1]}},
		"do not continue":        {{Start: 61, Tokens: tokens[:1]}},
		"past the context":       {{Start: 60, Tokens: tokens[:41]}},
		"twice":                  {{Start: 60, Tokens: tokens[:1]}, {Start: 60, Tokens: tokens[:1]}},
		"1 to 64 tokens, not 0":  {},
		"1 to 64 tokens, not 65": {{Start: 60, Tokens: tokens[:30]}, {Slot: 1, Start: 50, Tokens: tokens[:35]}},
		"no room for 19":         {{Start: 60, Tokens: tokens[:19]}},
		"outside the vocabulary": {{Start: 60, Tokens: []int32{259}}},
		"cannot have 1 drafts":   {{Start: 60, Tokens: tokens[:1], Drafts: 1}},
	} {
		_, err := e.Compute(t.Context(), spans)
		testkit.WantError(t, err, want)
	}
	_, err := e.Export(0, 0, 61)
	testkit.WantError(t, err, "does not hold")
	_, err = e.Convert(nil, kvtransfer.Format{Type: "f16"}, kvtransfer.Format{Type: "q4_0"})
	testkit.WantError(t, err, "q4_0")
	testkit.WantError(t, e.Truncate(0, 61), "does not hold")
	testkit.WantError(t, e.Import(0, 60, 79, nil), "no room")

	e.Clear(0)
	testkit.Check(t, e.Truncate(1, 36))
	compute(e, 0, tokens[:64]...)
	compute(e, 1, tokens[:28]...)
	testkit.WantError(t, e.Import(0, 64, 65, nil), "holds 128")
}

func TestBadConfigsAreRefused(t *testing.T) {
	for want, c := range map[string]Config{
		"KV type": {KVType: "q4_0"}, "slots": {Slots: -1}, "context": {Context: 63}, "batch": {Batch: 100},
		"speed": {Speed: math.NaN()}, "not 3": {TokenBytes: 3}, "profile's 131072": {TokenBytes: 131073},
	} {
		_, err := Open(c)
		testkit.WantError(t, err, want)
	}
}
