package compare

import (
	"slices"
	"strconv"

	"github.com/baton/baton/benchmarks/internal/report"
	"github.com/baton/baton/benchmarks/score"
)

// summaryTable is summary.csv, with a row for each metric of each arm in each finding.
func summaryTable(r *Result) report.Table {
	table := report.Table{slices.Concat(axes, []string{"question", "arm", "best_of_family", "figure", "mean", "low", "high", "simulated"})}
	for _, p := range r.Points {
		for _, f := range p.Findings {
			for _, row := range f.Rows {
				for i, v := range row.Values {
					if v != nil {
						table.Add(append(p.values(), f.Question, row.Arm, strconv.FormatBool(row.Best), f.Figures[i],
							report.Exact(v.Value), report.ExactOrBlank(v.Low), report.ExactOrBlank(v.High), strconv.FormatBool(r.Simulated))...)
					}
				}
			}
		}
	}
	return table
}

// runTables are runs.csv, with a row for each run, and requests.csv, with a row for each request.
func runTables(r *Result) (runs, requests report.Table) {
	keys := slices.Concat(axes, []string{"arm", "repeat", "rate", "concurrency"})
	columns := slices.Concat(keys, []string{
		"requests", "errors", "attainment", "requests_per_s", "output_tokens_per_s", "cache_hits", "split_share", "simulated",
	})
	for _, name := range []string{"ttft", "itl", "worst_gap", "tpot", "total"} {
		columns = append(columns, name+"_p50_ms", name+"_p90_ms", name+"_p99_ms")
	}
	runs = report.Table{columns}
	requests = report.Table{slices.Concat(keys, report.SampleColumns())}
	for m := range r.measurements() {
		run := m.run
		key := append(m.values(), m.arm.Name, strconv.Itoa(m.repeat), report.Exact(run.Rate), strconv.Itoa(run.Concurrency))
		row := slices.Concat(key, []string{
			strconv.Itoa(run.Requests), strconv.Itoa(run.Errors), report.Exact(run.Attainment), report.Exact(run.RequestRate),
			report.Exact(run.OutputRate), report.Exact(run.CacheHits), report.ExactOrBlank(run.SplitShare), strconv.FormatBool(run.Simulated),
		})
		for _, d := range []*score.Distribution{run.TTFT, run.ITL, run.WorstGap, run.TPOT, run.Total} {
			if d == nil {
				row = append(row, "", "", "")
			} else {
				row = append(row, report.Exact(d.P50), report.Exact(d.P90), report.Exact(d.P99))
			}
		}
		runs.Add(row...)
		for _, s := range run.Samples {
			requests.Add(slices.Concat(key, report.SampleRow(s, r.Setup.Objectives[0]))...)
		}
	}
	return runs, requests
}
