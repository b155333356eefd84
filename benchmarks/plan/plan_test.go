package plan_test

import (
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/baton/baton/benchmarks/plan"
	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/term/progress"
	"github.com/baton/baton/services/testkit"
)

func configFor(rate float64, input, output int, o score.Objective) plan.Config {
	return plan.Config{
		Model: "llama-3.1-8b", KVType: "f16", GPUs: []string{"h100"}, TensorParallel: []int{1}, Rate: rate, Objective: o,
		Workload: workload.Spec{Input: workload.Fixed(input), Output: workload.Fixed(output), Burst: 1, Seed: 1, Requests: 250},
	}
}

func run(t *testing.T, c plan.Config) *plan.Result {
	t.Helper()
	r, err := plan.Run(t.Context(), c, progress.Display{})
	testkit.Check(t, err)
	return r
}

func write(t *testing.T, name, text string) string {
	path := filepath.Join(t.TempDir(), name)
	testkit.Check(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// DistServe reports 1.6 requests/s for each colocated GPU, and 3.3 with two prefill workers and one decode worker.
func TestItLandsNearDistServesExample(t *testing.T) {
	c := configFor(5, 512, 64, score.Objective{TTFT: 400 * time.Millisecond, TPOT: 40 * time.Millisecond})
	c.Model = "opt-13b"
	c.GPUs = []string{"a100"}
	c.Link = new(kvtransfer.Rate)
	c.Workload.Requests = 1000
	// DistServe's engine reached less of the GPU's peaks than current engines do, and its KV went over NVLink. The shares below
	// follow from the paper's figures for one role alone: 5.6 requests/s of prefill, and 10 of decode.
	c.Catalogue = write(t, "c.yaml", "gpus: {a100: {compute_share: 0.46, bandwidth_share: 0.5, host_bandwidth: 300}}")
	// The paper's colocated workers have one GPU each.
	split, colocated := goodputOf(t, c, policy.Fleet{Prefill: 2, Decode: 1}, 1, 1)/3, goodputOf(t, c, policy.Fleet{Decode: 3}, 1, 1)/3
	t.Logf("for each GPU: %.2f split, %.2f colocated", split, colocated)
	if math.Abs(colocated/1.6-1) > 0.2 || math.Abs(split/3.3-1) > 0.4 || split <= colocated {
		t.Fail()
	}
}

func TestTheFleetIsTheCheapestAndMeetsTheObjective(t *testing.T) {
	c := configFor(30, 4000, 40, score.Objective{TTFT: time.Second, Gap: 20 * time.Millisecond})
	c.GPUs = []string{"h100", "h20"}
	c.Out = t.TempDir()
	r := run(t, c)
	best := r.Fleets[0]
	splitOnH100 := best.Prefill > 0 && best.Prefiller.Name == "h100"
	if !splitOnH100 || best.Attainment < score.Target || *r.CostGain <= 1 || *r.GoodputGain <= 1 || *best.Goodput < c.Rate {
		t.Fatalf("a tight gap on long prompts wants a split:\n%s", r.Text())
	}
	testkit.WantText(t, r.Text(), "A prediction", "Split: the cheapest", "prices are examples")

	given := c
	given.PrefillGPUs = []string{best.Prefiller.Name}
	given.DecodeGPUs = []string{best.Decoder.Name}
	given.Out = ""
	oneWorkerFewer := []policy.Fleet{{Prefill: best.Prefill - 1, Decode: best.Decode}, {Prefill: best.Prefill, Decode: best.Decode - 1}}
	for _, smaller := range oneWorkerFewer {
		given.Fleet = smaller
		if given.Fleet.Decode > 0 && run(t, given).Fleets[0].Attainment >= score.Target {
			t.Errorf("%s would do too", given.Fleet)
		}
	}
	given.Fleet = policy.Fleet{Prefill: best.Prefill, Decode: best.Decode}
	given.Goodput = true
	even := *best.Goodput / *r.GoodputGain
	for _, factor := range []kvtransfer.Rate{0.7, 1.4} {
		given.Link = new(*r.BreakEven * factor)
		if goodput := run(t, given).Fleets[0].Goodput; (goodput != nil && *goodput > even) != (factor > 1) {
			t.Errorf("on %g times the break-even link of %s, it is on the wrong side of %g requests/s", factor, r.BreakEven, even)
		}
	}

	var values struct {
		Prefill, Decode struct {
			Replicas int
			GPU      struct{ Type string }
		}
	}
	testkit.Check(t, yaml.Unmarshal(testkit.Must(os.ReadFile(filepath.Join(c.Out, "values.yaml"))), &values))
	if values.Prefill.Replicas != best.Prefill || values.Decode.Replicas != best.Decode || !strings.Contains(values.Prefill.GPU.Type, "H100") {
		t.Errorf("the Helm values are %+v", values)
	}
}

func TestItSaysWhenNotToSplit(t *testing.T) {
	c := configFor(20, 64, 40, score.Objective{TTFT: time.Second, TPOT: 100 * time.Millisecond})
	testkit.WantText(t, run(t, c).Text(), "Do not split", "split: never")
	c.Rate = 500
	testkit.WantText(t, run(t, c).Text(), "TOO SHORT")
}

func TestPricesDecideBetweenGPUs(t *testing.T) {
	c := configFor(2, 500, 50, score.Objective{TTFT: time.Second})
	c.GPUs = []string{"H100", "mine"}
	c.Catalogue = write(t, "c.yaml", "\ufeffVersion: 1\r\nGPUs:\r\n  Mine: {Price: 2, TFLOPS: 900, memory: 80, bandwidth: 3000}\r\n")
	for price, want := range map[string]string{"h100=1.9": "h100", "H100=2.1": "mine"} {
		c.Prices = []string{price}
		if run(t, c).Fleets[0].Decoder.Name != want {
			t.Errorf("at %s it does not take %s", price, want)
		}
	}
}

func TestSharedPrefixesAreCached(t *testing.T) {
	c := configFor(20, 1, 1, score.Objective{TTFT: time.Second})
	c.Workload = workload.Spec{Preset: "multi-turn", Burst: 1, Requests: 600}
	c.Fleet = policy.Fleet{Prefill: 2, Decode: 2}
	for _, f := range run(t, c).Fleets {
		if f.CacheHits < 0.5 || f.CacheHits > 0.9 || f.Errors > 0 {
			t.Errorf("%d:%d has hits of %.2f, and %d errors", f.Prefill, f.Decode, f.CacheHits, f.Errors)
		}
	}
}

func TestAModelIsReadFromItsFiles(t *testing.T) {
	c := configFor(1, 100, 10, score.Objective{TTFT: time.Second})
	c.Fleet = policy.Fleet{Decode: 1}
	c.Model = write(t, "config.json", `{"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336,
		"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072, "vocab_size": 128256}`)
	fromConfig := run(t, c)
	c.Model = "llama-3.1-8b"
	if got, want := fromConfig.Fleets[0].TTFT.P50, run(t, c).Fleets[0].TTFT.P50; math.Abs(got/want-1) > 0.001 {
		t.Errorf("by its config.json the TTFT is %g, and by the catalogue %g", got, want)
	}
	c.Model = testkit.Tiny{}.Write(t)
	if shape := run(t, c).Setup.Hardware.Shape; shape.Check() != nil || shape.Active >= shape.Parameters {
		t.Errorf("a GGUF file has the shape %+v", shape)
	}
}

func TestAMixtureAndAHybridAreReadFromTheirConfigs(t *testing.T) {
	c := configFor(1, 100, 10, score.Objective{TTFT: time.Second})
	c.Fleet = policy.Fleet{Decode: 1}
	c.Workload.Requests = 20
	const common = `{"num_hidden_layers": 4, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "head_dim": 16,
		"max_position_embeddings": 4096, "vocab_size": 1000, "num_experts": 8, "num_experts_per_tok": 2, `
	for layers, want := range map[string][2]float64{
		`"sliding_window": 10, "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "full_attention"]}`: {2, 5120},
		`"full_attention_interval": 4, "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}`:     {1, 1536},
	} {
		c.Model = write(t, "config.json", common+layers)
		s := run(t, c).Setup.Hardware.Shape
		if s.KVLayers != want[0] || s.StateBytes != want[1] || s.ActiveExperts != 2 || s.ExpertParameters != 4*8*3*64*128 {
			t.Errorf("with %s the shape is %+v", layers, s)
		}
	}
}

func TestBadConfigsAreExplained(t *testing.T) {
	catalogue := func(text string) func(*plan.Config) {
		return func(c *plan.Config) { c.Catalogue = write(t, "c.yaml", text) }
	}
	for want, change := range map[string]func(*plan.Config){
		"p90 TTFT is": func(c *plan.Config) { c.Objective.TTFT = time.Millisecond },
		"one GPU type": func(c *plan.Config) {
			c.GPUs = nil
			c.Fleet = policy.Fleet{Decode: 1}
		},
		"leave one out": func(c *plan.Config) {
			c.GPUCount = 8
			c.Fleet = policy.Fleet{Decode: 1}
		},
		"needs one --gpu-type": func(c *plan.Config) {
			c.GPUCount = 8
			c.GPUs = []string{"h100", "h200"}
		},
		"a worker needs 2 GPUs": func(c *plan.Config) {
			c.GPUCount = 1
			c.Model = "llama-3.1-70b"
			c.TensorParallel = nil
		},
		"give more --requests":            func(c *plan.Config) { c.GPUCount = 2 },
		"--uncertainty":                   func(c *plan.Config) { c.Uncertainty = 15 },
		"a mixture needs":                 catalogue("models:\n  llama-3.1-8b: {experts: 2}"),
		"give --rate":                     func(c *plan.Config) { c.Rate = 0 },
		"no GPU \"h1000\"":                func(c *plan.Config) { c.GPUs = []string{"h1000"} },
		"raise --tensor-parallel":         func(c *plan.Config) { c.Model = "llama-3.1-70b" },
		"--max-input-tokens":              func(c *plan.Config) { c.Workload.Input = workload.Fixed(200_000) },
		"NAME=PRICE":                      func(c *plan.Config) { c.Prices = []string{"h100=2", "5"} },
		"needs an objective":              func(c *plan.Config) { c.Objective = score.Objective{} },
		"takes the place of":              func(c *plan.Config) { c.Profile = "profile.json" },
		"line 3: price is \"2,50\"":       catalogue("gpus:\n  h100:\n    price: 2,50\n"),
		"line 1: \"50\" has no value":     catalogue("gpus: {h100: {price: 2,50}}"),
		"line 2: \"prize\" is none of":    catalogue("gpus:\n  h100: {prize: 2}"),
		"line 1: this Baton reads":        catalogue("version: 2"),
		"line 2: \"new\" needs price":     catalogue("gpus:\n  new: {price: 2}"),
		"line 3: \"h100\" is set twice":   catalogue("gpus:\n  h100: {price: 2}\n  H100: {price: 3}"),
		"line 2: \"m\": it needs":         catalogue("models:\n  m: {layers: 2}"),
		"line 2: a second document begin": catalogue("gpus:\n---\nmodels:"),
	} {
		c := configFor(1, 100, 10, score.Objective{TTFT: time.Second})
		c.Workload.Requests = 20
		change(&c)
		_, err := plan.Run(t.Context(), c, progress.Display{})
		testkit.WantError(t, err, want)
	}
}
