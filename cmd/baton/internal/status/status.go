// Package status shows a gateway's latencies, its workers and their GPUs, and how many workers the load needs.
package status

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/dustin/go-humanize"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/term/plaintext"
)

// sampleTokens is the prompt length for which speeds are shown.
const sampleTokens = 1024

// Text returns tables for people to read.
func Text(s *batonv1.FleetStatus) string {
	if len(s.GetWorkers())+len(s.GetReplicas()) == 0 {
		return "No worker is warm yet.\n"
	}
	workers := slices.Clone(s.GetWorkers())
	slices.SortStableFunc(workers, func(a, b *batonv1.Worker) int {
		return cmp.Or(cmp.Compare(a.GetModel(), b.GetModel()), cmp.Compare(b.GetRole(), a.GetRole()))
	})
	t := newTable()
	row := t.row
	row("WORKER", "MODEL", "RUNNING", "WAITING", "KV", "KV USED", "CACHE", "TOKENS/S", "PREFILL 1K", "STEP AT 1K")
	for _, w := range workers {
		load, capacity := w.GetLoad(), w.GetCapacity()
		row(w.GetId(), w.GetModel(), fmt.Sprint(load.GetRunning()), fmt.Sprint(load.GetWaiting()), w.GetFingerprint().GetKvType(),
			fmt.Sprintf("%d%%", 100*int(load.GetReservedKvTokens())/max(1, int(capacity.GetKvTokens()))), cache(w),
			fmt.Sprintf("%.1f", rate(w)),
			milliseconds(cost.PrefillTime(w.GetCosts(), 0, sampleTokens, int(capacity.GetBatchTokens()))), step(w))
	}
	row()
	row("MODEL", "ROLE", "READY", "DESIRED")
	for _, r := range s.GetReplicas() {
		row(r.GetModel(), r.GetRole(), fmt.Sprint(r.GetReady()), fmt.Sprint(r.GetDesired()))
	}
	row()
	addGPUs(t, workers, s.GetGpuAdvice())
	for _, w := range workers {
		row(w.GetId() + ": " + notes(w))
	}
	return t.String()
}

// table lines up the cells of neighbouring rows, and removes control characters, since the cells come from other machines.
type table struct {
	text    *strings.Builder
	columns *tabwriter.Writer
}

func newTable() table {
	text := new(strings.Builder)
	return table{text, tabwriter.NewWriter(text, 0, 0, 2, ' ', 0)}
}

func (t table) row(cells ...string) {
	for i, cell := range cells {
		cells[i] = strings.Join(strings.Fields(cell), " ")
	}
	_, _ = fmt.Fprintln(t.columns, strings.Join(cells, "\t"))
}

func (t table) String() string {
	_ = t.columns.Flush()
	return plaintext.Printable(t.text.String())
}

// rate returns the prompt tokens a second of a prefill worker, and the generated tokens a second of a decode worker.
func rate(w *batonv1.Worker) float64 {
	if w.GetRole() == roles.Prefill {
		return w.GetRates().GetPromptTokensPerSecond()
	}
	return w.GetRates().GetGeneratedTokensPerSecond()
}

func milliseconds(seconds float64) string { return fmt.Sprintf("%.1f ms", 1000*seconds) }

func step(w *batonv1.Worker) string {
	if w.GetRole() != roles.Decode && !w.GetElastic() {
		return "-"
	}
	return milliseconds(cost.StepTime(w.GetCosts(), 1, sampleTokens))
}

func cache(w *batonv1.Worker) string {
	part := func(used, all int64) string {
		return humanize.IBytes(uint64(used)) + " of " + humanize.IBytes(uint64(all))
	}
	if w.GetServer() != nil {
		return "-"
	}
	text := part(w.GetLoad().GetCachedBytes(), w.GetCapacity().GetStoreBytes())
	if disk := w.GetCapacity().GetDiskBytes(); disk > 0 {
		text += ", disk " + part(w.GetLoad().GetDiskBytes(), disk)
	}
	return text
}

func notes(w *batonv1.Worker) string {
	parts := []string{w.GetPlacement()}
	if fault := w.GetDraining(); fault != "" {
		parts = append(parts, "DRAINING, since "+fault)
	}
	if w.GetPartner() != "" {
		parts = append(parts, "shares its device and weights with the other role")
	}
	if total := w.GetCounters().GetBorrowedSequences(); total > 0 {
		parts = append(parts, fmt.Sprintf("borrowed for %s: %d now, %d in all", borrowedFor(w), w.GetLoad().GetBorrowed(), total))
	}
	if w.GetRestarts() > 0 {
		parts = append(parts, fmt.Sprintf("restart %d, after %s", w.GetRestarts(), w.GetLastError()))
	}
	if reason := w.GetKvTypeReason(); reason != "" {
		parts = append(parts, w.GetFingerprint().GetKvType()+" KV because "+reason)
	}
	if how := w.GetSpeculation(); how != "" {
		parts = append(parts, "speculates by "+how)
	}
	return strings.Join(parts, "; ")
}

func borrowedFor(w *batonv1.Worker) string {
	if w.GetRole() == roles.Prefill {
		return "streams"
	}
	return "prefill jobs"
}
