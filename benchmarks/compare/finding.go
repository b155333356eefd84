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

// Finding compares all arms on one question: their goodput under an objective, or their metrics at one load.
type Finding struct {
	Question string `json:"question"`
	// Figures names the metrics, which are the values of each row. The first decides the verdicts.
	Figures  []string  `json:"figures"`
	Rows     []Row     `json:"arms"`
	Verdicts []Verdict `json:"verdicts"`
	// Winner is the arm that clearly beats the best of every other family, if one does. Headline says who leads, and by how much.
	Winner   string   `json:"winner,omitempty"`
	Headline []string `json:"headline"`

	metrics []metric
}

// Row has one arm's metrics, as means over the repeats. A metric that some repeat lacks is nil.
type Row struct {
	Arm string `json:"arm"`
	// Best is set if this arm is the best of its family, and so stands for the family in the verdicts.
	Best   bool              `json:"best"`
	Values []*score.Interval `json:"values"`
	// Caveat, if set, says that a repeat found only an upper or a lower bound for the goodput.
	Caveat string `json:"caveat,omitempty"`

	family string
	// repeats has, for each metric, its value in every repeat.
	repeats [][]float64
	// Every repeat's goodput lies between these two rates. They matter only where there is a Caveat.
	passed, failed float64
}

// Verdict compares the first arm, which is the subject, with a rival.
type Verdict struct {
	Subject string `json:"subject"`
	Rival   string `json:"rival"`
	// Outcome is "wins", "loses" or "unclear".
	Outcome string `json:"outcome"`
	// Difference is the subject's first metric minus the rival's, paired by repeat.
	Difference score.Interval `json:"difference"`
	Text       string         `json:"text"`
}

const wins, loses, unclear = "wins", "loses", "unclear"

func findingsAt(c Config, p *point) (findings []Finding) {
	if c.Search || len(c.Rates) > 1 {
		for _, o := range c.Objectives {
			f := newFinding("Goodput at "+o.String(), goodputMetrics(o), p.arms)
			for i, a := range p.arms {
				f.Rows[i].setGoodputBounds(a, o)
			}
			findings = append(findings, f.withVerdicts())
		}
	}
	// All arms have these first runs in common. After them, a search tries different rates for each arm.
	for _, run := range p.arms[0].runs[0][:max(1, len(c.Rates))] {
		question := fmt.Sprintf("At %s, for %s", load.Describe(run.Rate, run.Concurrency), c.Objectives[0])
		findings = append(findings, newFinding(question, loadMetrics(run.Rate), p.arms).withVerdicts())
	}
	return findings
}

func (r *Row) setGoodputBounds(a *arm, o score.Objective) {
	r.passed = math.Inf(1)
	for _, runs := range a.runs {
		g := score.GoodputOf(runs, o)
		r.passed = min(r.passed, g.Passed)
		r.failed = max(r.failed, cmp.Or(g.Failed, math.Inf(1)))
		switch {
		case g.Passed == 0:
			r.Caveat = fmt.Sprintf("a repeat failed even at %.3g, and counts as 0", g.Failed)
		case g.Failed == 0:
			r.Caveat = fmt.Sprintf("a repeat still passed at %.3g, and counts as that", g.Passed)
		}
	}
}

func newFinding(question string, metrics []metric, arms []*arm) Finding {
	f := Finding{Question: question, metrics: metrics}
	for _, m := range metrics {
		f.Figures = append(f.Figures, m.name+" ("+m.unit+")")
	}
	for _, a := range arms {
		row := Row{Arm: a.Name, family: a.family(), Values: make([]*score.Interval, len(metrics)), repeats: make([][]float64, len(metrics))}
		for i, m := range metrics {
			for _, runs := range a.runs {
				if value := m.of(runs); value != nil {
					row.repeats[i] = append(row.repeats[i], *value)
				}
			}
			if len(row.repeats[i]) == len(a.runs) {
				row.Values[i] = new(m.mean(row.repeats[i]))
			}
		}
		f.Rows = append(f.Rows, row)
	}
	return f
}

// compareRows is positive if a is the better row: by the first metric, and on a tie by the next.
func (f Finding) compareRows(a, b Row) int {
	for i, m := range f.metrics {
		if a.Values[i] == nil || b.Values[i] == nil {
			continue
		}
		if order := cmp.Compare(float64(m.direction)*a.Values[i].Value, float64(m.direction)*b.Values[i].Value); order != 0 {
			return order
		}
	}
	return 0
}

// withVerdicts marks each family's best row, and compares the first family's best with each of the others.
func (f Finding) withVerdicts() Finding {
	var best []*Row
	for i := range f.Rows {
		row := &f.Rows[i]
		if at := slices.IndexFunc(best, func(b *Row) bool { return b.family == row.family }); at < 0 {
			best = append(best, row)
		} else if f.compareRows(*row, *best[at]) > 0 {
			best[at] = row
		}
	}
	for i, row := range best {
		row.Best = true
		if i > 0 {
			f.Verdicts = append(f.Verdicts, f.verdict(*best[0], *row))
		}
	}
	slices.SortStableFunc(best, func(a, b *Row) int { return f.compareRows(*b, *a) })
	leader := *best[0]
	if !slices.ContainsFunc(best[1:], func(rival *Row) bool { return f.verdict(leader, *rival).Outcome != wins }) {
		f.Winner = leader.Arm
	}
	f.Headline = f.headline(leader, *best[1])
	return f
}

