package llamacpp

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/hybridgroup/yzma/pkg/llama"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers/engine"
)

func TestBadSettingsAreRefused(t *testing.T) {
	model := testkit.Tiny{}.Write(t)
	for want, c := range map[string]Config{
		"f16 or q8_0":          {KVType: "q4_0"},
		"layer, row or tensor": {GPUSplitMode: "column"},
		"slots must be":        {Slots: 256},
		"context must be":      {Context: 10},
		"multiple of 64":       {Batch: 100},
		"threads must be":      {Threads: -1},
		"cannot be negative":   {GPULayers: -1},
		"share of memory":      {HostShare: 2},
		"one above 0":          {TensorSplit: []float32{0, 0}},
		"there is no GPU 99":   {GPUs: []int{99}},
	} {
		c.Model = model
		_, err := tryOpen(t, c)
		testkit.WantError(t, err, want)
	}
}

func TestExtremeSettingsWork(t *testing.T) {
	for _, c := range []Config{{Context: 64, Slots: 1, Batch: 2048}, {Slots: maxSlots, Batch: 64}, {Context: 65, Threads: 2}} {
		for _, kind := range testkit.Kinds() {
			c.Model = testkit.Tiny{Kind: kind}.Write(t)
			e := open(t, c)
			capacity := e.Info().Capacity
			slot := int(capacity.GetSlots()) - 1
			prefill(t, e, slot, testkit.Prompt(1, int(capacity.GetContextTokens())-1))
			if len(step(t, e, slot, 1)) != testkit.VocabularySize {
				t.Errorf("%s with %+v gives no logits at the end of its context", kind, c)
			}
		}
	}
}

func TestBrokenModelsAreRefused(t *testing.T) {
	whole := testkit.Must(os.ReadFile(testkit.Tiny{}.Write(t)))
	replaced := func(old, with string) []byte { return bytes.ReplaceAll(whole, []byte(old), []byte(with)) }
	for want, content := range map[string][]byte{
		"not a GGUF model":     []byte("<html>Not found</html>"),
		"cut short":            whole[:len(whole)-1000],
		"blk.1.attn_q.weight":  replaced("blk.1.attn_q", "blk.1.attn_x"),
		"architecture unknown": replaced("llama", "llamb"),
		"no context length":    replaced("context_length", "context_lengtx"),
	} {
		path := filepath.Join(t.TempDir(), "broken.gguf")
		check(t, os.WriteFile(path, content, 0o600))
		_, err := tryOpen(t, Config{Model: path})
		testkit.WantError(t, err, path, want)
		if strings.Contains(err.Error(), "--gpu-layers") {
			t.Errorf("a broken file is blamed on memory: %v", err)
		}
	}
}

func TestASettingThatCannotWorkIsNotBlamedOnMemory(t *testing.T) {
	_, err := tryOpen(t, Config{Model: testkit.Tiny{HeadSize: 80}.Write(t), KVType: kvQ8})
	testkit.WantError(t, err, "does not divide", "change the KV type")
}

func TestAPrefillEngineRefusesMoreLogitsThanItReserved(t *testing.T) {
	e := open(t, Config{Model: testkit.Tiny{}.Write(t), Prefill: true, Slots: 2})
	_, err := e.Compute(t.Context(), []engine.Span{draftSpan(e, testkit.Prompt(1, 4))})
	testkit.WantError(t, err, "at most 3 tokens")
}

func TestFingerprintNamesWhatDiffers(t *testing.T) {
	usual := open(t, Config{Model: testkit.Tiny{}.Write(t)}).Info().Fingerprint
	for field, c := range map[string]Config{
		"in weights":   {Model: testkit.Tiny{Seed: 1}.Write(t)},
		"in tokenizer": {Model: testkit.Tiny{Splitter: "qwen2"}.Write(t)},
		"in rope":      {Model: testkit.Tiny{RoPEBase: 5e5}.Write(t)},
	} {
		testkit.WantError(t, kvtransfer.Compatible(usual, open(t, c).Info().Fingerprint), field)
	}
	alike := open(t, Config{Model: testkit.Tiny{Template: "{{ messages }}"}.Write(t), Prefill: true, Context: 64, Slots: 1, Threads: 2})
	check(t, kvtransfer.Compatible(usual, alike.Info().Fingerprint))

	quantized := Config{Model: testkit.Tiny{}.Write(t), KVType: "q8_0"}
	rotated := open(t, quantized).Info().Fingerprint
	check(t, kvtransfer.Compatible(usual, rotated))
	t.Setenv("LLAMA_ATTN_ROT_DISABLE", "1")
	plain := open(t, quantized).Info().Fingerprint
	check(t, kvtransfer.Compatible(rotated, plain))
	plain.KvConvertible = false
	testkit.WantError(t, kvtransfer.Compatible(rotated, plain), "in kv_rotation")
	testkit.WantError(t, kvtransfer.Compatible(usual, plain), "in kv_type")
}

func TestShardedModelPairsWithTheWholeOne(t *testing.T) {
	model := testkit.Tiny{}.Write(t)
	dir := t.TempDir()
	testkit.Tiny{}.WriteShards(t, dir, 8)
	shards := testkit.Must(filepath.Glob(filepath.Join(dir, "*.gguf")))
	if len(shards) < 3 {
		t.Fatalf("the shards are %q", shards)
	}
	whole, sharded := open(t, Config{Model: model}), open(t, Config{Model: shards[1]})
	check(t, kvtransfer.Compatible(whole.Info().Fingerprint, sharded.Info().Fingerprint))
	wantClose(t, "shards", step(t, sharded, 0, 1), step(t, whole, 0, 1), 0)

	check(t, os.Remove(shards[2]))
	_, err := tryOpen(t, Config{Model: shards[0]})
	testkit.WantError(t, err, filepath.Base(shards[2]))
}

func TestQuantizedWeightsServe(t *testing.T) {
	model := testkit.Tiny{}.Write(t)
	var digests []string
	check(t, load(testkit.Library(t)))
	for quant, fileType := range map[string]llama.Ftype{
		"BF16": llama.FtypeMostlyBF16, "Q8_0": llama.FtypeMostlyQ8_0, "Q5_1": llama.FtypeMostlyQ5_1,
		"Q4_0": llama.FtypeMostlyQ4_0, "IQ4_NL": llama.FtypeMostlyIQ4_NL, "Q4_K_M": llama.FtypeMostlyQ4_K_M,
	} {
		c := Config{Model: filepath.Join(t.TempDir(), quant+".gguf")}
		params := llama.ModelQuantizeDefaultParams()
		params.Ftype = fileType
		params.NThread = 1
		if llama.ModelQuantize(model, c.Model, &params) != 0 {
			t.Fatalf("cannot quantize to %s%s", quant, engineLog.take())
		}
		from, to := open(t, c), open(t, c)
		prefill(t, from, 0, testkit.Prompt(1, 100))
		handOff(t, from, 0, to, 0, nil)
		wantClose(t, quant, step(t, to, 0, 1), step(t, from, 0, 1), 0)
		if digest := from.Info().Fingerprint.GetWeights(); slices.Contains(digests, digest) {
			t.Errorf("%s has the digest of another quantization", quant)
		} else {
			digests = append(digests, digest)
		}
	}
}
