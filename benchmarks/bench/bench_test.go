package bench_test

import (
	"context"
	"encoding/csv"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/baton/baton/benchmarks/bench"
	"github.com/baton/baton/benchmarks/internal/scripted"
	"github.com/baton/baton/benchmarks/load"
	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/services/telemetry/stats"
	"github.com/baton/baton/services/term/progress"
	"github.com/baton/baton/services/testkit"
)

const ms = time.Millisecond

func defaultConfig() bench.Config {
	schedule := load.Schedule{SearchRuns: 2, Objectives: []score.Objective{{TTFT: time.Hour}}, TimeoutSeconds: testkit.Patience.Seconds()}
	return bench.Config{Tolerance: 0.05, Schedule: schedule}
}

func serve(t *testing.T, script scripted.Script) *scripted.Server {
	server := scripted.Start(script)
	t.Cleanup(server.Close)
	return server
}

func run(ctx context.Context, server *scripted.Server, c bench.Config, requests int) (*bench.Result, error) {
	b, err := bench.New(c, workload.Spec{Input: workload.Fixed(20), Output: workload.Fixed(9), Requests: requests})
	if err != nil {
		return nil, err
	}
	target := testkit.Must(load.OpenAI(ctx, server.Base(), "", load.RequestOptions{API: load.Auto}))
	defer target.Close()
	return b.Run(ctx, target, progress.Display{})
}

func TestTTFTWaitsForATokenAndTokensAreCountedFromUsage(t *testing.T) {
	server := serve(t, scripted.Script{TTFT: 30 * ms, Gap: 10 * ms, TokensInChunk: 3})
	r := testkit.Must(run(t.Context(), server, defaultConfig(), 3))
	for i, request := range server.Requests() {
		s := r.Runs[0].Samples[i]
		tooEarly := s.TTFT < stats.Milliseconds(request.Sent[0]) || s.Total < stats.Milliseconds(request.Sent[2])
		if tooEarly || s.Input != 7 || s.Output != 9 || s.Chunks != 3 {
			t.Errorf("chunks went out at %s, and the sample is %+v", request.Sent, s)
		}
		if rest := s.Total - s.TTFT - 8*s.TPOT; rest < -0.01 || rest > 0.01 || s.WorstGap < 4*s.TPOT-0.01 {
			t.Errorf("TPOT is not for each token, or the gap not for each chunk: %+v", s)
		}
	}
	testkit.WantText(t, r.Text(), "3 of 3 answers had chunks of several tokens", "ITL", "TPOT")
}

func TestAnOpenLoopCountsFromTheScheduledArrival(t *testing.T) {
	c := defaultConfig()
	c.Rates = []float64{1000}
	c.Concurrency = 1
	r := testkit.Must(run(t.Context(), serve(t, scripted.Script{TTFT: 20 * ms}), c, 5))
	for i, s := range r.Runs[0].Samples {
		if s.Scheduled < float64(i)-0.01 || s.Scheduled > float64(i)+0.01 || s.Scheduled+s.TTFT < float64(20*(i+1)) {
			t.Errorf("request %d was held up, but has %+v", i, s)
		}
	}
}

func TestItSaysWhenTheGeneratorFellBehind(t *testing.T) {
	for name, c := range map[string]struct {
		sample score.Sample
		warns  bool
	}{
		"beside the TTFT":       {score.Sample{Late: 50, TTFT: 60}, true},
		"beside the gaps alone": {score.Sample{Late: 11, TTFT: 270, Chunks: 2, WorstGap: 37}, true},
		"small beside both":     {score.Sample{Late: 11, TTFT: 270, Chunks: 2, WorstGap: 200}, false},
		"without gaps":          {score.Sample{Late: 11, TTFT: 270, Chunks: 1}, false},
		"negligible":            {score.Sample{Late: 4, TTFT: 5, Chunks: 2, WorstGap: 1}, false},
	} {
		warnings := load.Warnings(score.Run{Summary: score.Summarize([]score.Sample{c.sample}, score.Objective{})})
		if strings.Contains(strings.Join(warnings, ""), "the generator fell behind") != c.warns {
			t.Errorf("for a delay that is %s, the warnings are %q", name, warnings)
		}
	}
}

func TestRefusalsAreMissesAndTheirTextStaysText(t *testing.T) {
	c := defaultConfig()
	c.Out = t.TempDir()
	r := testkit.Must(run(t.Context(), serve(t, scripted.Script{RefuseEvery: 4}), c, 8))
	testkit.Check(t, r.Save())
	if r.Attainment != 0.75 || r.Errors != 2 {
		t.Errorf("attainment is %g, with %d errors", r.Attainment, r.Errors)
	}
	file := func(name string) string { return string(testkit.Must(os.ReadFile(filepath.Join(c.Out, name)))) }
	page := file("report.html")
	if strings.Contains(page, "<b>") || strings.Contains(page, `src="http`) || !strings.Contains(page, "data:image/svg") {
		t.Error("the page is not safe and self-contained")
	}
	rows := testkit.Must(csv.NewReader(strings.NewReader(file("requests.csv"))).ReadAll())
	if met := slices.Index(rows[0], "met"); len(rows) != 9 || rows[4][met] != "false" || rows[4][slices.Index(rows[0], "ttft_ms")] != "" {
		t.Errorf("the table is %q", rows)
	}
	_, err := run(t.Context(), serve(t, scripted.Script{RefuseEvery: 1}), defaultConfig(), 2)
	testkit.WantError(t, err, "every request failed", "429")
}

