package score

import (
	"math"
	"slices"

	"gonum.org/v1/gonum/stat"

	"github.com/baton/baton/services/telemetry/stats"
)

// Distribution describes a latency in milliseconds. Its percentiles are by nearest rank.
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
	d.P50 = stats.Rank(values, 50)
	d.P90 = stats.Rank(values, 90)
	d.P95 = stats.Rank(values, 95)
	d.P99 = stats.Rank(values, 99)
	d.Max = stats.Rank(values, 100)
	return d
}

// Summary has a run's figures. Its latencies cover the requests that were served, and each is nil if no request had it.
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

	// These fields come from the records that only Baton sends.
	SplitShare     *float64                 `json:"split_share,omitempty"`
	Stages         map[string]*Distribution `json:"stages_ms,omitempty"`
	Joules         *float64                 `json:"energy_joules,omitempty"`
	JoulesPerToken *float64                 `json:"joules_per_token,omitempty"`
	Simulated      bool                     `json:"simulated"`
}

// Run is the outcome of sending one load.
type Run struct {
	// Rate is an open loop's rate of arrivals, and 0 for a closed loop. Concurrency, if set, bounded the requests in flight.
	Rate        float64 `json:"rate,omitempty"`
	Concurrency int     `json:"concurrency,omitempty"`
	// StartingSeconds is when the last conversation started, in an open loop of conversations.
	StartingSeconds float64 `json:"starting_s,omitempty"`
	Summary
	Samples []Sample `json:"samples,omitempty"`
}

// minServedShare is the least share of its arrival rate that a run must be served at.
// Without it, a short run could pass while its backlog is still growing.
const minServedShare = 0.8

// ServedRate is the rate at which the run's requests ended, from the first arrival to the last answer.
// Conversations count only until the last of them starts, because their turns then thin out whatever the server does.
func (r Run) ServedRate() float64 {
	if r.StartingSeconds == 0 {
		return float64(r.Requests) / r.Seconds
	}
	ended := 0
	for _, s := range r.Samples {
		if s.Scheduled+s.Total <= 1000*r.StartingSeconds {
			ended++
		}
	}
	return float64(ended) / r.StartingSeconds
}

// Pace is 1 or more if the server kept up with an open loop. It is ServedRate divided by the least rate that counts as keeping up.
func (r Run) Pace() float64 {
	if r.Rate == 0 || r.Seconds == 0 {
		return math.Inf(1)
	}
	return r.ServedRate() / r.Rate / minServedShare
}

// A Measure reads one latency from a sample. It reports false if the request does not have it, as a single token has no TPOT.
type Measure func(Sample) (ms float64, ok bool)

// These are the latencies that every report shows.
var (
	TTFT     Measure = func(s Sample) (float64, bool) { return s.TTFT, true }
	TPOT     Measure = func(s Sample) (float64, bool) { return s.TPOT, s.Output > 1 }
	WorstGap Measure = func(s Sample) (float64, bool) { return s.WorstGap, s.Chunks > 1 }
	Total    Measure = func(s Sample) (float64, bool) { return s.Total, true }
)

// Percentile returns the statistic that is a percentile of the measure, by nearest rank.
func (m Measure) Percentile(percent int) Statistic {
	return func(samples []Sample) float64 {
		values := m.of(samples)
		if len(values) == 0 {
			return math.NaN()
		}
		slices.Sort(values)
		return stats.Rank(values, percent)
	}
}

// of returns the measure of each request that was served and has it.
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
		late = append(late, s.Late)
		sum.Seconds = max(sum.Seconds, (s.Scheduled+s.Total)/1000)
		if s.Error != "" {
			sum.Errors++
			continue
		}
		for _, gap := range s.Gaps {
			gaps = append(gaps, stats.Milliseconds(gap))
		}
		sum.InputTokens += s.Input
		sum.OutputTokens += s.Output
		cached += s.Cached
	}
	sum.ITL = distributionOf(gaps)
	sum.Late = distributionOf(late)
	sum.CacheHits = float64(cached) / float64(max(1, sum.InputTokens))
	if sum.Seconds > 0 {
		sum.RequestRate = float64(sum.Requests-sum.Errors) / sum.Seconds
		sum.InputRate = float64(sum.InputTokens) / sum.Seconds
		sum.OutputRate = float64(sum.OutputTokens) / sum.Seconds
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
			joules += *s.Joules
			metered += s.Output
		}
	}
	if routed > 0 {
		sum.SplitShare = new(float64(split) / float64(routed))
		sum.Stages = map[string]*Distribution{}
	}
	for name, values := range stages {
		sum.Stages[name] = distributionOf(values)
	}
	if metered > 0 {
		sum.Joules = &joules
		sum.JoulesPerToken = new(joules / float64(metered))
	}
}
