package conversion

import (
	"encoding/json"
	"flag"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/baton/baton/services/models"
	"github.com/baton/baton/services/term/progress"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/engine/llamacpp"
)

var python = flag.String("python", "", "a Python with torch and transformers, to compute the reference values anew")

// reference holds the token ids and logits that transformers gives, as testdata/reference.py prints them.
type reference struct {
	Texts []struct {
		Text string
		IDs  []int32
	}
	Prompt    []int32
	TopIDs    []int     `json:"top_ids"`
	TopLogits []float64 `json:"top_logits"`
}

func TestMain(m *testing.M) {
	testkit.InstallEngine()
	m.Run()
}

func readReference(t *testing.T, name, source string) (want reference) {
	path := filepath.Join("testdata", name+".json")
	if *python != "" {
		command := exec.CommandContext(t.Context(), *python, filepath.Join("testdata", "reference.py"), source)
		command.Stderr = t.Output()
		testkit.Check(t, os.WriteFile(path, testkit.Must(command.Output()), 0o644))
	}
	testkit.Check(t, json.Unmarshal(testkit.Must(os.ReadFile(path)), &want))
	if len(want.Texts) == 0 || len(want.TopIDs) == 0 {
		t.Fatalf("%s has no values", path)
	}
	return want
}

func compare(t *testing.T, model string, want reference, tolerance float64) {
	e, err := llamacpp.Open(t.Context(), llamacpp.Config{
		Library: testkit.Library(t), Model: model, CacheDir: t.TempDir(), Context: 256, Slots: 1, GPUs: []int{},
	})
	testkit.Check(t, err)
	defer e.Close()
	for _, c := range want.Texts {
		if got := e.Vocabulary().Tokenize(c.Text); !slices.Equal(got, c.IDs) {
			t.Errorf("%q\ngot  %d\nwant %d", c.Text, got, c.IDs)
		}
	}
	logits := testkit.Must(e.Compute(t.Context(), []engine.Span{{Tokens: want.Prompt, Logits: true}}))[0]
	var worst float64
	for i, id := range want.TopIDs {
		worst = max(worst, math.Abs(float64(logits[id])-want.TopLogits[i]))
	}
	t.Logf("the top logits are off by %.4f", worst)
	best := slices.Index(logits, slices.Max(logits))
	if math.IsNaN(worst) || worst > tolerance || best != want.TopIDs[0] {
		t.Errorf("that is more than %g, or the likeliest token %d is not %d", tolerance, best, want.TopIDs[0])
	}
}

func TestDefaultModelMatchesTransformers(t *testing.T) {
	want := readReference(t, "default", models.Default)
	// With q8_0 weights, llama.cpp's CPU kernels round the activations to 8 bits too.
	// The logits are then off by 0.3 to 0.5, depending on the attention kernel.
	for quant, tolerance := range map[string]float64{"f16": 0.05, "q8_0": 0.7} {
		t.Run(quant, func(t *testing.T) { compare(t, testkit.DefaultModel(t, quant), want, tolerance) })
	}
}

func TestTinyModelsMatchTransformers(t *testing.T) {
	for name, checkpoint := range map[string]testkit.Checkpoint{
		"llama":        {DType: "BF16", Sharded: true, Config: `"rope_theta": 500.0,`},
		"llama-linear": {DType: "F16", Tied: true, Config: `"rope_scaling": {"type": "linear", "factor": 4.0},`},
		"llama-3": {Config: `"rope_parameters": {"rope_type": "llama3", "rope_theta": 2000.0, "factor": 8.0,
			"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64},`},
		"qwen2":      {Qwen2: true, DType: "BF16", Tied: true},
		"qwen2-yarn": {Qwen2: true, Config: `"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},`},
	} {
		t.Run(name, func(t *testing.T) {
			dir := checkpoint.Files().Write(t, t.TempDir())
			model, err := models.Resolve(t.Context(), dir+":f32", t.TempDir(), progress.Display{})
			testkit.Check(t, err)
			compare(t, model.Path, readReference(t, name, dir), 0.02)
		})
	}
}