// headline compares the best arm with the best of the other families: in the deciding metric, and then in each that clearly differs.
func (f Finding) headline(leader, second Row) []string {
	margin := func(i int) string {
		ours, theirs := leader.Values[i].Value, second.Values[i].Value
		m := f.metrics[i]
		text := fmt.Sprintf("%s is %s against %s", m.name, m.format(ours), m.format(theirs))
		if ours > 0 && theirs > 0 {
			text += fmt.Sprintf(", or %.2f times", ours/theirs)
		}
		return text
	}
	difference, _ := f.difference(0, leader, second)
	first := f.metrics[0]
	var text string
	switch {
	case f.Winner != "":
		text = fmt.Sprintf("%s wins, ahead of %s: its %s.", leader.Arm, second.Arm, margin(0))
	case difference.Value == 0:
		text = fmt.Sprintf("No winner: %s and %s tie in %s, at %s.", leader.Arm, second.Arm, first.name, first.format(leader.Values[0].Value))
	case difference.Low == nil:
		text = fmt.Sprintf("%s leads %s in a single repeat, which cannot decide: its %s.", leader.Arm, second.Arm, margin(0))
	default:
		text = fmt.Sprintf("No clear winner: %s leads %s, but not beyond doubt. Its %s.", leader.Arm, second.Arm, margin(0))
	}
	if leader.Caveat != "" || second.Caveat != "" {
		text += " The rates that were tried only bound that figure."
	}
	lines := []string{text}
	for i := 1; i < len(f.metrics); i++ {
		switch _, outcome := f.difference(i, leader, second); outcome {
		case wins:
			lines = append(lines, fmt.Sprintf("For %s, %s, which is clearly better.", leader.Arm, margin(i)))
		case loses:
			lines = append(lines, fmt.Sprintf("For %s, %s, which is clearly worse.", leader.Arm, margin(i)))
		}
	}
	return lines
}

// difference compares two rows in metric i. The outcome is clear only if the interval of their paired differences excludes 0.
func (f Finding) difference(i int, subject, rival Row) (_ score.Interval, outcome string) {
	if subject.Values[i] == nil || rival.Values[i] == nil || f.metrics[i].direction == informational {
		return score.Interval{}, unclear
	}
	differences := make([]float64, len(subject.repeats[i]))
	for repeat := range differences {
		differences[repeat] = subject.repeats[i][repeat] - rival.repeats[i][repeat]
	}
	d := f.metrics[i].meanDifference(differences)
	switch {
	case !d.Above(0) && !d.Below(0):
		return d, unclear
	case d.Above(0) == (f.metrics[i].direction == higherIsBetter):
		return d, wins
	default:
		return d, loses
	}
}

func (f Finding) verdict(subject, rival Row) Verdict {
	v := Verdict{Subject: subject.Arm, Rival: rival.Arm}
	v.Difference, v.Outcome = f.difference(0, subject, rival)
	onlyBounded := subject.Caveat != "" || rival.Caveat != ""
	boundsOverlap := subject.passed < rival.failed && rival.passed < subject.failed
	if onlyBounded && boundsOverlap {
		v.Outcome = unclear
	}
	ours, theirs := subject.Values[0].Value, rival.Values[0].Value
	var opening string
	switch {
	case v.Difference.Low == nil:
		opening = fmt.Sprintf("one repeat cannot decide between %s and %s", subject.Arm, rival.Arm)
	case v.Outcome == wins:
		opening = fmt.Sprintf("%s beats %s", subject.Arm, rival.Arm)
	case v.Outcome == loses:
		opening = fmt.Sprintf("%s loses to %s", subject.Arm, rival.Arm)
	default:
		opening = fmt.Sprintf("%s and %s show no clear difference", subject.Arm, rival.Arm)
	}
	v.Text = fmt.Sprintf("%s in %s: %s against %s %s", opening, f.metrics[0].name,
		report.Number(ours), report.Number(theirs), f.metrics[0].unit)
	if theirs > 0 && ours != theirs {
		v.Text += fmt.Sprintf(", %.2f times", ours/theirs)
	}
	v.Text += "; difference " + report.Interval(v.Difference) + "."
	others := map[string][]string{}
	for i := 1; i < len(f.metrics); i++ {
		_, outcome := f.difference(i, subject, rival)
		others[outcome] = append(others[outcome], f.metrics[i].name)
	}
	for _, outcome := range []string{wins, loses} {
		if names := others[outcome]; names != nil {
			v.Text += fmt.Sprintf(" %s %s in %s.", subject.Arm, outcome, strings.Join(names, ", "))
		}
	}
	return v
}
