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

// These index the list of arms: colocated Baton, llama-server and Baton at their defaults, and then the tuned llama-servers.
// The last of those has several replicas, and is left out on a GPU.
const colocatedArm, peerArm, batonArm, firstTunedArm, replicasArm = 0, 1, 2, 3, 4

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

// bestPeer is the llama-server arm with the lowest median, among so many of the first arms.
func (r row) bestPeer(arms int) int {
	medians := r.medians()[:arms]
	best := peerArm
	for arm := firstTunedArm; arm < len(medians); arm++ {
		if medians[arm] < medians[best] {
			best = arm
		}
	}
	return best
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
	text := s.setup + "\nTimes are medians in ms. A ratio is the geometric mean over rounds, with its 95% interval; above 1, Baton loses.\n"
	if len(s.arms) > batonArm {
		text += "\n" + markdown(s.defaults())
	}
	return text + "\n" + markdown(s.colocated())
}

// defaults is the main table: Baton at its defaults beside each llama-server.
func (s scorecard) defaults() [][]string {
	heading := slices.Concat(
		[]string{"", s.arms[batonArm], s.arms[peerArm]}, s.arms[firstTunedArm:],
		[]string{"Baton ÷ defaults", "Baton ÷ the best single server", "Baton ÷ the best"})
	table := [][]string{heading}
	for _, r := range s.rows {
		if r.name == tokenAfterLongPrompt {
			continue
		}
		medians := r.medians()
		cells := []string{r.name, formatTime(medians[batonArm]), formatTime(medians[peerArm])}
		for _, median := range medians[firstTunedArm:] {
			cells = append(cells, formatTime(median))
		}
		for _, peer := range []int{peerArm, r.bestPeer(replicasArm), r.bestPeer(len(s.arms))} {
			cells = append(cells, r.ratio(batonArm, peer))
		}
		table = append(table, cells)
	}
	return table
}

// colocated shows what Baton itself costs, without the split.
func (s scorecard) colocated() [][]string {
	table := [][]string{{"", "Rounds", s.arms[colocatedArm], s.arms[peerArm], "Ratio"}}
	for _, r := range s.rows {
		medians := r.medians()
		rounds := fmt.Sprint(len(r.milliseconds[peerArm]))
		ratio := r.ratio(colocatedArm, peerArm)
		table = append(table, []string{r.name, rounds, formatTime(medians[colocatedArm]), formatTime(medians[peerArm]), ratio})
	}
	return table
}

// markdown formats a table whose first row is its heading.
func markdown(table [][]string) string {
	var text strings.Builder
	for i, cells := range table {
		fmt.Fprintf(&text, "| %s |\n", strings.Join(cells, " | "))
		if i == 0 {
			text.WriteString(strings.Repeat("|---", len(cells)) + "|\n")
		}
	}
	return text.String()
}
