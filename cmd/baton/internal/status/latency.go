package status

import (
	"fmt"
	"strings"

	grpcstatus "google.golang.org/grpc/status"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// Latency describes a gateway's latest requests, or reports activityErr if they could not be read.
func Latency(a *batonv1.Activity, activityErr error) string {
	t := newTable()
	switch d := a.GetDiagnosis(); {
	case activityErr != nil:
		t.row("No latencies: " + grpcstatus.Convert(activityErr).Message() + ".")
	case d == nil:
		t.row(fmt.Sprintf("No first token in the last %d s.", a.GetWindowSeconds()))
	default:
		t.row(fmt.Sprintf("%s, %d s", strings.ToUpper(a.GetClass()), a.GetWindowSeconds()), "COUNT", "P50", "P95", "P99", "OBJECTIVE")
		addDistribution(t, "TTFT", a.GetTtft())
		addDistribution(t, "ITL", a.GetItl())
		t.row(fmt.Sprintf("Tail TTFT is %.0f%% %s. %s", 100*d.GetShare(), d.GetStage(), d.GetAdvice()))
	}
	if a.GetWaiting() > 0 {
		t.row(fmt.Sprintf("Without a token yet: %d, for up to %s.", a.GetWaiting(), milliseconds(a.GetLongestWaitMs()/1000)))
	}
	if a.GetUnanswered() > 0 {
		longest := milliseconds(a.GetLongestUnansweredMs() / 1000)
		t.row(fmt.Sprintf("Ended without a token: %d, after up to %s. They count as missed.", a.GetUnanswered(), longest))
	}
	return t.String()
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
