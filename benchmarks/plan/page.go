package plan

import (
	"errors"
	"fmt"
	"strings"

	"github.com/baton/baton/benchmarks/internal/report"
	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/services/policy"
)

// Text is for a terminal.
func (r *Result) Text() string { return r.page().Text() }

// JSON is the whole result.
func (r *Result) JSON() (string, error) { return report.JSON(r) }

func (r *Result) save(out report.Folder) error {
	if out == "" {
		return nil
	}
	return errors.Join(report.WriteJSON(out, "plan.json", r), out.WriteText("values.yaml", r.Helm))
}

func (f Fleet) name() string {
	if f.Prefill == 0 {
		return fmt.Sprintf("colocated: %d on %s, chunk %s", f.Decode, f.Decoder, f.Chunk)
	}
	return fmt.Sprintf("split %d:%d: prefill on %s, decode on %s", f.Prefill, f.Decode, f.Prefiller, f.Decoder)
}

func (r *Result) page() report.Page {
	s := r.Setup
	fleets := report.Section{
		Heading: fmt.Sprintf("%s at %s requests/s, for %.0f%% within %s; each worker's link: %s", s.Hardware.Model, report.Number(s.Rate), 100*score.Target, s.Objective, linkName(s)),
		Table:   report.Table{{"fleet", "cost/h", "attainment", "p90 ms: TTFT", "TPOT", "worst gap", "cache hits", "goodput"}},
	}
	for _, f := range r.Fleets {
		fleets.Table.Add(f.name(), report.Number(f.Cost), report.Percent(f.Attainment), report.P90(f.TTFT), report.P90(f.TPOT), report.P90(f.WorstGap),
			report.Percent(f.CacheHits), report.Optional(f.Goodput, report.Number))
	}
	return report.Page{Title: fmt.Sprintf("A prediction, from a simulation of %d requests; nothing here was measured", r.Fleets[0].Requests), Sections: []report.Section{
		fleets, {Lines: r.conclusions()},
		{Heading: "Helm values", Lines: strings.Split(strings.TrimSpace(r.Helm), "\n")[1:]},
		{Heading: "Notes", Lines: r.Notes},
	}}
}

func linkName(s Setup) string {
	if s.Link == 0 {
		return "unlimited"
	}
	return s.Link.String()
}

func (r *Result) conclusions() (lines []string) {
	say := func(format string, values ...any) { lines = append(lines, fmt.Sprintf(format, values...)) }
	switch first := r.Fleets[0]; {
	case r.Setup.Fleet != policy.Fleet{} && first.Attainment >= score.Target:
		say("The fleet %s meets the objective.", r.Setup.Fleet)
	case r.Setup.Fleet != policy.Fleet{}:
		say("The fleet %s misses the objective.", r.Setup.Fleet)
	case first.Prefill > 0:
		say("Split: the cheapest fleet found has %d prefill and %d decode workers, a ratio of %.2f.", first.Prefill, first.Decode, float64(first.Prefill)/float64(first.Decode))
	default:
		say("Do not split: the cheapest fleet found is colocated.")
	}
	if r.CostGain != nil {
		say("At this rate, the split fleet costs %.2f times the colocated one.", 1 / *r.CostGain)
	} else if r.Setup.Fleet == (policy.Fleet{}) {
		say("No fleet of the other kind was found that meets the objective.")
	}
	switch {
	case r.GoodputGain == nil:
	case r.BreakEven == nil:
		say("With both at their goodput, the split serves %.2f times as much for its cost. It pays at no link speed.", *r.GoodputGain)
	default:
		say("With both at their goodput, the split serves %.2f times as much for its cost. That falls below 1 on a link slower than %s.", *r.GoodputGain, r.BreakEven)
	}
	if r.CostGain != nil && r.GoodputGain != nil && (*r.CostGain > 1) != (*r.GoodputGain > 1) {
		say("The two differ because workers come whole, so the answer can change with the rate.")
	}
	return lines
}
