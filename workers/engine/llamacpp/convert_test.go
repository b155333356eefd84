package llamacpp

import (
	"bytes"
	"fmt"
	"slices"
	"sync"
	"testing"

	parser "github.com/gpustack/gguf-parser-go"
	"pgregory.net/rapid"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers/engine"
)

var (
	plainF16  = kvtransfer.Format{Type: kvF16}
	plainQ8   = kvtransfer.Format{Type: kvQ8}
	rotatedQ8 = kvtransfer.Format{Type: kvQ8, Rotated: true}
	formats   = []kvtransfer.Format{plainF16, plainQ8, rotatedQ8}
)

// quantizationTolerance allows for q8_0's error, which a tiny model's sharply peaked attention amplifies.
const quantizationTolerance = 1.0

func formatOf(e *Engine) kvtransfer.Format { return kvtransfer.FormatOf(e.Info().Fingerprint) }

// handOffAs replaces to's slot 0 with from's, converting each block to each format of path in turn.
func handOffAs(t testing.TB, from, to *Engine, path ...kvtransfer.Format) {
	t.Helper()
	to.Clear(0)
	for _, block := range blocksOf(from, 0) {
		state, err := engine.ExportBlock(from, 0, block)
		check(t, err)
		format := formatOf(from)
		for _, next := range path {
			state, err = to.Convert(state, format, next)
			check(t, err)
			format = next
		}
		check(t, engine.ImportBlock(to, 0, block, state))
	}
}

// cachesOf returns the caches that have cells in an exported block or checkpoint.
func cachesOf(t testing.TB, e *Engine, block kvtransfer.Extent, state []byte, format kvtransfer.Format) []savedCache {
	t.Helper()
	part := uint32(fullState)
	if block.IsCheckpoint() {
		part = partialState
	}
	if e.layout != blocksOnly {
		state = state[labelBytes:]
	}
	caches, _, err := e.model.converter.parse(state, part, format)
	check(t, err)
	return slices.DeleteFunc(caches, func(c savedCache) bool { return c.cellCount == 0 })
}

func openAs(t *testing.T, model string, format kvtransfer.Format) *Engine {
	t.Setenv("LLAMA_ATTN_ROT_DISABLE", map[bool]string{true: "0", false: "1"}[format.Rotated])
	return open(t, Config{Model: model, KVType: format.Type, Context: 256, Slots: 1, Batch: 128})
}

func TestConvertedKVGivesTheSameLogits(t *testing.T) {
	for _, tiny := range []testkit.Tiny{
		{Kind: testkit.Dense, HeadSize: 64, KVHeads: 2},
		{Kind: testkit.Dense, HeadSize: 96},
		{Kind: testkit.Dense, HeadSize: 128, KVHeads: 2},
		{Kind: testkit.Dense, HeadSize: 192},
		{Kind: testkit.Dense, HeadSize: 256},
		{Kind: testkit.Dense, HeadSize: 64, MultiAxisRoPE: true},
		{Kind: testkit.Experts, HeadSize: 64},
		{Kind: testkit.SlidingWindow, HeadSize: 64},
		{Kind: testkit.Hybrid, HeadSize: 64},
	} {
		t.Run(fmt.Sprint(tiny.Kind, "/", tiny.HeadSize), func(t *testing.T) {
			model := tiny.Write(t)
			var receivers []*Engine
			for _, format := range formats {
				receivers = append(receivers, openAs(t, model, format))
			}
			for _, format := range formats {
				from := openAs(t, model, format)
				prefill(t, from, 0, testkit.Prompt(1, 110))
				for _, to := range receivers {
					handOffAs(t, from, to, formatOf(to))
				}
				want := step(t, from, 0, 7)
				for _, to := range receivers {
					wantClose(t, fmt.Sprint(format, " to ", formatOf(to)), step(t, to, 0, 7), want, quantizationTolerance)
				}
			}

			// As a control, skip the rotation but claim it. llama.cpp imports such KV without an error, and the logits must then
			// differ.
			from, to := receivers[0], receivers[2]
			to.Clear(0)
			for _, block := range blocksOf(from, 0) {
				state := testkit.Must(to.Convert(testkit.Must(engine.ExportBlock(from, 0, block)), plainF16, plainQ8))
				for _, cache := range cachesOf(t, to, block, state, plainQ8) {
					rotations := cache.prefix[len(cache.prefix):][:8]
					le.PutUint32(rotations, uint32(to.model.converter.key.rotation))
					le.PutUint32(rotations[4:], uint32(to.model.converter.value.rotation))
				}
				check(t, engine.ImportBlock(to, 0, block, state))
			}
			off := distance(step(t, to, 0, 7), step(t, from, 0, 7))
			if rotates := tiny.HeadSize%minRotation == 0; rotates != (off > 2*quantizationTolerance) {
				t.Errorf("leaving out the rotation moved the logits by %g", off)
			}
		})
	}
}

