package main

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/baton/baton/benchmarks/load"
	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
)

// workloadFlags are a workload, but for its lengths.
type workloadFlags struct {
	Preset          string        `help:"A made-up workload: one of ${presets}." placeholder:"NAME"`
	Trace           string        `help:"An Azure, BurstGPT, Mooncake or ShareGPT file, replayed at its own times if it has any." placeholder:"FILE"`
	Speed           *float64      `help:"How many times as fast as recorded a trace is replayed." placeholder:"X"`
	LengthScale     *float64      `help:"Multiplies every length." placeholder:"X"`
	MaxInputTokens  int           `help:"Cuts longer prompts." placeholder:"N"`
	MaxOutputTokens int           `help:"Cuts longer answers." placeholder:"N"`
	Burst           float64       `help:"Coefficient of variation of the gaps between arrivals: 0 is even, 1 Poisson, and more is bursty." default:"1"`
	Requests        *int          `help:"Requests in a run (default: the whole trace, or ${requests})." placeholder:"N"`
	Duration        time.Duration `help:"Time for which a run sends." placeholder:"DURATION"`
	Seed            int64         `help:"Seed of the lengths, arrivals and prompts." default:"1"`
}

// lengthFlags are one distribution each.
type lengthFlags struct {
	InputTokens  workload.Lengths `help:"Prompt lengths: 512, a range such as 128-2048, or a mix such as 64*3+1024 (default: 512)." placeholder:"LENGTHS"`
	OutputTokens workload.Lengths `help:"Answer lengths, in the same form (default: the preset's or trace's, or 128)." placeholder:"LENGTHS"`
}

// given returns a flag's value, or 0 if it was left out.
func given[T int | float64](flag string, value *T) (T, error) {
	switch {
	case value == nil:
		return 0, nil
	case *value > 0:
		return *value, nil
	default:
		return 0, fmt.Errorf("%s must be above 0", flag)
	}
}

func (f workloadFlags) spec(l lengthFlags) (workload.Spec, error) {
	s := workload.Spec{
		Preset: f.Preset, Trace: f.Trace, Input: l.InputTokens, Output: l.OutputTokens, MaxInput: f.MaxInputTokens, MaxOutput: f.MaxOutputTokens,
		Burst: f.Burst, Seconds: f.Duration.Seconds(), Seed: uint64(f.Seed),
	}
	var faults [3]error
	s.Speed, faults[0] = given("--speed", f.Speed)
	s.LengthScale, faults[1] = given("--length-scale", f.LengthScale)
	s.Requests, faults[2] = given("--requests", f.Requests)
	return s, cmp.Or(faults[:]...)
}

// goalFlags are what each request must meet.
type goalFlags struct {
	TTFT     time.Duration `name:"ttft" help:"Objective for each request's TTFT; 0 is none." default:"1s"`
	TPOT     time.Duration `name:"tpot" help:"Objective for each request's time per output token; 0 is none." default:"100ms"`
	WorstGap time.Duration `help:"Objective for each request's longest gap between tokens (default: none)." placeholder:"DURATION"`
}

func (f goalFlags) objective() score.Objective {
	return score.Objective{TTFT: f.TTFT, TPOT: f.TPOT, Gap: f.WorstGap}
}

// loadFlags say how a workload is sent and judged.
type loadFlags struct {
	Rate        []float64 `help:"Requests a second, in an open loop. Several make a run each." placeholder:"RATE"`
	Concurrency *int      `help:"Requests in flight, in a closed loop (default: 1). With --rate it is a cap, and the wait for it counts." placeholder:"N"`
	goalFlags
	Grid        []score.Objective `help:"Objectives in place of those, each as in ttft=2s+gap=300ms or tpot=50ms. All are judged from the same runs." placeholder:"OBJECTIVE"`
	Goodput     bool              `help:"Search for the highest rate at which 90% of requests meet the objective, beginning at --rate."`
	GoodputRuns int               `help:"Most runs in that search." default:"10"`
	Warmup      int               `help:"Requests sent first, which do not count." default:"1"`
	SkipIdle    bool              `help:"Shorten an open loop by leaving out the time in which nothing is in flight."`
	WarmCache   bool              `help:"Send each run's prompts once beforehand (default: prompts that no cache has seen)."`
	Timeout     time.Duration     `help:"Longest time for one request." default:"10m"`
	API         string            `name:"api" help:"completions sends token ids, and chat text; auto prefers the first." enum:"auto,completions,chat" default:"auto"`
	Temperature float64           `help:"Sampling temperature." default:"0"`
	IgnoreEOS   bool              `name:"ignore-eos" help:"Ask for answers of the full length." default:"true" negatable:""`
	Vocabulary  int               `help:"Size of the model's vocabulary, if it is below 10000 and the server is not Baton." placeholder:"N"`
}

func (f loadFlags) schedule() (s load.Schedule, err error) {
	s = load.Schedule{
		Rates: f.Rate, Search: f.Goodput, SearchRuns: f.GoodputRuns, Objectives: slices.Clone(f.Grid), Warmup: f.Warmup,
		SkipIdle: f.SkipIdle, WarmCache: f.WarmCache, TimeoutSeconds: f.Timeout.Seconds(),
	}
	if len(s.Objectives) == 0 {
		s.Objectives = []score.Objective{f.objective()}
	}
	s.Concurrency, err = given("--concurrency", f.Concurrency)
	return s, err
}

func (f loadFlags) asking(model string) load.Asking {
	return load.Asking{Model: model, API: f.API, Temperature: f.Temperature, IgnoreEOS: f.IgnoreEOS, Vocabulary: f.Vocabulary}
}

// result is what bench, compare and plan print.
type result interface {
	Text() string
	JSON() (string, error)
}

func printResult(r result, asJSON bool) (err error) {
	var text string
	if asJSON {
		text, err = r.JSON()
	} else {
		text = r.Text()
	}
	if err == nil {
		_, err = fmt.Print(text)
	}
	return err
}
