package models_test

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"pgregory.net/rapid"

	"github.com/baton/baton/services/models"
	"github.com/baton/baton/services/term/progress"
	"github.com/baton/baton/services/testkit"
)

func TestLocalFilesAndFolders(t *testing.T) {
	newFakeHub(t, testkit.Files{"unused": nil})
	content := tinyGGUF(t, 1)
	dir := testkit.Files{"a:b/My Model.GGUF": content, "weights/model.safetensors": nil, "empty/notes.txt": nil}.Write(t, t.TempDir())
	for spec, name := range map[string]string{"a:b/My Model.GGUF": "My Model", "a:b": "a:b"} {
		if model := wantModel(t, filepath.Join(dir, spec), content); model.Name != name {
			t.Errorf("%s is called %q", spec, model.Name)
		}
	}
	for spec, want := range map[string]string{
		filepath.Join(dir, "missing.gguf"):              "no file or folder here",
		"models/missing.gguf":                           "no file or folder here",
		"owner/missing":                                 "check the name",
		filepath.Join(dir, "empty"):                     "neither GGUF nor safetensors",
		filepath.Join(dir, "empty/notes.txt"):           "not a GGUF model",
		filepath.Join(dir, "weights/model.safetensors"): "pass its folder",
	} {
		_, err := resolve(t, spec)
		testkit.WantError(t, err, want)
	}
}

func TestAConversionIsRebuiltWhenItIsStaleOrDamaged(t *testing.T) {
	dir := testkit.Checkpoint{}.Files().Write(t, t.TempDir())
	cacheDir := t.TempDir()
	converted := func(want bool) string {
		t.Helper()
		var output bytes.Buffer
		model := testkit.Must(models.Resolve(t.Context(), dir, cacheDir, progress.To(&output)))
		if want != (output.Len() > 0) {
			t.Errorf("it said %q", output.String())
		}
		return model.Path
	}
	converted(true)
	testkit.Check(t, os.Truncate(converted(false), 50_000))
	converted(true)
	testkit.Checkpoint{DType: "F16"}.Files().Write(t, dir)
	converted(true)
}

func TestWhatCannotBeConvertedFaithfullyIsRefused(t *testing.T) {
	const converter = "convert_hf_to_gguf.py"
	for _, c := range []struct{ file, old, with, want string }{
		{"config.json", `"llama"`, `"mistral"`, converter},
		{"config.json", `{`, `{"quantization_config": {},`, converter},
		{"config.json", `{`, `{"hidden_act": "gelu",`, converter},
		{"config.json", `{`, `{"rope_scaling": {"type": "dynamic", "factor": 2},`, converter},
		{"config.json", `"num_attention_heads": 4`, `"num_attention_heads": 0`, "sensible values"},
		{"config.json", `"intermediate_size": 128`, `"intermediate_size": 64`, "config.json implies"},
		{"config.json", `"num_hidden_layers": 2`, `"num_hidden_layers": 3`, "is a shard missing?"},
		{"config.json", `"vocab_size": 406`, `"vocab_size": 300`, "vocab_size in config.json is 300"},
		{"config.json", `{`, ``, "read config.json"},
		{"tokenizer.json", `"type": "BPE"`, `"type": "BPE", "byte_fallback": true`, converter},
		{"tokenizer.json", `"type": "BPE"`, `"type": "Unigram"`, converter},
		{"tokenizer.json", `"!":33`, `"!":null`, "two tokens the id 0"},
		{"tokenizer.json", `{1,3}`, `{1,2}`, converter},
		{"tokenizer.json", `"normalizer": null`, `"normalizer": {"type": "Lowercase"}`, converter},
		{"tokenizer_config.json", `"content": "<|im_end|>"`, `"content": "none"`, "no end token"},
		{"model.safetensors", `"F32"`, `"I32"`, converter},
		{"model.safetensors", `"F32"`, `"F16"`, "does not match its shape"},
		{"model.safetensors", `"data_offsets": [0, 2`, `"data_offsets":[0, 92`, "cut short"},
	} {
		files := testkit.Checkpoint{}.Files()
		files[c.file] = bytes.Replace(files[c.file], []byte(c.old), []byte(c.with), 1)
		_, err := resolve(t, files.Write(t, t.TempDir()))
		testkit.WantError(t, err, c.want)
	}
	_, err := resolve(t, testkit.Checkpoint{}.Files().Write(t, t.TempDir())+":q4_k_m")
	testkit.WantError(t, err, converter)
}

func TestNoDamageToAGGUFHeaderPanics(t *testing.T) {
	whole := tinyGGUF(t, 1)
	path := filepath.Join(t.TempDir(), "m.gguf")
	testkit.Check(t, os.WriteFile(path, whole, 0o600))
	file := testkit.Must(os.OpenFile(path, os.O_WRONLY, 0))
	defer func() { _ = file.Close() }()
	header := bytes.Index(whole, []byte("blk.1.ffn_down")) + 60
	testkit.Property(t, func(r *rapid.T) {
		at := rapid.IntRange(0, header).Draw(r, "at")
		testkit.Must(file.WriteAt([]byte{rapid.Byte().Draw(r, "byte")}, int64(at)))
		if _, err := models.Resolve(t.Context(), path, "", progress.Display{}); err != nil {
			testkit.WantError(t, err, path)
		}
		testkit.Must(file.WriteAt(whole[at:at+1], int64(at)))
	})
}