func TestCachesStayColdUnlessAsked(t *testing.T) {
	distinct := func(server *scripted.Server) int {
		seen := map[string]bool{}
		for _, request := range server.Requests() {
			seen[string(request.Prompt)+string(request.Messages)] = true
		}
		return len(seen)
	}
	for _, server := range []*scripted.Server{serve(t, scripted.Script{}), serve(t, scripted.Script{ChatOnly: true})} {
		c := defaultConfig()
		c.Warmup = 1
		c.Rates = []float64{500, 1000}
		testkit.Must(run(t.Context(), server, c, 3))
		if distinct(server) != 7 {
			t.Error("cold runs repeat a prompt")
		}
		c.WarmCache = true
		testkit.Must(run(t.Context(), server, c, 3))
		if distinct(server) != 4 {
			t.Error("warm runs do not repeat their prompts")
		}
	}
}

// The stored result is of version 1, and must stay readable.
func TestARegressionAgainstTheBaselineIsAnError(t *testing.T) {
	baseline := func(ttft string) bench.Config {
		c := defaultConfig()
		c.Baseline = filepath.Join(t.TempDir(), "old.json")
		sample := `{"ttft_ms": ` + ttft + `, "total_ms": 1e7, "tpot_ms": 1e6, "worst_gap_ms": 1e6, "output_tokens": 9, "chunks": 9}`
		testkit.Check(t, os.WriteFile(c.Baseline, []byte("\ufeff"+`{"format": "baton-bench", "version": 1,
			"setup": {"objectives": ["ttft=1h"], "workload": {"input_tokens": "20"}, "target": {}},
			"runs": [{"concurrency": 1, "samples": [`+strings.Repeat(sample+",", 7)+sample+`]}]}`), 0o600))
		return c
	}
	server := serve(t, scripted.Script{TTFT: 10 * ms})
	r, err := run(t.Context(), server, baseline("1"), 8)
	if !errors.Is(err, bench.ErrRegression) || r.Changes[0].Verdict != "worse" || !r.Changes[0].Difference.Above(8) {
		t.Errorf("%v:\n%s", err, r.Text())
	}
	c := baseline("1e6")
	c.Out = t.TempDir()
	r = testkit.Must(run(t.Context(), server, c, 8))
	testkit.WantText(t, r.Text(), "better", "another workload")

	c.Rates = []float64{500, 1000}
	_, err = run(t.Context(), server, c, 8)
	testkit.WantError(t, err, "nothing could be compared")

	c.Baseline = c.Out
	testkit.Check(t, r.Save())
	testkit.Must(bench.New(c, workload.Spec{}))
	for content, want := range map[string]string{
		"{\n,": "line 2",
		"{}":   "no baton-bench file",
		`{"format": "baton-bench", "version": 2}`: "upgrade",
		`{"format": "baton-bench", "version": 1}`: "lacks",
	} {
		testkit.Check(t, os.WriteFile(filepath.Join(c.Out, "result.json"), []byte(content), 0o600))
		_, err := bench.New(c, workload.Spec{})
		testkit.WantError(t, err, "--baseline", want)
	}
}

func TestAnInterruptedRunKeepsTheCompletedRequests(t *testing.T) {
	server := serve(t, scripted.Script{TTFT: ms})
	seen := 0
	ctx, interrupt := context.WithCancel(t.Context())
	results := make(chan *bench.Result, 1)
	go func() {
		r, _ := run(ctx, server, defaultConfig(), 100_000)
		results <- r
	}()
	testkit.Eventually(t, "three have come", func() bool {
		seen += len(server.Requests())
		return seen >= 3
	})
	interrupt()
	r := testkit.Receive(t, "the result", results)
	testkit.WantText(t, r.Text(), "interrupted")
	if r.Requests < 2 || r.Errors > 0 {
		t.Errorf("it has %d requests and %d errors", r.Requests, r.Errors)
	}
}

func TestEachConversationSendsACacheKeyOfItsOwn(t *testing.T) {
	const conversation = `{"requests": [{"t": 0, "in": 9, "out": 1}, {"t": 0, "in": 9, "out": 1}]}`
	trace := filepath.Join(t.TempDir(), "trace.jsonl")
	testkit.Check(t, os.WriteFile(trace, []byte(conversation+conversation), 0o600))
	server := serve(t, scripted.Script{})
	target := testkit.Must(load.OpenAI(t.Context(), server.Base(), "", load.RequestOptions{API: load.Completions}))
	defer target.Close()
	testkit.Must(testkit.Must(bench.New(defaultConfig(), workload.Spec{Trace: trace})).Run(t.Context(), target, progress.Display{}))
	if got := server.Requests(); got[0].CacheKey != got[1].CacheKey || got[1].CacheKey == got[2].CacheKey {
		t.Errorf("the requests are %+v", got)
	}
}
