package report

import (
	"slices"
	"strconv"

	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/services/telemetry/stats"
)

// Exact formats a number for CSV, with all its digits.
func Exact(x float64) string { return strconv.FormatFloat(x, 'f', -1, 64) }

// ExactOrBlank is Exact for a number that may be absent.
func ExactOrBlank(x *float64) string {
	if x == nil {
		return ""
	}
	return Exact(*x)
}

// SampleColumns name the cells of SampleRow.
func SampleColumns() []string {
	columns := []string{
		"scheduled_ms", "late_ms", "input_tokens", "output_tokens", "cached_tokens",
		"ttft_ms", "tpot_ms", "worst_gap_ms", "total_ms", "met", "error", "route",
	}
	for _, name := range stats.StageNames {
		columns = append(columns, name+"_ms")
	}
	return append(columns, "import_ms", "kv_bytes", "energy_joules", "simulated", "conversation")
}

// SampleRow formats one request for CSV. A figure that the request does not have is left blank.
func SampleRow(s score.Sample, o score.Objective) []string {
	row := []string{Exact(s.Scheduled), Exact(s.Late), strconv.Itoa(s.Input), strconv.Itoa(s.Output), strconv.Itoa(s.Cached)}
	for _, measure := range []score.Measure{score.TTFT, score.TPOT, score.WorstGap, score.Total} {
		if ms, ok := measure(s); ok && s.Error == "" {
			row = append(row, Exact(ms))
		} else {
			row = append(row, "")
		}
	}
	stages := make([]string, len(stats.StageNames))
	for name, ms := range stats.EachStage(s.Stages) {
		stages[slices.Index(stats.StageNames[:], name)] = Exact(ms)
	}
	conversation := ""
	if s.Conversation > 0 {
		conversation = strconv.Itoa(s.Conversation)
	}
	return slices.Concat(row, []string{strconv.FormatBool(o.Met(s)), s.Error, s.Route}, stages,
		[]string{ExactOrBlank(s.Import), strconv.FormatInt(s.KVBytes, 10), ExactOrBlank(s.Joules), strconv.FormatBool(s.Simulated), conversation})
}

// StageFigure draws a stacked bar of the TTFT's stages for each group of requests that has them, and returns nothing if none has.
// It shows means, because percentiles do not add up. A request that lacks a stage, as an unsplit one lacks the transfer, counts as 0 in it.
func StageFigure(file, title string, names []string, groups [][]score.Sample) []Figure {
	f := Figure{File: file, Title: title, X: "mean ms"}
	for _, stage := range stats.StageNames {
		f.Series = append(f.Series, Series{Name: stage})
	}
	for i, samples := range groups {
		totals := map[string]float64{}
		count := 0.0
		for _, s := range samples {
			if s.Error != "" || s.Stages == nil {
				continue
			}
			count++
			for stage, ms := range stats.EachStage(s.Stages) {
				totals[stage] += ms
			}
		}
		if count == 0 {
			continue
		}
		f.Bars = append(f.Bars, names[i])
		for j, stage := range stats.StageNames {
			f.Series[j].Y = append(f.Series[j].Y, totals[stage]/count)
		}
	}
	if f.Bars == nil {
		return nil
	}
	return []Figure{f}
}

// Label returns what a title must add if its figures are simulated, or come from a model with random weights.
func Label(simulated, randomWeights bool) string {
	switch {
	case simulated:
		return " (simulated)"
	case randomWeights:
		return " (random weights)"
	default:
		return ""
	}
}

// P90 formats the 90th percentile of a distribution that may be absent.
func P90(d *score.Distribution) string {
	if d == nil {
		return None
	}
	return Number(d.P90)
}

// Interval formats an estimate, with its interval if it has one of any width.
func Interval(i score.Interval) string {
	if i.Low == nil || Number(*i.Low) == Number(*i.High) {
		return Number(i.Value)
	}
	return Number(i.Value) + " (" + Number(*i.Low) + " to " + Number(*i.High) + ")"
}
