package main

import (
	"strings"
	"testing"

	"github.com/baton/baton/services/testkit"
)

func TestRatiosArePairedByRoundAndHeldAgainstTheBestPeer(t *testing.T) {
	// The machine is twice as slow in the second round, which no ratio may show.
	times := [][]float64{{1100, 2200}, {1000, 2000}, {2000, 4000}, {500, 1000}, {250, 500}}
	card := scorecard{
		arms: []string{"colocated", "peer", "Baton", "tuned", "replicas"},
		rows: []row{{"TTFT", times}, {tokenAfterLongPrompt, times}},
	}.String()
	testkit.WantText(t, card,
		"|  | Baton | peer | tuned | replicas |",
		"| TTFT | 3,000 | 1,500 | 750 | 375 | 2.00 (2.00–2.00) | 4.00 (4.00–4.00) | 8.00 (8.00–8.00) |",
		"| TTFT | 2 | 1,650 | 1,500 | 1.10 (1.10–1.10) |")
	if strings.Count(card, tokenAfterLongPrompt) != 1 {
		t.Errorf("the extra row belongs only in the second table:\n%s", card)
	}
}
