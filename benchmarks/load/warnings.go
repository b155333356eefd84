package load

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/baton/baton/benchmarks/score"
)

// Warnings say why a run's figures may not mean what they seem to.
func Warnings(run score.Run) (warnings []string) {
	if fellBehind(run) {
		warnings = append(warnings, fmt.Sprintf("the generator fell behind its schedule, by %.1f ms at p99; "+
			"latencies and gaps include such delays, so give it an idle machine of its own", run.Late.P99))
	}
	if run.Pace() < 1 && run.Attainment >= score.Target {
		warnings = append(warnings, fmt.Sprintf("only %.3g requests/s were served, so the rate does not count as goodput: "+
			"it is too high, or the run too short; raise --requests or --duration", run.ServedRate()))
	}
	var uncounted, short, grouped int
	failures := map[string]int{}
	for _, s := range run.Samples {
		switch {
		case s.Error != "":
			failures[s.Error]++
		case s.Uncounted:
			uncounted++
		case s.Output < s.Asked:
			short++
		case s.Chunks < s.Output:
			grouped++
		}
	}
	for _, w := range []struct {
		count int
		what  string
	}{
		{uncounted, "came without usage, so their chunks are counted as tokens"},
		{short, "were shorter than asked, so the server did less work"},
		{grouped, "had chunks of several tokens; ITL and the worst gap are between chunks, and TPOT is for each token"},
	} {
		if w.count > 0 {
			warnings = append(warnings, fmt.Sprintf("%d of %d answers %s", w.count, run.Requests, w.what))
		}
	}
	const shown = 3
	commonestFirst := func(a, b string) int { return cmp.Or(failures[b]-failures[a], cmp.Compare(a, b)) }
	reasons := slices.SortedFunc(maps.Keys(failures), commonestFirst)
	for _, reason := range reasons[:min(shown, len(reasons))] {
		warnings = append(warnings, fmt.Sprintf("%d of %d requests failed with: %s", failures[reason], run.Requests, reason))
	}
	return warnings
}

// fellBehind reports whether the generator's delays are large enough to show in the TTFT or in the worst gaps.
// A machine that pauses the generator's sends also pauses its reads, and a stream's worst gap takes in the longest of those pauses.
func fellBehind(run score.Run) bool {
	const negligibleMS, negligibleShare = 5, 0.1
	if run.Late == nil || run.Late.P99 <= negligibleMS {
		return false
	}
	showsInTTFT := run.TTFT == nil || run.Late.P99 > negligibleShare*run.TTFT.P50
	showsInGaps := run.WorstGap != nil && run.Late.P99 > negligibleShare*run.WorstGap.P50
	return showsInTTFT || showsInGaps
}
