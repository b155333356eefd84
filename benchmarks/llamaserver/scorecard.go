package main

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/baton/baton/benchmarks/internal/spread"
	"github.com/baton/baton/benchmarks/score"
)

// These are places in the list of arms. All from the default llama-server on are llama-server.
const batonArm, colocatedArm, peerArm = 0, 1, 2

// row has one measure's times, by arm and then by round.
type row struct {
	name         string
	milliseconds [][]float64
}

// ratio is the geometric mean of one arm's time over another's within a round, with its 95% interval.
func (r row) ratio(above, below int) string {
	logs := spread.Ratios(r.milliseconds[above], r.milliseconds[below])
	for i, ratio := range logs {
		logs[i] = math.Log(ratio)
	}
	mean := score.Mean(logs)
	return fmt.Sprintf("%.2f (%.2f–%.2f)", math.Exp(mean.Value), math.Exp(*mean.Low), math.Exp(*mean.High))
}

// bestPeer is the llama-server arm with the lowest median.
func (r row) bestPeer() int {
	medians := r.medians()[peerArm:]
	return peerArm + slices.Index(medians, slices.Min(medians))
}

func (r row) medians() (medians []float64) {
	for _, rounds := range r.milliseconds {
		medians = append(medians, spread.Median(rounds))
	}
	return medians
}

func formatTime(milliseconds float64) string {
	if milliseconds < 100 {
		return fmt.Sprintf("%.1f", milliseconds)
	}
	return humanize.Comma(int64(math.Round(milliseconds)))
}

// scorecard prints as Markdown.
type scorecard struct {
	setup string
	arms  []string
	rows  []row
}

func (s scorecard) String() string {
	var text strings.Builder
	line := func(cells ...string) { fmt.Fprintf(&text, "| %s |\n", strings.Join(cells, " | ")) }
	head := func(cells ...string) {
		line(cells...)
		text.WriteString(strings.Repeat("|---", len(cells)) + "|\n")
	}
	fmt.Fprintf(&text, "%s\nTimes are medians in ms. A ratio is the geometric mean over rounds, with its 95%% interval; above 1, Baton loses.\n\n", s.setup)

	head(slices.Concat([]string{"", s.arms[batonArm]}, s.arms[peerArm:], []string{"Baton ÷ defaults", "Baton ÷ the best"})...)
	for _, r := range s.rows {
		if r.name == tokenAfterLongPrompt {
			continue
		}
		cells := []string{r.name}
		for arm, median := range r.medians() {
			if arm != colocatedArm {
				cells = append(cells, formatTime(median))
			}
		}
		line(append(cells, r.ratio(batonArm, peerArm), r.ratio(batonArm, r.bestPeer()))...)
	}

	text.WriteString("\n")
	head("", "Rounds", s.arms[colocatedArm], s.arms[peerArm], "Ratio")
	for _, r := range s.rows {
		medians := r.medians()
		line(r.name, fmt.Sprint(len(r.milliseconds[peerArm])), formatTime(medians[colocatedArm]), formatTime(medians[peerArm]), r.ratio(colocatedArm, peerArm))
	}
	return text.String()
}
