package plan

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/dustin/go-humanize/english"

	"github.com/baton/baton/benchmarks/internal/report"
	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/route"
)

// Result is a prediction.
type Result struct {
	report.Header
	Prediction bool `json:"prediction"`
	// Fleets begins with the recommended fleet, or with the fleet that was given. If there is a second, one is split and one colocated.
	Fleets []Fleet `json:"fleets"`
	// Others are the runners-up: the best colocated fleet for each other size of worker, and the best split one for each other setting.
	Others []Fleet `json:"other_fleets,omitempty"`
	Ratios []Ratio `json:"ratios,omitempty"`
	// CostGain is the colocated fleet's cost divided by the split fleet's.
	CostGain *float64 `json:"cost_gain,omitempty"`
	// GoodputGain is the split fleet's goodput per unit of cost, divided by that of Rival, the colocated fleet for which that is highest.
	GoodputGain *float64 `json:"goodput_gain,omitempty"`
	GainRange   *Range   `json:"goodput_gain_range,omitempty"`
	Rival       string   `json:"rival,omitempty"`
	// BreakEven is the link speed below which GoodputGain falls under 1. It is nil if the gain is under 1 at any speed, and 0 if at none.
	BreakEven      *kvtransfer.Rate `json:"break_even_link,omitempty"`
	BreakEvenRange *LinkRange       `json:"break_even_link_range,omitempty"`
	Helm           string           `json:"helm_values"`
	Notes          []string         `json:"notes"`
	Setup          Setup            `json:"setup"`

	requestsAt func(rate float64) []workload.Request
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
	Limit   *Limit      `json:"limit,omitempty"`
	Ranges  Ranges      `json:"ranges,omitzero"`
	score.Summary

	design design
}

func (f Fleet) goodputOrZero() float64 {
	if f.Goodput == nil {
		return 0
	}
	return *f.Goodput
}

// shortName tells the fleets of one result apart, in a table or a figure.
func (f Fleet) shortName() string {
	switch {
	case f.Prefill == 0:
		return fmt.Sprintf("colocated %d on %s", f.Decode, f.Decoder)
	case f.Prefiller.String() == f.Decoder.String():
		return fmt.Sprintf("%s %s on %s", f.design.kind(), f.design.Fleet, f.Decoder)
	default:
		return fmt.Sprintf("%s %s on %s and %s", f.design.kind(), f.design.Fleet, f.Prefiller, f.Decoder)
	}
}

// inWords describes the fleet for someone who is to set it up.
func (f Fleet) inWords() string {
	workers := func(count int, role string, m *machine) string {
		return english.Plural(count, role+" worker", "") + " of " + english.Plural(m.gpuCount(), "GPU", "GPUs")
	}
	if f.Prefill == 0 {
		return fmt.Sprintf("%s (--chunk %s)", workers(f.Decode, "colocated", f.Decoder), f.Chunk)
	}
	return fmt.Sprintf("the ratio %s, which is %s and %s (--split %s --roles %s)", f.design.Fleet,
		workers(f.Prefill, "prefill", f.Prefiller), workers(f.Decode, "decode", f.Decoder), f.Split, cmp.Or(f.Roles, route.Fixed))
}

// Ratio is one way to divide the GPUs between the roles, with its goodput under some of the gateway's settings.
type Ratio struct {
	Fleet    policy.Fleet  `json:"fleet"`
	Goodputs []kindGoodput `json:"goodputs"`
}

type kindGoodput struct {
	Kind    string  `json:"kind"`
	Goodput float64 `json:"goodput"`
}

// Setup is everything that a result depends on.
type Setup struct {
	report.Origin
	Config
	Hardware *hardware        `json:"hardware"`
	Link     kvtransfer.Rate  `json:"link"`
	Workload *workload.Source `json:"workload"`
}

// splitAndColocated returns the two Fleets by their kind. One that the result lacks is the zero value.
func (r *Result) splitAndColocated() (split, colocated Fleet) {
	for _, f := range r.Fleets {
		if f.Prefill > 0 {
			split = f
		} else {
			colocated = f
		}
	}
	return split, colocated
}

// Text returns the report for a terminal.
func (r *Result) Text() string { return pageOf(r).Text() }

// JSON returns the whole result.
func (r *Result) JSON() (string, error) { return report.JSON(r) }

func (r *Result) save(out report.Folder) (err error) {
	if out == "" {
		return nil
	}
	page := pageOf(r)
	page.Setup, err = report.JSON(r.Setup)
	return errors.Join(err, report.WriteJSON(out, "plan.json", r), out.WriteText("values.yaml", r.Helm), out.WritePage(page),
		saveExperiment(r, out))
}