func TestWhichModelsAreNotConvertible(t *testing.T) {
	for want, tiny := range map[string]testkit.Tiny{
		"no attention heads": {Kind: testkit.Recurrent},
		"no multiple of 32":  {HeadSize: 80},
	} {
		e := open(t, Config{Model: tiny.Write(t), KVType: kvAuto, Context: 64})
		if f := e.Info().Fingerprint; f.GetKvConvertible() || f.GetKvType() != kvF16 {
			t.Errorf("%s: the fingerprint is %v", want, f)
		}
		testkit.WantText(t, e.Info().KVTypeReason, want)
		prefill(t, e, 0, testkit.Prompt(1, 2))
		_, err := e.Convert(testkit.Must(e.Export(0, 0, 2)), plainF16, rotatedQ8)
		testkit.WantError(t, err, want)
	}
	for want, arch := range map[string]parser.GGUFArchitecture{
		"latent attention":    {AttentionKeyLength: 576, AttentionValueLength: 512, AttentionKeyValueLORARank: 512},
		"differ in head size": {AttentionKeyLength: 512, AttentionValueLength: 512, AttentionKeyLengthSWA: 256},
	} {
		testkit.WantError(t, newConverter(arch, modelTraits{}).unsupported, want)
	}
}

func TestAWrongRotationIsDetected(t *testing.T) {
	for name, corrupt := range map[string]func(*converter){
		"a narrower K":   func(c *converter) { c.key.rotation = 64 },
		"a wider V":      func(c *converter) { c.value.rotation = 128 },
		"an unrotated V": func(c *converter) { c.value.rotation = 0 },
	} {
		for _, kvType := range []string{kvQ8, kvAuto} {
			c := Config{Model: testkit.Tiny{HeadSize: 128}.Write(t), KVType: kvType, Context: 64, Threads: 1}
			e := open(t, c)
			check(t, e.model.converter.unsupported)
			corrupt(&e.model.converter)
			chosen, _ := chooseKVType(t.Context(), e.model, c, 64)
			if kvType == kvAuto && chosen != kvF16 {
				t.Errorf("%s: auto chose %s", name, chosen)
			}
			testkit.WantError(t, e.model.converter.unsupported, "does not know")
		}
	}
}

func sample(t testing.TB, kind testkit.Kind) (*Engine, []byte) {
	e := open(t, Config{Model: testkit.Tiny{Kind: kind}.Write(t), Context: 64, Slots: 1})
	prefill(t, e, 0, testkit.Prompt(1, 2))
	return e, testkit.Must(e.Export(0, 0, 2))
}

