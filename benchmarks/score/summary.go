package score

import (
	"slices"

	"gonum.org/v1/gonum/stat"

	"github.com/baton/baton/services/telemetry/stats"
)

// Distribution is in milliseconds, by nearest rank.
type Distribution struct {
	P50  float64 `json:"p50"`
	P90  float64 `json:"p90"`
	P95  float64 `json:"p95"`
	P99  float64 `json:"p99"`
	Max  float64 `json:"max"`
	Mean float64 `json:"mean"`
	// Curve has each percentile from the first to the hundredth.
	Curve []float64 `json:"-"`
}

func distributionOf(values []float64) *Distribution {
	if len(values) == 0 {
		return nil
	}
	slices.Sort(values)
	d := &Distribution{Mean: stat.Mean(values, nil), Curve: make([]float64, 100)}
	for i := range d.Curve {
		d.Curve[i] = stats.Rank(values, i+1)
	}
	d.P50, d.P90, d.P95, d.P99, d.Max = d.Curve[49], d.Curve[89], d.Curve[94], d.Curve[98], d.Curve[99]
	return d
}

// Summary is a run's figures. Latencies are of the requests that were served; one that none had is nil.
type Summary struct {
	Requests   int           `json:"requests"`
	Errors     int           `json:"errors"`
	Seconds    float64       `json:"duration_s"`
	Attainment float64       `json:"attainment"`
	TTFT       *Distribution `json:"ttft_ms,omitempty"`
	ITL        *Distribution `json:"itl_ms,omitempty"`
	WorstGap   *Distribution `json:"worst_gap_ms,omitempty"`
	TPOT       *Distribution `json:"tpot_ms,omitempty"`
	Total      *Distribution `json:"total_ms,omitempty"`
	Late       *Distribution `json:"late_ms,omitempty"`

	InputTokens  int     `json:"input_tokens"`
	OutputTokens int     `json:"output_tokens"`
	RequestRate  float64 `json:"requests_per_s"`
	InputRate    float64 `json:"input_tokens_per_s"`
	OutputRate   float64 `json:"output_tokens_per_s"`
	// CacheHits is the share of the input tokens that the server says it had cached.
	CacheHits float64 `json:"cache_hits"`

	// The rest is from Baton's records.
	SplitShare     *float64                 `json:"split_share,omitempty"`
	Stages         map[string]*Distribution `json:"stages_ms,omitempty"`
	Joules         *float64                 `json:"energy_joules,omitempty"`
	JoulesPerToken *float64                 `json:"joules_per_token,omitempty"`
	Simulated      bool                     `json:"simulated"`
}

// Run is one load.
type Run struct {
	// Rate is of an open loop, and Concurrency the most requests in flight.
	Rate        float64 `json:"rate,omitempty"`
	Concurrency int     `json:"concurrency,omitempty"`
	Summary
	Samples []Sample `json:"samples,omitempty"`
}

// A Measure is a time of a served request, which it may not have.
type Measure func(Sample) (ms float64, ok bool)

// The measures.
var (
	TTFT     Measure = func(s Sample) (float64, bool) { return s.TTFT, true }
	TPOT     Measure = func(s Sample) (float64, bool) { return s.TPOT, s.Output > 1 }
	WorstGap Measure = func(s Sample) (float64, bool) { return s.WorstGap, s.Chunks > 1 }
	Total    Measure = func(s Sample) (float64, bool) { return s.Total, true }
)

func (m Measure) of(samples []Sample) (values []float64) {
	for _, s := range samples {
		if ms, ok := m(s); ok && s.Error == "" {
			values = append(values, ms)
		}
	}
	return values
}

// Summarize scores a run.
func Summarize(samples []Sample, o Objective) Summary {
	sum := Summary{
		Requests: len(samples), Attainment: o.Attainment(samples),
		TTFT: distributionOf(TTFT.of(samples)), TPOT: distributionOf(TPOT.of(samples)),
		WorstGap: distributionOf(WorstGap.of(samples)), Total: distributionOf(Total.of(samples)),
	}
	var gaps, late []float64
	cached := 0
	for _, s := range samples {
		late, sum.Seconds = append(late, s.Late), max(sum.Seconds, (s.Scheduled+s.Total)/1000)
		if s.Error != "" {
			sum.Errors++
			continue
		}
		for _, gap := range s.Gaps {
			gaps = append(gaps, stats.Milliseconds(gap))
		}
		sum.InputTokens, sum.OutputTokens, cached = sum.InputTokens+s.Input, sum.OutputTokens+s.Output, cached+s.Cached
	}
	sum.ITL, sum.Late, sum.CacheHits = distributionOf(gaps), distributionOf(late), float64(cached)/float64(max(1, sum.InputTokens))
	if sum.Seconds > 0 {
		sum.RequestRate = float64(sum.Requests-sum.Errors) / sum.Seconds
		sum.InputRate, sum.OutputRate = float64(sum.InputTokens)/sum.Seconds, float64(sum.OutputTokens)/sum.Seconds
	}
	sum.addRecords(samples)
	return sum
}

func (sum *Summary) addRecords(samples []Sample) {
	stages := map[string][]float64{}
	var routed, split, metered int
	var joules float64
	for _, s := range samples {
		if s.Error != "" || s.Route == "" {
			continue
		}
		routed++
		if s.Route == "split" {
			split++
		}
		for name, ms := range stats.EachStage(s.Stages) {
			stages[name] = append(stages[name], ms)
		}
		sum.Simulated = sum.Simulated || s.Simulated
		if s.Joules != nil {
			joules, metered = joules+*s.Joules, metered+s.Output
		}
	}
	if routed > 0 {
		sum.SplitShare, sum.Stages = new(float64(split)/float64(routed)), map[string]*Distribution{}
	}
	for name, values := range stages {
		sum.Stages[name] = distributionOf(values)
	}
	if metered > 0 {
		sum.Joules, sum.JoulesPerToken = &joules, new(joules/float64(metered))
	}
}
