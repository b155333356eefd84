package testkit

import (
	"cmp"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/x448/float16"

	"github.com/baton/baton/services/models/gguf"
)

// Files maps relative paths to file contents.
type Files map[string][]byte

// Write puts the files in dir, and returns dir.
func (f Files) Write(t testing.TB, dir string) string {
	t.Helper()
	for name, content := range f {
		path := filepath.Join(dir, name)
		Check(t, os.MkdirAll(filepath.Dir(path), 0o755))
		Check(t, os.WriteFile(path, content, 0o644))
	}
	return dir
}

// Checkpoint describes a tiny seeded model as transformers saves one. The zero value is a Llama in F32.
type Checkpoint struct {
	Qwen2   bool
	DType   string // F32, F16 or BF16
	Tied    bool
	Sharded bool
	// Config holds extra members for config.json, each followed by a comma.
	Config string
}

// Files returns the checkpoint's files.
func (c Checkpoint) Files() Files {
	tokenizer, size := c.tokenizer()
	modelType := "llama"
	if c.Qwen2 {
		modelType = "qwen2"
	}
	files := Files{
		"tokenizer.json": tokenizer,
		"tokenizer_config.json": fmt.Appendf(nil, `{"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<|im_start|>",
			"eos_token": {"__type": "AddedToken", "content": "<|im_end|>"}, "chat_template": %q}`, ChatML),
		"config.json": fmt.Appendf(nil, `{%s "model_type": %q, "hidden_size": %d, "intermediate_size": %d, "num_hidden_layers": %d,
			"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256, "vocab_size": %d,
			"rms_norm_eps": 1e-5, "tie_word_embeddings": %t}`, c.Config, modelType, width, width, layers, size, c.Tied),
	}
	tensors := c.tensors(size)
	random := rand.New(rand.NewPCG(1, 2))
	if !c.Sharded {
		files["model.safetensors"] = c.encode(tensors, random)
		return files
	}
	weightMap := map[string]string{}
	for i, part := range [][]tensorSpec{tensors[:5], tensors[5:]} {
		name := fmt.Sprintf("model-%05d-of-00002.safetensors", i+1)
		files[name] = c.encode(part, random)
		for _, tensor := range part {
			weightMap[tensor.name] = name
		}
	}
	files["model.safetensors.index.json"] = fmt.Appendf(nil, `{"metadata": {}, "weight_map": %s}`, Must(json.Marshal(weightMap)))
	return files
}

// tensorSpec describes a tensor of normally distributed values, with spread as their standard deviation.
type tensorSpec struct {
	name         string
	mean, spread float64
	shape        []int
}

func (c Checkpoint) tensors(vocabulary int) (all []tensorSpec) {
	norm := func(name string) { all = append(all, tensorSpec{name + ".weight", 1, 0.2, []int{width}}) }
	matrix := func(name string, rows int) {
		all = append(all, tensorSpec{name + ".weight", 0, 1.5 / math.Sqrt(width), []int{rows, width}})
	}
	matrix("model.embed_tokens", vocabulary)
	norm("model.norm")
	if !c.Tied {
		matrix("lm_head", vocabulary)
	}
	for i := range layers {
		layer := fmt.Sprintf("model.layers.%d.", i)
		norm(layer + "input_layernorm")
		norm(layer + "post_attention_layernorm")
		for j, rows := range []int{width, width / 2, width / 2} {
			name := fmt.Sprintf("%sself_attn.%c_proj", layer, "qkv"[j])
			matrix(name, rows)
			if c.Qwen2 {
				all = append(all, tensorSpec{name + ".bias", 0, 0.5, []int{rows}})
			}
		}
		matrix(layer+"self_attn.o_proj", width)
		matrix(layer+"mlp.gate_proj", width)
		matrix(layer+"mlp.up_proj", width)
		matrix(layer+"mlp.down_proj", width)
	}
	return all
}

func (c Checkpoint) encode(tensors []tensorSpec, random *rand.Rand) []byte {
	le := binary.LittleEndian
	dtype := cmp.Or(c.DType, "F32")
	entries := []string{`"__metadata__": {"format": "pt"}`}
	var data []byte
	for _, t := range tensors {
		start := len(data)
		count := 1
		for _, n := range t.shape {
			count *= n
		}
		for range count {
			value := float32(t.mean + t.spread*random.NormFloat64())
			switch dtype {
			case "BF16":
				data = le.AppendUint16(data, uint16(math.Float32bits(value)>>16))
			case "F16":
				data = le.AppendUint16(data, float16.Fromfloat32(value).Bits())
			default:
				data = le.AppendUint32(data, math.Float32bits(value))
			}
		}
		entries = append(entries, fmt.Sprintf(`%q: {"dtype": %q, "shape": %s, "data_offsets": [%d, %d]}`,
			t.name, dtype, Must(json.Marshal(t.shape)), start, len(data)))
	}
	header := "{" + strings.Join(entries, ", ") + "}"
	return slices.Concat(le.AppendUint64(nil, uint64(len(header))), []byte(header), data)
}

// tokenizer returns a tokenizer.json and the model's vocabulary size. The tokenizer merges every pair of a few
// characters, so that the token ids reveal each place where the pre-tokenizer cuts a text.
func (c Checkpoint) tokenizer() (file []byte, size int) {
	alphabet := gguf.ByteAlphabet()
	ids := map[string]int{}
	for id, letter := range alphabet {
		ids[letter] = id
	}
	const merged = "123 \n'!.aesT"
	var merges [][2]string
	for _, first := range merged {
		for _, second := range merged {
			merges = append(merges, [2]string{alphabet[first], alphabet[second]})
			ids[alphabet[first]+alphabet[second]] = len(ids)
		}
	}
	digits := `\p{N}{1,3}`
	normalizer := "null"
	start := `{"SpecialToken": {"id": "<|im_start|>", "type_id": 0}},`
	if c.Qwen2 {
		digits = `\p{N}`
		normalizer = `{"type": "NFC"}`
		start = ""
	}
	words := `(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|` + digits + `| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+`
	const (
		flags = `"special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false`
		bytes = `{"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false}`
	)
	return fmt.Appendf(nil, `{"version": "1.0", "normalizer": %[1]s, "decoder": `+bytes+`,
		"added_tokens": [{"id": %[2]d, "content": "<|im_start|>", `+flags+`}, {"id": %[3]d, "content": "<|im_end|>", `+flags+`}],
		"pre_tokenizer": {"type": "Sequence", "pretokenizers": [
			{"type": "Split", "pattern": {"Regex": %[4]q}, "behavior": "Isolated", "invert": false}, `+bytes+`]},
		"post_processor": {"type": "TemplateProcessing", "single": [%[5]s {"Sequence": {"id": "A", "type_id": 0}}], "pair": [],
			"special_tokens": {"<|im_start|>": {"id": "<|im_start|>", "ids": [%[2]d], "tokens": ["<|im_start|>"]}}},
		"model": {"type": "BPE", "vocab": %[6]s, "merges": %[7]s}}`,
		normalizer, len(ids), len(ids)+1, words, start, Must(json.Marshal(ids)), Must(json.Marshal(merges))), len(ids) + 6
}
