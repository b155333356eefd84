package e2e

import (
	"encoding/json"
	"fmt"
	"math"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/baton/baton/services/testkit"
)

type percentiles struct{ P50, Max float64 }

// printed runs a command with --json, and decodes its output.
func printed[T any](t *testing.T, args ...string) (result T) {
	t.Helper()
	b := start(t, append(args, "--json")...)
	b.wantExit(0)
	check(t, json.Unmarshal([]byte(b.stdout.String()), &result))
	return result
}

func TestBenchLoadsHTTPAndGRPCAndPlanReadsItsProfile(t *testing.T) {
	b, s := up(t, "--engine=sim", "--sim-token-bytes=64", "--split=always", "--kv-link=10Gbit")
	out := t.TempDir()
	for _, url := range []string{s.url, "grpc://" + b.await(`gRPC at (\S+)\n`)} {
		got := printed[struct {
			Errors     int
			Simulated  bool
			Tokens     int                    `json:"output_tokens"`
			SplitShare float64                `json:"split_share"`
			TTFT       percentiles            `json:"ttft_ms"`
			Stages     map[string]percentiles `json:"stages_ms"`
		}](t, "bench", "--url", url, "--input-tokens=513", "--output-tokens=3", "--requests=4", "--concurrency=2", "--out", out)
		// 512 tokens of this model are 64 MiB, which take 54 ms on the link.
		if got.Errors > 0 || !got.Simulated || got.Tokens != 12 || got.SplitShare != 1 || got.TTFT.P50 < 53 || got.Stages["prefill"].P50 <= 0 {
			t.Errorf("%s: %+v", url, got)
		}
	}
	plan := start(t, "plan", "--profile", out, "--rate=5", "--requests=200").wantExit(0)
	testkit.WantText(t, plan, "A prediction", "profile is of simulated workers", "replicas:")

	prompt := testkit.Must(json.Marshal(slices.Repeat([]int{65}, 3000)))
	record := fetch[struct {
		Baton struct {
			Stages map[string]float64 `json:"stages_ms"`
			Import float64            `json:"import_ms"`
			Decode float64            `json:"decode_ms"`
			Total  float64            `json:"total_ms"`
		}
	}](s, http.MethodPost, "/v1/completions", `{"prompt": `+string(prompt)+`, "max_tokens": 8, "ignore_eos": true}`).Baton
	sum := record.Decode
	for _, ms := range record.Stages {
		sum += ms
	}
	if math.Abs(sum-record.Total) > 0.002 || record.Decode <= 0 || record.Import <= 0 || record.Import > record.Stages["transfer"] {
		t.Errorf("the times do not add up: %+v", record)
	}
}

func TestCompareRunsAnExperimentFileOnLocalProcesses(t *testing.T) {
	dir := t.TempDir()
	file := filepath.Join(dir, "experiment.yaml")
	// The file is as an editor on Windows saves it.
	experiment := "\ufeffEngine: sim\r\nsim_profile: instant\r\nchunks: [64]\r\nswitch: [\"tensor-split=1,1\"]\r\n" +
		"rate: 200\r\nrequests: 5\r\nrepeats: 1\r\nout: " + dir + "\r\n"
	check(t, os.WriteFile(file, []byte(experiment), 0o600))
	result := printed[struct {
		Settings []struct {
			Findings []struct {
				Figures []string
				Arms    []struct {
					Arm    string
					Values []struct{ Value float64 }
				}
			}
		}
	}](t, "compare", "--config", file)
	finding := result.Settings[0].Findings[0]
	for i, want := range []float64{100, 0, 0} {
		arm := finding.Arms[i]
		value := func(figure string) float64 { return arm.Values[slices.Index(finding.Figures, figure)].Value }
		if value("split (%)") != want || value("cache hits (%)") != 0 {
			t.Errorf("%q are %+v", finding.Figures, arm)
		}
	}
	testkit.WantText(t, start(t, "compare", "--config", file).wantExit(0),
		"(simulated)", "Verdict: one repeat cannot decide between split and chunked/64", "split tensor-split=1,1", "4 runs were measured earlier")
	plan := start(t, "plan", "--profile", dir, "--rate=5", "--fleet=1:1", "--requests=100").wantExit(0)
	testkit.WantText(t, plan, "1:1 meets the objective")
}

