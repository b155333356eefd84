package compare

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/baton/baton/benchmarks/internal/report"
	"github.com/baton/baton/benchmarks/internal/scripted"
	"github.com/baton/baton/benchmarks/load"
	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/term/progress"
	"github.com/baton/baton/services/testkit"
)

func experiment(t *testing.T) Config {
	return Config{
		Schedule: load.Schedule{
			Rates: []float64{1000}, SearchRuns: 2, Objectives: []score.Objective{{TTFT: time.Minute}}, TimeoutSeconds: testkit.Patience.Seconds(),
		},
		RequestOptions: load.RequestOptions{API: load.Auto}, Workload: workload.Spec{Requests: 4}, Outputs: []workload.Lengths{workload.Fixed(2)},
		Fleets: []policy.Fleet{{Prefill: 1, Decode: 1}}, Repeats: 2, Out: t.TempDir(),
	}
}

func TestAnExperimentGoesOnWhereItStopped(t *testing.T) {
	a, b := scripted.Start(scripted.Script{}), scripted.Start(scripted.Script{RefuseEvery: 1})
	defer a.Close()
	defer b.Close()
	c := experiment(t)
	c.Servers = []string{"+ours=" + b.URL, "theirs=" + strings.Replace(a.URL, "//", "//user:secret@", 1)}
	run := func(want int) *Result {
		t.Helper()
		r := testkit.Must(Run(t.Context(), c, progress.Display{}))
		if sent := len(a.Requests()); sent != want {
			t.Errorf("%d requests were sent, want %d", sent, want)
		}
		return r
	}
	testkit.WantText(t, run(8).Text(), "Verdict: +ours loses to theirs in attainment: 0 against 100", "is not checked", "served by "+a.URL)
	c.Objectives[0].TTFT = time.Hour
	testkit.WantText(t, run(0).Text(), "4 runs were measured earlier")
	c.Repeats = 3
	c.Inputs = []workload.Lengths{workload.Fixed(512), workload.Fixed(9)}
	run(4 + 12)

	for name, want := range map[string]string{
		"summary.csv": "'+ours", "runs.csv": "ttft_p90_ms", "requests.csv": "429",
		"sweep-input_lengths.svg": "<svg", "report.html": "Verdict", "result.json": `"loses"`,
	} {
		content := string(testkit.Must(os.ReadFile(filepath.Join(c.Out, name))))
		testkit.WantText(t, content, want)
		if strings.Contains(content, "secret") {
			t.Errorf("%s holds a password", name)
		}
	}
	damaged := testkit.Must(filepath.Glob(filepath.Join(c.Out, runsFolder, "*.json")))[0]
	testkit.Check(t, os.WriteFile(damaged, []byte("{"), 0o600))
	_, err := Run(t.Context(), c, progress.Display{})
	testkit.WantError(t, err, filepath.Base(damaged), "delete the file")
}

func TestTheVerdictTakesAFamilysBestAndNeedsAClearDifference(t *testing.T) {
	attaining := func(name string, shares ...float64) *arm {
		a := &arm{Name: name}
		for _, share := range shares {
			a.runs = append(a.runs, []score.Run{{Rate: 1, Summary: score.Summary{Attainment: share}}})
		}
		return a
	}
	f := newFinding("", loadMetrics(1), []*arm{
		attaining("split", 0.5, 0.6, 0.7), attaining("chunked/64", 0.1, 0.1, 0.1), attaining("chunked/256", 0.6, 0.71, 0.8),
		attaining("unchunked", 0.3, 0.41, 0.5), attaining("noisy", 0.1, 0.9, 0.4),
	}).withVerdicts()
	var got []string
	for _, v := range f.Verdicts {
		got = append(got, v.Outcome+" "+v.Rival)
	}
	if !slices.Equal(got, []string{"loses chunked/256", "wins unchunked", "unclear noisy"}) {
		t.Errorf("the verdicts are %q", got)
	}
}

func TestArmsHaveEqualHardwareAndDifferInOneThing(t *testing.T) {
	c := experiment(t)
	c.Arms = []string{"split", "chunked", "unchunked"}
	c.Chunks = []string{"64"}
	c.Switches = []string{"--kv-type=q8_0"}
	var got []string
	for _, a := range testkit.Must(armsFor(c, Setting{Fleet: policy.Fleet{Prefill: 2, Decode: 1}, Link: kvtransfer.Rate(125e6)})) {
		got = append(got, strings.Join(a.Flags, " "))
	}
	const split = "--prefill=2 --decode=1 --split=always --roles=fixed --kv-link=1Gbit"
	want := []string{split, "--prefill=0 --decode=3 --chunk=64", "--prefill=0 --decode=3 --chunk=off", split + " --kv-type=q8_0"}
	if !slices.Equal(got, want) {
		t.Errorf("the arms are %q", got)
	}
	for want, change := range map[string]func(*Config){
		"needs two arms": func(c *Config) {
			c.Arms = c.Arms[:1]
			c.Switches = nil
		},
		"--arms takes": func(c *Config) { c.Arms = []string{"fast"} },
		"{port}":       func(c *Config) { c.Commands = []string{"other=server --port 80"} },
		"NAME=URL":     func(c *Config) { c.Servers = []string{"http://127.0.0.1:1"} },
		"names no":     func(c *Config) { c.Keys = []string{"other=key"} },
		"only local arms": func(c *Config) {
			c.Servers = []string{"a=http://127.0.0.1:1"}
			c.Fleets = slices.Repeat(c.Fleets, 2)
		},
		"prefill worker": func(c *Config) { c.Fleets = []policy.Fleet{{Decode: 2}} },
	} {
		changed := c
		change(&changed)
		testkit.WantError(t, Check(changed), want)
	}
}

