package plan

import (
	"errors"
	"fmt"
	"strings"

	"github.com/baton/baton/benchmarks/internal/report"
	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/policy/route"
)

// Result is a prediction.
type Result struct {
	report.Header
	Prediction bool `json:"prediction"`
	// Fleets begins with the recommended fleet, or with the fleet that was given. If there is a second, one is split and one colocated.
	Fleets []Fleet `json:"fleets"`
	// CostGain is the colocated fleet's cost divided by the split fleet's.
	CostGain *float64 `json:"cost_gain,omitempty"`
	// GoodputGain is the split fleet's goodput per unit of cost, divided by the colocated fleet's.
	GoodputGain *float64 `json:"goodput_gain,omitempty"`
	// BreakEven is the link speed below which GoodputGain falls under 1. It is nil if the gain is under 1 at any speed, and 0 if at none.
	BreakEven *kvtransfer.Rate `json:"break_even_link,omitempty"`
	Helm      string           `json:"helm_values"`
	Notes     []string         `json:"notes"`
	Setup     Setup            `json:"setup"`
}

// Fleet is a fleet with its predicted figures at the planned rate.
type Fleet struct {
	Prefill   int         `json:"prefill_workers"`
	Decode    int         `json:"decode_workers"`
	Prefiller *machine    `json:"prefill_on,omitempty"`
	Decoder   *machine    `json:"decode_on"`
	Split     route.Split `json:"split"`
	// Roles is elastic if workers are lent to the other role, and otherwise empty.
	Roles   route.Roles `json:"roles,omitempty"`
	Chunk   string      `json:"chunk"`
	Cost    float64     `json:"cost_per_hour"`
	Goodput *float64    `json:"goodput,omitempty"`
	score.Summary

	design design
}

func (f Fleet) goodputOrZero() float64 {
	if f.Goodput == nil {
		return 0
	}
	return *f.Goodput
}

func (f Fleet) name() string {
	if f.Prefill == 0 {
		return fmt.Sprintf("colocated: %d on %s, chunk %s", f.Decode, f.Decoder, f.Chunk)
	}
	kind := "split"
	if f.Roles == route.Elastic {
		kind = "elastic split"
	}
	return fmt.Sprintf("%s %d:%d: prefill on %s, decode on %s", kind, f.Prefill, f.Decode, f.Prefiller, f.Decoder)
}

// Setup is everything that a result depends on.
type Setup struct {
	report.Origin
	Config
	Hardware *hardware        `json:"hardware"`
	Link     kvtransfer.Rate  `json:"link"`
	Workload *workload.Source `json:"workload"`
}

// Text returns the report for a terminal.
func (r *Result) Text() string { return r.page().Text() }

// JSON returns the whole result.
func (r *Result) JSON() (string, error) { return report.JSON(r) }

func (r *Result) save(out report.Folder) error {
	if out == "" {
		return nil
	}
	return errors.Join(report.WriteJSON(out, "plan.json", r), out.WriteText("values.yaml", r.Helm))
}

func (r *Result) page() report.Page {
	s := r.Setup
	link := "unlimited"
	if s.Link != 0 {
		link = s.Link.String()
	}
	fleets := report.Section{
		Heading: fmt.Sprintf("%s at %s requests/s, for %.0f%% within %s; each worker's link: %s",
			s.Hardware.Model, report.Number(s.Rate), 100*score.Target, s.Objective, link),
		Table: report.Table{{"fleet", "cost/h", "attainment", "p90 ms: TTFT", "TPOT", "worst gap", "cache hits", "goodput"}},
	}
	for _, f := range r.Fleets {
		fleets.Table.Add(f.name(), report.Number(f.Cost), report.Percent(f.Attainment),
			report.P90(f.TTFT), report.P90(f.TPOT), report.P90(f.WorstGap), report.Percent(f.CacheHits), report.Optional(f.Goodput))
	}
	return report.Page{
		Title: fmt.Sprintf("A prediction, from a simulation of %d requests; nothing here was measured", r.Fleets[0].Requests),
		Sections: []report.Section{
			fleets,
			{Lines: r.conclusions()},
			{Heading: "Helm values", Lines: strings.Split(strings.TrimSpace(strings.TrimPrefix(r.Helm, helmComment)), "\n")},
			{Heading: "Notes", Lines: r.Notes},
		},
	}
}

func (r *Result) conclusions() (lines []string) {
	say := func(format string, values ...any) { lines = append(lines, fmt.Sprintf(format, values...)) }
	first := r.Fleets[0]
	searched := r.Setup.searches()
	switch {
	case !searched && first.Attainment >= score.Target:
		say("The fleet %s meets the objective.", r.Setup.Fleet)
	case !searched:
		say("The fleet %s misses the objective.", r.Setup.Fleet)
	case first.Prefill > 0:
		say("Split: the cheapest fleet found has %d prefill and %d decode workers, a ratio of %.2f.",
			first.Prefill, first.Decode, float64(first.Prefill)/float64(first.Decode))
	default:
		say("Do not split: the cheapest fleet found is colocated.")
	}
	if r.CostGain != nil {
		say("At this rate, the split fleet costs %.2f times the colocated one.", 1 / *r.CostGain)
	} else if searched {
		say("No fleet of the other kind was found that meets the objective.")
	}
	switch {
	case r.GoodputGain == nil:
	case r.BreakEven == nil:
		say("With both at their goodput, the split serves %.2f times as much for its cost. It pays at no link speed.", *r.GoodputGain)
	case *r.BreakEven == 0:
		say("With both at their goodput, the split serves %.2f times as much for its cost. No link is too slow for it.", *r.GoodputGain)
	default:
		say("With both at their goodput, the split serves %.2f times as much for its cost. That falls below 1 on a link slower than %s.",
			*r.GoodputGain, r.BreakEven)
	}
	if r.CostGain != nil && r.GoodputGain != nil && (*r.CostGain > 1) != (*r.GoodputGain > 1) {
		say("The two differ because workers come whole, so the answer can change with the rate.")
	}
	return lines
}