func TestCompareChecksAPlanOnWorkersOfItsSizesAndSpeeds(t *testing.T) {
	out := t.TempDir()
	type fleet struct {
		Decode int `json:"decode_workers"`
		Ranges struct {
			TTFT struct{ Low float64 } `json:"ttft_p90_ms"`
		}
	}
	predicted := printed[struct{ Fleets []fleet }](t, "plan", "--model=llama-3.1-70b", "--weight-bits=8", "--gpu-type=h100", "--fleet=1:1",
		"--prefill-tensor-parallel=2", "--decode-tensor-parallel=4", "--split=always", "--input-tokens=1000", "--output-tokens=2",
		"--rate=20", "--requests=3", "--ttft=1m", "--out", out).Fleets
	result := printed[struct {
		Settings []struct {
			Arms     []struct{ Ran string }
			Findings []struct {
				Arms []struct{ Values []struct{ Value float64 } }
			}
		}
	}](t, "compare", "--config", filepath.Join(out, "compare.yaml")).Settings[0]
	testkit.WantText(t, result.Arms[0].Ran,
		"1 prefill worker: simulated h100×2 (llama-3.1-70b)", "1 decode worker: simulated h100×4 (llama-3.1-70b)")
	testkit.WantText(t, result.Arms[1].Ran, fmt.Sprint(predicted[1].Decode, " decode worker"), "(llama-3.1-70b)")
	// A busy machine can only add to a simulated time, and the default profile would take a fifth of this one.
	if ttft := result.Findings[0].Arms[0].Values[1].Value; ttft < predicted[0].Ranges.TTFT.Low/2 {
		t.Errorf("the p90 TTFT is %g ms, and was predicted to be at least %g", ttft, predicted[0].Ranges.TTFT.Low)
	}
}

func TestCompareGivesColocatedArmsEqualGPUsAndMeasuresAChangedProfileAgain(t *testing.T) {
	out := t.TempDir()
	profile := filepath.Join(out, "own.yaml")
	for _, model := range []string{"first", "second"} {
		check(t, os.WriteFile(profile, []byte("version: 1\nbase: instant\nprefill: {gpus: 2}\nmodel: "+model), 0o600))
		said := start(t, "compare", "--engine=sim", "--sim-profile", profile, "--arms=split,unchunked",
			"--repeats=1", "--requests=1", "--out", out)
		testkit.WantText(t, said.wantExit(0), "3 decode workers: simulated own ("+model+")")
	}
}

func TestAKilledComparisonLeavesNoServer(t *testing.T) {
	b := start(t, "compare", "--engine=sim", "--sim-token-bytes=64", "--rate=0.01", "--out", t.TempDir())
	b.await(`(Repeat 1 of 3)`)
	check(t, b.Process.Kill())
	testkit.Eventually(t, "no process is left", func() bool { return len(running(t)) == 0 })
}

func TestBenchCompareAndPlanReplayAFolderOfConversations(t *testing.T) {
	const conversation = `{"block_size": 64, "hash_id_scope": "local", "requests": [
		{"t": 0, "in": 130, "out": 2, "hash_ids": [1, 2]},
		{"t": 1, "type": "subagent", "requests": [{"t": 0, "in": 70, "out": 2, "hash_ids": [9]}]},
		{"t": 3, "in": 200, "out": 2, "hash_ids": [1, 2, 3]}]}`
	dir := t.TempDir()
	for _, name := range []string{"a.json", "b.json"} {
		check(t, os.WriteFile(filepath.Join(dir, name), []byte(conversation), 0o600))
	}
	replay := []string{"--trace", dir, "--speed=100", "--rate=100"}
	_, s := up(t, "--engine=sim", "--sim-token-bytes=64", "--prefill=0")
	got := printed[struct {
		Requests, Errors int
		CacheHits        float64 `json:"cache_hits"`
	}](t, append([]string{"bench", "--url", s.url}, replay...)...)
	if got.Requests != 6 || got.Errors > 0 || got.CacheHits < 0.3 || got.CacheHits > 0.35 {
		t.Errorf("want hits for 128 of each conversation's 400 tokens, in %+v", got)
	}
	arms := []string{"compare", "--engine=sim", "--sim-profile=instant", "--arms=split,unchunked", "--repeats=1", "--out", t.TempDir()}
	testkit.WantText(t, start(t, append(arms, replay...)...).wantExit(0), "6 turns in 2 conversations", "Verdict")
	plan := start(t, "plan", "--trace", dir, "--rate=1", "--gpu-type=h100", "--fleet=1:1").wantExit(0)
	testkit.WantText(t, plan, "a simulation of 120 requests", "1:1 meets the objective")
}
