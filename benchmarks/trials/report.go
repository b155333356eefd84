package main

import (
	"fmt"
	"math"
	"os"
	"text/tabwriter"

	"github.com/baton/baton/benchmarks/internal/spread"
)

// goal is a bound that a figure should keep. The reports call it the figure's target.
type goal struct {
	bound   float64
	ceiling bool
}

func atMost(bound float64) goal  { return goal{bound, true} }
func atLeast(bound float64) goal { return goal{bound, false} }

// judge says whether a value meets the goal.
func (t goal) judge(value float64) string {
	sign := "≥"
	met := value >= t.bound
	if t.ceiling {
		sign = "≤"
		met = value <= t.bound
	}
	verdict := "MISSED"
	if math.IsNaN(value) {
		verdict = "nothing to compare"
	} else if met {
		verdict = "met"
	}
	return fmt.Sprintf("target %s %g: %s", sign, t.bound, verdict)
}

// report is one table on standard output.
type report struct{ table *tabwriter.Writer }

func newReport(title string, args ...any) report {
	fmt.Printf("\n"+title+"\n", args...)
	return report{tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)}
}

func (r report) row(name, format string, args ...any) {
	_, _ = fmt.Fprintf(r.table, "  %s\t%s\n", name, fmt.Sprintf(format, args...))
}

// rounds adds a row with the median and the quartiles of the rounds' values.
func (r report) rounds(name string, values []float64) { r.row(name, "%s", spread.Summary(values, 1)) }

// ratio adds a row with one value and its goal.
func (r report) ratio(name string, value float64, t goal) {
	r.row(name, "%.3f  %s", value, t.judge(value))
}

// ratios divides the two lists round by round, and adds a row that holds the median of those ratios against the goal.
func (r report) ratios(name string, above, below []float64, t goal) {
	ratios := spread.Ratios(above, below)
	r.row(name, "%s  %s", spread.Summary(ratios, 3), t.judge(spread.Median(ratios)))
}

func (r report) print() error { return r.table.Flush() }

func percent(part, whole int) string { return fmt.Sprintf("%.1f%%", 100*float64(part)/float64(whole)) }

// series is the replies of one kind, one from each round.
type series []reply

func (s series) each(value func(reply) float64) []float64 {
	values := make([]float64, len(s))
	for i, r := range s {
		values[i] = value(r)
	}
	return values
}

func (s series) ttfts() []float64 { return s.each(reply.ttftMS) }

// describe gives the TTFTs, and how much of the prompts was cached and split.
func (s series) describe() string {
	var prompt, cached, memory, disk, peer int32
	split := 0
	for _, r := range s {
		hits := r.record.GetCache()
		prompt += r.usage.GetPromptTokens()
		cached += r.usage.GetCachedTokens()
		memory += hits.GetMemoryTokens()
		disk += hits.GetDiskTokens()
		peer += hits.GetPeerTokens()
		if r.record.GetRoute() == "split" {
			split++
		}
	}
	n := int32(len(s))
	return fmt.Sprintf("%s  on average %d of %d tokens cached (memory %d, disk %d, peer %d); %d of %d split",
		spread.Summary(s.ttfts(), 1), cached/n, prompt/n, memory/n, disk/n, peer/n, split, n)
}
