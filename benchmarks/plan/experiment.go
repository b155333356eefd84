package plan

import (
	"errors"
	"fmt"
	"math"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/baton/baton/benchmarks/internal/report"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/policy/sched"
)

const (
	simFile          = "sim.yaml"
	colocatedSimFile = "sim-colocated.yaml"
	experimentFile   = "compare.yaml"

	// The experiment moves simTokenBytes for a token, so that a block with its header takes simBlockBytes in a worker's store.
	simTokenBytes = 16
	simBlockBytes = simTokenBytes*kvtransfer.BlockTokens + 24
)

// experiment is a settings file with which `baton compare` runs a plan's two fleets on the sim engine. Its keys are compare's flags.
type experiment struct {
	Version          int      `yaml:"version"`
	Engine           string   `yaml:"engine"`
	SimProfile       string   `yaml:"sim-profile"`
	SimTokenBytes    int      `yaml:"sim-token-bytes"`
	Fleet            []string `yaml:"fleet,flow"`
	ColocatedProfile string   `yaml:"colocated-sim-profile"`
	ColocatedWorkers int      `yaml:"colocated-workers"`
	Arms             []string `yaml:"arms,flow"`
	Chunks           []string `yaml:"chunks,flow"`
	KVType           string   `yaml:"kv-type,omitempty"`
	KVLink           string   `yaml:"kv-link"`
	KVStore          string   `yaml:"kv-store"`
	Speculate        string   `yaml:"speculate"`

	Preset       string    `yaml:"preset,omitempty"`
	Trace        string    `yaml:"trace,omitempty"`
	TimeUnit     string    `yaml:"trace-time-unit,omitempty"`
	BlockSize    int       `yaml:"trace-block-size,omitempty"`
	Input        string    `yaml:"input-tokens,omitempty"`
	Output       string    `yaml:"output-tokens,omitempty"`
	LengthScale  float64   `yaml:"length-scale,omitempty"`
	MaxInput     int       `yaml:"max-input-tokens,omitempty"`
	MaxOutput    int       `yaml:"max-output-tokens,omitempty"`
	Speed        float64   `yaml:"speed,omitempty"`
	MaxThinkTime string    `yaml:"max-think-time,omitempty"`
	Burst        float64   `yaml:"burst"`
	Seed         int64     `yaml:"seed"`
	Requests     int       `yaml:"requests"`
	Rates        []float64 `yaml:"rate,flow"`
	TTFT         string    `yaml:"ttft"`
	TPOT         string    `yaml:"tpot"`
	WorstGap     string    `yaml:"worst-gap"`
	Repeats      int       `yaml:"repeats"`
	Out          string    `yaml:"out"`
}

// checkRates returns the rates at which compare can confirm a result: one below both goodputs, one above both,
// and one between them if they lie apart. Without goodputs, it is the planned rate.
func checkRates(r *Result, split, colocated Fleet) []float64 {
	// A real fleet tends to do worse than a simulated one, so the margin below is wider.
	const margin, marginBelow = 1.1, 1.25
	if split.Goodput == nil || colocated.Goodput == nil {
		return []float64{r.Setup.Rate}
	}
	low, high := min(*split.Goodput, *colocated.Goodput), max(*split.Goodput, *colocated.Goodput)
	rates := []float64{low / marginBelow, high * margin}
	if high/low > margin {
		rates = slices.Insert(rates, 1, math.Sqrt(low*high))
	}
	for i, rate := range rates {
		// A number that was just formatted always parses.
		rates[i], _ = strconv.ParseFloat(report.Number(rate), 64)
	}
	return rates
}

// saveExperiment writes the sim profiles of a result's fleets. If there are two fleets, it also writes the experiment that compares them.
// Its paths are absolute, so that it runs from any folder.
func saveExperiment(r *Result, out report.Folder) error {
	h := r.Setup.Hardware
	if len(r.Fleets) == 1 {
		return out.WriteText(simFile, simProfileOf(r.Fleets[0].design, h.Model, h.KVType))
	}
	split, colocated := r.splitAndColocated()
	dir, err := filepath.Abs(string(out))
	if err != nil {
		return err
	}
	storeTokens := max(split.Prefiller.storeTokens(), split.Decoder.storeTokens(), colocated.Decoder.storeTokens())
	const mebibyte = 1 << 20
	o := r.Setup.Objective
	x := experiment{
		Version: 1, Engine: "sim", SimProfile: filepath.Join(dir, simFile), Fleet: []string{split.design.Fleet.String()},
		SimTokenBytes:    min(simTokenBytes, max(simMinTokenBytes, int(split.Decoder.kind.Capacity.GetKvTokenBytes()))),
		ColocatedProfile: filepath.Join(dir, colocatedSimFile), ColocatedWorkers: colocated.Decode,
		Arms: []string{split.design.kind(), "chunked"}, Chunks: []string{colocated.Chunk},
		KVType: h.KVType, KVLink: r.Setup.Link.String(), Speculate: "off",
		KVStore: fmt.Sprintf("%dMiB", max(1, (storeTokens/kvtransfer.BlockTokens*simBlockBytes+mebibyte/2)/mebibyte)),
		Rates:   checkRates(r, split, colocated), TTFT: o.TTFT.String(), TPOT: o.TPOT.String(), WorstGap: o.Gap.String(),
		Repeats: 1, Out: filepath.Join(dir, "compare"),
	}
	if colocated.design.chunk == sched.Unchunked {
		x.Arms[1] = "unchunked"
	}
	x.Requests = len(r.requestsAt(slices.Max(x.Rates)))
	if err := x.setWorkload(r.Setup.Workload.Spec); err != nil {
		return err
	}
	seconds := 0.0
	for _, rate := range x.Rates {
		seconds += float64(len(x.Arms)*x.Requests) / rate
	}
	comment := fmt.Sprintf("# baton compare --config %s runs the plan's two fleets on the sim engine, for about %.0f minutes.\n"+
		"# Raise repeats to get intervals.\n", experimentFile, math.Ceil(seconds/60))
	return errors.Join(
		out.WriteText(simFile, simProfileOf(split.design, h.Model, h.KVType)),
		out.WriteText(colocatedSimFile, simProfileOf(colocated.design, h.Model, h.KVType)),
		out.WriteText(experimentFile, comment+encodeYAML(x)))
}

func (x *experiment) setWorkload(s workload.Spec) (err error) {
	x.Preset, x.Input, x.Output = s.Preset, s.Input.String(), s.Output.String()
	x.TimeUnit, x.BlockSize, x.Speed = s.TimeUnit, s.BlockTokens, s.Speed
	x.LengthScale, x.MaxInput, x.MaxOutput = s.LengthScale, s.MaxInput, s.MaxOutput
	x.Burst, x.Seed = s.Burst, int64(s.Seed)
	if s.MaxThinkSeconds > 0 {
		x.MaxThinkTime = cost.Duration(s.MaxThinkSeconds).String()
	}
	if s.Trace != "" {
		x.Trace, err = filepath.Abs(s.Trace)
	}
	return err
}
