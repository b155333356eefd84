package relay

import (
	"cmp"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/stats"
)

// timeline gathers what goes into a request's record.
type timeline struct {
	arrived, admitted, tokenized time.Time
	firstToken, lastToken        time.Time
	tokens                       int
	gaps                         []time.Duration
	prefiller, decoder           string
	fallbacks                    []string
	// The first report has the times to the first token; the latest has the counts.
	firstReport, latestReport *batonv1.DecodeReport
}

func (t *timeline) addToken(now time.Time, report *batonv1.DecodeReport) (sinceArrival time.Duration) {
	if t.tokens == 0 {
		t.firstToken, t.firstReport = now, report
	} else {
		t.gaps = append(t.gaps, now.Sub(t.lastToken))
	}
	t.tokens++
	t.lastToken, t.latestReport = now, cmp.Or(report, t.latestReport)
	return now.Sub(t.arrived)
}

func (t *timeline) record() *batonv1.Record {
	report := t.latestReport
	record := &batonv1.Record{
		Route:                "local",
		DecodeWorker:         t.decoder,
		KvBytes:              report.GetKvBytes(),
		PromptTokensOnDecode: report.GetPromptTokensComputed(),
		Preemptions:          report.GetPreemptions(),
		Fallbacks:            t.fallbacks,
		TtftMs:               stats.Milliseconds(t.firstToken.Sub(t.arrived)),
		StagesMs:             t.stages(),
		ItlMs:                stats.Percentiles(t.gaps),
	}
	if report.GetKvBytes() > 0 {
		record.Route, record.PrefillWorker = "split", t.prefiller
	}
	if report.GetFallback() != "" {
		record.Fallbacks = append(record.Fallbacks, "the hand-off from "+t.prefiller+" was given up: "+report.GetFallback())
	}
	return record
}

// stages uses only durations, each from one clock. What no worker accounts for is queue.
func (t *timeline) stages() *batonv1.Stages {
	rest := t.firstToken.Sub(t.arrived).Truncate(time.Microsecond)
	take := func(d time.Duration) *float64 {
		d = min(max(0, d.Truncate(time.Microsecond)), rest)
		rest -= d
		return new(stats.Milliseconds(d))
	}
	return &batonv1.Stages{
		Admit:     take(t.admitted.Sub(t.arrived)),
		Tokenize:  take(t.tokenized.Sub(t.admitted)),
		FirstStep: take(t.firstReport.GetFirstStep().AsDuration()),
		Prefill:   take(t.firstReport.GetPrefill().AsDuration()),
		Transfer:  take(t.firstReport.GetTransfer().AsDuration()),
		Queue:     take(rest),
	}
}
