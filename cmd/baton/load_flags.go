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

// workloadFlags describe a workload, apart from its prompt and answer lengths, which `compare` takes as lists to sweep.
type workloadFlags struct {
	Preset          string         `help:"A made-up workload: one of ${presets}." placeholder:"NAME"`
	Trace           string         `help:"@trace" placeholder:"PATH"`
	TraceTimeUnit   string         `help:"@trace-time-unit" placeholder:"UNIT"`
	TraceBlockSize  *int           `help:"@trace-block-size" placeholder:"N"`
	Speed           *float64       `help:"How many times as fast as recorded a trace is replayed." placeholder:"X"`
	MaxThinkTime    *time.Duration `help:"Cuts longer pauses between a conversation's turns (default: 1m)." placeholder:"DURATION"`
	LengthScale     *float64       `help:"Multiplies every length." placeholder:"X"`
	MaxInputTokens  int            `help:"Cuts longer prompts." placeholder:"N"`
	MaxOutputTokens int            `help:"Cuts longer answers." placeholder:"N"`
	Burst           float64        `help:"@burst" default:"1"`
	Requests        *int           `help:"Requests in a run (default: the whole trace, or ${requests})." placeholder:"N"`
	Duration        time.Duration  `help:"Time for which a run sends." placeholder:"DURATION"`
	Seed            int64          `help:"Seed of the lengths, arrivals and prompts." default:"1"`
}

// lengthFlags give one distribution of prompt lengths, and one of answer lengths.
type lengthFlags struct {
	InputTokens  workload.Lengths `help:"@length.input-tokens" placeholder:"LENGTHS"`
	OutputTokens workload.Lengths `help:"Answer lengths, in the same form (default: the preset's or trace's, or 128)." placeholder:"LENGTHS"`
}

// positiveOrUnset returns a flag's value, which must be above 0, or 0 if the flag was left out.
func positiveOrUnset[T int | float64 | time.Duration](flag string, value *T) (T, error) {
	switch {
	case value == nil:
		return 0, nil
	case *value > 0:
		return *value, nil
	default:
		return 0, fmt.Errorf("%s must be above 0", flag)
	}
}

func (f workloadFlags) spec(lengths lengthFlags) (workload.Spec, error) {
	speed, speedErr := positiveOrUnset("--speed", f.Speed)
	lengthScale, scaleErr := positiveOrUnset("--length-scale", f.LengthScale)
	requests, requestsErr := positiveOrUnset("--requests", f.Requests)
	maxThink, thinkErr := positiveOrUnset("--max-think-time", f.MaxThinkTime)
	blockTokens, blockErr := positiveOrUnset("--trace-block-size", f.TraceBlockSize)
	return workload.Spec{
		Preset:          f.Preset,
		Trace:           f.Trace,
		TimeUnit:        f.TraceTimeUnit,
		BlockTokens:     blockTokens,
		Input:           lengths.InputTokens,
		Output:          lengths.OutputTokens,
		MaxInput:        f.MaxInputTokens,
		MaxOutput:       f.MaxOutputTokens,
		Burst:           f.Burst,
		Seconds:         f.Duration.Seconds(),
		Seed:            uint64(f.Seed),
		Speed:           speed,
		LengthScale:     lengthScale,
		Requests:        requests,
		MaxThinkSeconds: maxThink.Seconds(),
	}, cmp.Or(speedErr, scaleErr, requestsErr, thinkErr, blockErr)
}

// goalFlags are the latency objective that each request of a benchmark must meet.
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
	Concurrency *int      `help:"@concurrency" placeholder:"N"`
	goalFlags
	Grid        []score.Objective `help:"@grid" placeholder:"OBJECTIVE"`
	Goodput     bool              `help:"Search for the highest rate at which 90% of requests meet the objective, beginning at --rate."`
	GoodputRuns int               `help:"Most runs in that search." default:"10"`
	Warmup      int               `help:"Requests sent first, which do not count." default:"1"`
	SkipIdle    bool              `help:"Shorten an open loop by leaving out the time in which nothing is in flight."`
	WarmCache   bool              `help:"Send each run's prompts once beforehand (default: prompts that no cache has seen)."`
	Timeout     time.Duration     `help:"Longest time for one request." default:"10m"`
	API         string            `name:"api" help:"@api" enum:"auto,completions,chat" default:"auto"`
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
	s.Concurrency, err = positiveOrUnset("--concurrency", f.Concurrency)
	return s, err
}

func (f loadFlags) asking(model string) load.RequestOptions {
	return load.RequestOptions{Model: model, API: f.API, Temperature: f.Temperature, IgnoreEOS: f.IgnoreEOS, Vocabulary: f.Vocabulary}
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
