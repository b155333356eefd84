package observe

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
)

// The severities of a finding.
const (
	critical = "critical"
	warning  = "warning"
)

func worstFirst(lists ...[]*batonv1.Finding) []*batonv1.Finding {
	all := slices.Concat(lists...)
	// "critical" sorts before "warning".
	slices.SortStableFunc(all, func(a, b *batonv1.Finding) int { return cmp.Compare(a.GetSeverity(), b.GetSeverity()) })
	return all
}

func unservedFindings(models []string) (findings []*batonv1.Finding) {
	for _, model := range models {
		findings = append(findings, &batonv1.Finding{Severity: critical, Model: model, Text: "No worker can serve " + model + "."})
	}
	return findings
}

// overdueRequests have waited for a first token beyond their objective, and so are in no distribution yet.
type overdueRequests struct {
	count   int
	longest time.Duration
}

func (o overdueRequests) findings() []*batonv1.Finding {
	if o.count == 0 {
		return nil
	}
	return []*batonv1.Finding{{Severity: warning, Text: fmt.Sprintf("The first token of %s is overdue, after up to %s.",
		english.Plural(o.count, "waiting request", ""), o.longest.Round(100*time.Millisecond))}}
}

func shareOf(part, all int) string {
	return humanize.Comma(int64(part)) + " of " + humanize.Comma(int64(all))
}

// resultFindings reports every failure and refusal, as critical if they are over 1% of the requests of any one model and class.
// Invalid requests are their clients' fault, so they are only a warning, and only when they are over 5% of all.
func resultFindings(all map[modelClass]*figures) (findings []*batonv1.Finding) {
	var sum counts
	for _, f := range all {
		sum.merge(f.counts)
	}
	for _, r := range []result{failed, refused, invalid} {
		count := sum.ended[r]
		if count == 0 || r == invalid && meetsObjective(count, sum.allEnded()) {
			continue
		}
		verb := map[result]string{failed: "failed", refused: "refused", invalid: "invalid, or with a wrong key or model"}[r]
		finding := &batonv1.Finding{
			Severity: warning, Result: r.String(),
			Text: fmt.Sprintf("%s %s %s.", shareOf(count, sum.allEnded()), english.PluralWord(sum.allEnded(), "request", ""), verb),
		}
		for of, f := range all {
			// The requests without a class were all turned away, so they are compared with everyone's.
			among := f.counts.allEnded()
			if of.class == "" {
				among = sum.allEnded()
			}
			if r != invalid && 100*f.counts.ended[r] > among {
				finding.Severity = critical
			}
		}
		findings = append(findings, finding)
	}
	return findings
}

// latencyFindings judges each model and class alone, so that a busy one cannot hide another's misses.
func latencyFindings(all map[modelClass]*figures, objectives policy.Objectives) (findings []*batonv1.Finding) {
	sorted := slices.SortedFunc(maps.Keys(all), func(a, b modelClass) int {
		return cmp.Or(cmp.Compare(a.class.Proto(), b.class.Proto()), cmp.Compare(a.model, b.model))
	})
	for _, of := range sorted {
		f, objective := all[of], objectives.Of(of.class)
		judge := func(latency string, objective time.Duration, samples string, missed, all int) {
			if meetsObjective(missed, all) {
				return
			}
			finding := &batonv1.Finding{Severity: critical, Model: of.model, Class: string(of.class), Text: fmt.Sprintf(
				"The %s class of %s misses its %s objective of %s, with %s %s.",
				of.class, of.model, latency, objective, shareOf(missed, all), samples)}
			if f.counts.ended[late] > 0 {
				finding.Result = late.String()
			}
			findings = append(findings, finding)
		}
		judge("TTFT", objective.TTFT, "first tokens late or missing", f.ttft.late+f.unanswered, f.ttft.Count()+f.unanswered)
		judge("ITL", objective.ITL, "gaps too long", f.itl.late, f.itl.Count())
	}
	return findings
}

// workerFindings has one finding for each kind of trouble that workers had.
func workerFindings(events []*batonv1.WorkerEvent) (findings []*batonv1.Finding) {
	const named = 4
	for _, trouble := range []struct{ kind, verb string }{
		{died, "died"}, {lost, "fell silent"}, {unresponsive, "stopped answering"},
		{throttled, "had a throttled GPU"}, {draining, "began to drain"},
	} {
		var workers []string
		finding := &batonv1.Finding{Severity: warning}
		for _, e := range events {
			// A drain that has ended was a planned stop.
			if e.GetKind() != trouble.kind || e.GetKind() == draining && e.GetEnded() != nil {
				continue
			}
			if !slices.Contains(workers, e.GetWorker()) {
				workers = append(workers, e.GetWorker())
			}
			if e.GetMovedRequests() > 0 {
				finding.Result = moved
			}
		}
		if len(workers) > named {
			workers = append(workers[:named:named], fmt.Sprint(len(workers)-named, " more"))
		}
		if len(workers) > 0 {
			finding.Text = fmt.Sprintf("%s %s %s.", english.PluralWord(len(workers), "Worker", "Workers"), strings.Join(workers, ", "), trouble.verb)
			findings = append(findings, finding)
		}
	}
	return findings
}