func TestConvertRefusesBadArguments(t *testing.T) {
	e, state := sample(t, testkit.Dense)
	for _, c := range []struct {
		want     string
		state    []byte
		from, to kvtransfer.Format
	}{
		{"not laid out", nil, plainF16, plainQ8},
		{"not laid out", state[:len(state)-1], plainF16, plainF16},
		{"not laid out", slices.Concat(state, []byte{0}), plainF16, plainQ8},
		{"not in q8_0", state, plainQ8, plainF16},
		{"q4_0", state, kvtransfer.Format{Type: "q4_0"}, plainF16},
		{"Rotated:true", state, plainF16, kvtransfer.Format{Type: kvF16, Rotated: true}},
	} {
		_, err := e.Convert(c.state, c.from, c.to)
		testkit.WantError(t, err, c.want)
	}
}

func TestConvertIsConcurrentAndLeavesItsInputAlone(t *testing.T) {
	e, state := sample(t, testkit.Dense)
	original := slices.Clone(state)
	var converting sync.WaitGroup
	for _, to := range slices.Repeat(formats, 2) {
		want := testkit.Must(e.Convert(state, plainF16, to))
		converting.Go(func() {
			got, err := e.Convert(state, plainF16, to)
			if err != nil || !bytes.Equal(got, want) {
				t.Errorf("converting to %v gave other bytes, or %v", to, err)
			}
			clear(got)
		})
	}
	step(t, e, 0, 1)
	converting.Wait()
	if !bytes.Equal(state, original) {
		t.Error("the source changed")
	}
}

// survivesConversion reports whether a state is either refused, or converts there and back to its original size.
func survivesConversion(e *Engine, state []byte, from, to kvtransfer.Format) bool {
	there, refused := e.Convert(state, from, to)
	back, err := e.Convert(there, to, from)
	return refused != nil || err == nil && len(back) == len(state)
}

func TestConvertTakesAnyBytes(t *testing.T) {
	for _, kind := range []testkit.Kind{testkit.Dense, testkit.SlidingWindow, testkit.Hybrid} {
		e, state := sample(t, kind)
		testkit.Property(t, func(t *rapid.T) {
			from, to := rapid.SampledFrom(formats).Draw(t, "from"), rapid.SampledFrom(formats).Draw(t, "to")
			changed := testkit.Must(e.Convert(state, plainF16, from))
			for range rapid.IntRange(1, 3).Draw(t, "changes") {
				changed[rapid.IntRange(0, len(changed)-1).Draw(t, "at")] = rapid.Byte().Draw(t, "byte")
			}
			if rapid.Bool().Draw(t, "cut") {
				changed = changed[:rapid.IntRange(0, len(changed)).Draw(t, "length")]
			}
			if !survivesConversion(e, changed, from, to) {
				t.Fatal("the state converted, but not back")
			}
		})
	}
}

func FuzzConvert(f *testing.F) {
	e, state := sample(f, testkit.SlidingWindow)
	for i, format := range formats {
		f.Add(testkit.Must(e.Convert(state, plainF16, format)), uint8(i), uint8(i+1))
	}
	f.Fuzz(func(t *testing.T, state []byte, from, to uint8) {
		if !survivesConversion(e, state, formats[int(from)%len(formats)], formats[int(to)%len(formats)]) {
			t.Fatal("the state converted, but not back")
		}
	})
}

// BenchmarkConvert converts a block of the default model. Its throughput counts the block's size in f16.
func BenchmarkConvert(b *testing.B) {
	e := open(b, Config{Model: testkit.DefaultModel(b, "q8_0"), CacheDir: testkit.CacheDir(), Context: 256, Slots: 1})
	prefill(b, e, 0, prose(b, e, kvtransfer.BlockTokens))
	block := testkit.Must(e.Export(0, 0, kvtransfer.BlockTokens))
	for _, ends := range [][2]kvtransfer.Format{{plainF16, rotatedQ8}, {rotatedQ8, plainF16}, {plainF16, plainQ8}, {plainQ8, plainF16}} {
		state := testkit.Must(e.Convert(block, plainF16, ends[0]))
		b.Run(fmt.Sprint(ends), func(b *testing.B) {
			b.SetBytes(int64(len(block)))
			for b.Loop() {
				testkit.Must(e.Convert(state, ends[0], ends[1]))
			}
		})
	}
}
