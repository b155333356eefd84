package compare

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/baton/baton/benchmarks/internal/report"
	"github.com/baton/baton/benchmarks/load"
	"github.com/baton/baton/benchmarks/score"
)

// Finding is all arms under one question: their goodput for an objective, or their figures at one load.
type Finding struct {
	Question string `json:"question"`
	// Figures names the values of each row. The first decides the verdict.
	Figures  []string  `json:"figures"`
	Rows     []Row     `json:"arms"`
	Verdicts []Verdict `json:"verdicts"`

	figures []figure
}

// Row is one arm's figures, as means over the repeats. One that it lacks is nil.
type Row struct {
	Arm string `json:"arm"`
	// Best is set for the one of its family that the verdict takes.
	Best   bool              `json:"best"`
	Values []*score.Interval `json:"values"`
	// Caveat says that the goodput is only bounded.
	Caveat string `json:"caveat,omitempty"`

	family string
	// repeats has each figure's value in every repeat.
	repeats [][]float64
	// Under a Caveat, every repeat's goodput lies between these.
	passed, failed float64
}

// Verdict sets the first arm against another.
type Verdict struct {
	Subject string `json:"subject"`
	Rival   string `json:"rival"`
	// Outcome is "wins", "loses" or "unclear".
	Outcome string `json:"outcome"`
	// Difference is the subject's first figure minus the rival's, paired by repeat.
	Difference score.Interval `json:"difference"`
	Text       string         `json:"text"`
}

const wins, loses, unclear = "wins", "loses", "unclear"

func (c Config) findings(p *point) (findings []Finding) {
	if c.Search || len(c.Rates) > 1 {
		for _, o := range c.Objectives {
			f := find("Goodput at "+o.String(), goodputFigures(o), p.arms)
			for i, a := range p.arms {
				f.Rows[i].bound(a, o)
			}
			findings = append(findings, f.judged())
		}
	}
	// Every arm has these runs, whatever a search went on to.
	for _, run := range p.arms[0].runs[0][:max(1, len(c.Rates))] {
		question := fmt.Sprintf("At %s, for %s", load.Describe(run.Rate, run.Concurrency), c.Objectives[0])
		findings = append(findings, find(question, loadFigures(run.Rate, run.Rate == 0), p.arms).judged())
	}
	return findings
}

func (r *Row) bound(a *arm, o score.Objective) {
	r.passed = math.Inf(1)
	for _, runs := range a.runs {
		g := score.GoodputOf(runs, o)
		r.passed, r.failed = min(r.passed, g.Passed), max(r.failed, cmp.Or(g.Failed, math.Inf(1)))
		switch {
		case g.Passed == 0:
			r.Caveat = fmt.Sprintf("a repeat failed even at %.3g, and counts as 0", g.Failed)
		case g.Failed == 0:
			r.Caveat = fmt.Sprintf("a repeat still passed at %.3g, and counts as that", g.Passed)
		}
	}
}

func find(question string, figures []figure, arms []*arm) Finding {
	f := Finding{Question: question, figures: figures}
	for _, fig := range figures {
		f.Figures = append(f.Figures, fig.name+" ("+fig.unit+")")
	}
	for _, a := range arms {
		row := Row{Arm: a.Name, family: a.family(), Values: make([]*score.Interval, len(figures)), repeats: make([][]float64, len(figures))}
		for i, fig := range figures {
			for _, runs := range a.runs {
				if value := fig.of(runs); value != nil {
					row.repeats[i] = append(row.repeats[i], *value)
				}
			}
			if len(row.repeats[i]) == len(a.runs) {
				row.Values[i] = new(score.Mean(row.repeats[i]))
			}
		}
		f.Rows = append(f.Rows, row)
	}
	return f
}

// order is positive if a is the better: by the first figure, and on a tie by the next.
func (f Finding) order(a, b Row) int {
	for i, fig := range f.figures {
		if a.Values[i] != nil && b.Values[i] != nil && fig.sign*a.Values[i].Value != fig.sign*b.Values[i].Value {
			return cmp.Compare(fig.sign*a.Values[i].Value, fig.sign*b.Values[i].Value)
		}
	}
	return 0
}

func (f Finding) judged() Finding {
	var best []*Row
	for i := range f.Rows {
		row := &f.Rows[i]
		if at := slices.IndexFunc(best, func(b *Row) bool { return b.family == row.family }); at < 0 {
			best = append(best, row)
		} else if f.order(*row, *best[at]) > 0 {
			best[at] = row
		}
	}
	for i, row := range best {
		row.Best = true
		if i > 0 {
			f.Verdicts = append(f.Verdicts, f.verdict(*best[0], *row))
		}
	}
	return f
}

func (f Finding) difference(i int, subject, rival Row) (_ score.Interval, outcome string) {
	if subject.Values[i] == nil || rival.Values[i] == nil || f.figures[i].sign == 0 {
		return score.Interval{}, unclear
	}
	differences := make([]float64, len(subject.repeats[i]))
	for repeat := range differences {
		differences[repeat] = subject.repeats[i][repeat] - rival.repeats[i][repeat]
	}
	switch d := score.Mean(differences); {
	case !d.Above(0) && !d.Below(0):
		return d, unclear
	case d.Above(0) == (f.figures[i].sign > 0):
		return d, wins
	default:
		return d, loses
	}
}

func (f Finding) verdict(subject, rival Row) Verdict {
	v := Verdict{Subject: subject.Arm, Rival: rival.Arm}
	v.Difference, v.Outcome = f.difference(0, subject, rival)
	if subject.Caveat+rival.Caveat != "" && subject.passed < rival.failed && rival.passed < subject.failed {
		v.Outcome = unclear
	}
	ours, theirs := subject.Values[0].Value, rival.Values[0].Value
	opening := map[string]string{wins: "%s beats %s in", loses: "%s loses to %s in", unclear: "%s and %s show no clear difference in"}[v.Outcome]
	if v.Difference.Low == nil {
		opening = "one repeat cannot decide between %s and %s in"
	}
	v.Text = fmt.Sprintf(opening+" %s: %s against %s %s", subject.Arm, rival.Arm, f.figures[0].name, report.Number(ours), report.Number(theirs), f.figures[0].unit)
	if theirs > 0 && ours != theirs {
		v.Text += fmt.Sprintf(", %.2f times", ours/theirs)
	}
	v.Text += "; difference " + report.Interval(v.Difference) + "."
	others := map[string][]string{}
	for i := 1; i < len(f.figures); i++ {
		_, outcome := f.difference(i, subject, rival)
		others[outcome] = append(others[outcome], f.figures[i].name)
	}
	for _, outcome := range []string{wins, loses} {
		if names := others[outcome]; names != nil {
			v.Text += fmt.Sprintf(" %s %s in %s.", subject.Arm, outcome, strings.Join(names, ", "))
		}
	}
	return v
}