func TestGoodputsThatAreOnlyBoundedDecideOnlyIfTheyLieApart(t *testing.T) {
	passingUpTo := func(name string, passed, tried int) *arm {
		var runs []score.Run
		for rate := 1; rate <= tried; rate++ {
			runs = append(runs, score.Run{Rate: float64(rate), Samples: []score.Sample{{TTFT: float64(1e9 * max(0, rate-passed))}}})
		}
		return &arm{Name: name, runs: [][]score.Run{runs, runs}}
	}
	c := experiment(t)
	c.Search = true
	arms := []*arm{passingUpTo("ours", 3, 4), passingUpTo("open above", 2, 2), passingUpTo("never", 0, 2)}
	verdicts := findingsAt(c, &point{arms: arms})[0].Verdicts
	if verdicts[0].Outcome != unclear || verdicts[1].Outcome != wins {
		t.Errorf("the verdicts are %+v", verdicts)
	}
}

// measured returns an arm with one run at 2 requests/s in each repeat. A repeat has an attainment, and a TTFT that is all prefill.
func measured(name string, repeats ...[2]float64) *arm {
	a := &arm{Name: name}
	for _, repeat := range repeats {
		samples := []score.Sample{{TTFT: repeat[1], Stages: &batonv1.Stages{Prefill: &repeat[1]}}}
		run := score.Run{Rate: 2, Summary: score.Summarize(samples, score.Objective{}), Samples: samples}
		run.Attainment = repeat[0]
		a.runs = append(a.runs, []score.Run{run})
	}
	return a
}

func resultOf(t *testing.T, arms ...*arm) *Result {
	c := experiment(t)
	c.Rates = []float64{2}
	return newResult(c, []*point{{source: testkit.Must(workload.Open(workload.Spec{})), arms: arms}}, 0)
}

func TestTheReportOpensWithWhoWinsAndByHowMuch(t *testing.T) {
	subject := measured("split", [2]float64{0.5, 100}, [2]float64{0.5, 101})
	for want, repeats := range map[string][][2]float64{
		"chunked wins, ahead of split: its attainment is 100% against 50.0%, or 2.00 times":                       {{1, 90}, {1, 110}},
		"No clear winner: split leads chunked":                                                                    {{0.2, 90}, {0.6, 110}},
		"No winner: split and chunked tie in attainment, at 50.0%.\nFor split, TTFT p90 is 100 ms against 200 ms": {{0.5, 200}, {0.5, 201}},
	} {
		if text := resultOf(t, subject, measured("chunked", repeats...)).Text(); !strings.HasPrefix(text, "Comparison\n\n"+want) {
			t.Errorf("want the opening %q in:\n%s", want, text)
		}
	}
}

func TestAtOneRateEachArmIsABarOfAllItsRepeatsWithinWhatIsPossible(t *testing.T) {
	r := resultOf(t, measured("split", [2]float64{0.7, 100}, [2]float64{0.85, 300}), measured("chunked", [2]float64{1, 10}, [2]float64{0, 30}))
	testkit.WantText(t, r.Text(), "77.5 (0 to 100)", "200 (0 to ", "difference 27.5 (-100 to 100)")
	figures := pointFigures(r.Points[0], 1, "")
	for _, f := range figures {
		if !slices.Equal(f.Bars, []string{"split", "chunked"}) {
			t.Errorf("%q has the bars %q", f.Title, f.Bars)
		}
	}
	if figures[0].Ceiling != 100 {
		t.Errorf("the axis of %q ends at %g", figures[0].Title, figures[0].Ceiling)
	}
	stages := figures[len(figures)-1].Series
	if prefill := stages[slices.IndexFunc(stages, func(s report.Series) bool { return s.Name == "prefill" })]; prefill.Y[0] != 200 {
		t.Errorf("the repeats' prefills took 100 and 300 ms, and the bar shows %g", prefill.Y[0])
	}
}

func TestStagesAddUpToTheMeanTTFTIfOnlySomeRequestsAreSplit(t *testing.T) {
	samples := []score.Sample{{Stages: &batonv1.Stages{Prefill: new(10.0)}}, {Stages: &batonv1.Stages{Prefill: new(10.0), Transfer: new(8.0)}}}
	total := 0.0
	for _, stage := range report.StageFigure("", "", []string{"auto"}, [][]score.Sample{samples})[0].Series {
		total += stage.Y[0]
	}
	if total != 14 {
		t.Errorf("the TTFTs are 10 and 18 ms, and the bar shows %g", total)
	}
}
