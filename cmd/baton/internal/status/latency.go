package status

import (
	"fmt"
	"slices"
	"strings"
	"time"

	grpcstatus "google.golang.org/grpc/status"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// shownEvents keeps the workers' events within a screen.
const shownEvents = 5

// Latency describes a gateway's latest requests and what is wrong, or reports activityErr if they could not be read.
func Latency(a *batonv1.Activity, activityErr error) string {
	t := newTable()
	if activityErr != nil {
		t.row("No latencies: " + grpcstatus.Convert(activityErr).Message() + ".")
		return t.String()
	}
	for _, finding := range a.GetFindings() {
		t.row(strings.ToUpper(finding.GetSeverity()) + ": " + finding.GetText())
	}
	classes := a.GetClasses()
	if a.GetUntil() == nil {
		// A gateway of the last release describes only one class.
		classes = []*batonv1.ClassActivity{{Class: a.GetClass(), Ttft: a.GetTtft(), Itl: a.GetItl(), Diagnosis: a.GetDiagnosis()}}
	}
	classes = slices.DeleteFunc(slices.Clone(classes), func(c *batonv1.ClassActivity) bool { return c.GetDiagnosis() == nil })
	if len(classes) == 0 {
		t.row(fmt.Sprintf("No first token in the last %d s.", a.GetWindowSeconds()))
	}
	for _, c := range classes {
		t.row(fmt.Sprintf("%s, %d s", strings.ToUpper(c.GetClass()), a.GetWindowSeconds()), "COUNT", "P50", "P95", "P99", "OBJECTIVE")
		addDistribution(t, "TTFT", c.GetTtft())
		addDistribution(t, "ITL", c.GetItl())
		d := c.GetDiagnosis()
		t.row(fmt.Sprintf("Tail TTFT is %.0f%% %s. %s", 100*d.GetShare(), d.GetStage(), d.GetAdvice()))
	}
	if a.GetWaiting() > 0 {
		t.row(fmt.Sprintf("Without a token yet: %d, for up to %s.", a.GetWaiting(), milliseconds(a.GetLongestWaitMs()/1000)))
	}
	if a.GetUnanswered() > 0 {
		longest := milliseconds(a.GetLongestUnansweredMs() / 1000)
		t.row(fmt.Sprintf("Ended without a token: %d, after up to %s. They count as missed.", a.GetUnanswered(), longest))
	}
	addEvents(t, a)
	return t.String()
}

// addEvents leaves out joins and borrowed roles, which the table of workers shows.
func addEvents(t table, a *batonv1.Activity) {
	events := slices.DeleteFunc(slices.Clone(a.GetWorkerEvents()), func(e *batonv1.WorkerEvent) bool {
		return e.GetKind() == "joined" || e.GetKind() == "borrowed"
	})
	for _, e := range events[:min(shownEvents, len(events))] {
		age := a.GetUntil().AsTime().Sub(e.GetAt().AsTime()).Round(time.Second)
		line := fmt.Sprintf("%s ago, %s %s: %s.", age, e.GetWorker(), e.GetKind(), e.GetCause())
		if e.GetMovedRequests()+e.GetFailedRequests() > 0 {
			line += fmt.Sprintf(" Requests moved: %d, failed: %d.", e.GetMovedRequests(), e.GetFailedRequests())
		}
		t.row(line)
	}
}

func addDistribution(t table, name string, d *batonv1.Distribution) {
	p := d.GetPercentilesMs()
	if p == nil {
		t.row(name, "0", "-", "-", "-", "-")
		return
	}
	objective := "-"
	if d.ObjectiveMs != nil {
		objective = milliseconds(d.GetObjectiveMs() / 1000)
		if !d.GetMet() {
			objective += ", MISSED"
		}
	}
	t.row(name, fmt.Sprint(d.GetCount()),
		milliseconds(p.GetP50()/1000), milliseconds(p.GetP95()/1000), milliseconds(p.GetP99()/1000), objective)
}
