package relay

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/baton/baton/gateway/internal/observe"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/stats"
)

// timeline gathers what goes into the record of one prompt.
type timeline struct {
	history
	answeredBy string
	tokenizing time.Duration
	firstToken time.Time
	lastTokens map[int32]time.Time // of each answer
	gaps       []time.Duration
	prefiller  string
	decoder    *batonv1.Worker
	reason     string
	predicted  *float64
	// The first report has the times to the first token; the latest has the counts.
	firstReport, latestReport *batonv1.DecodeReport
	remote                    bool
	throttled                 []string
	// observed is set after the first token, and finished is the record since the latest token, if one was made.
	observed *observe.Prompt
	finished *batonv1.Record
}

// history is what happened to a request before its model was settled.
type history struct {
	arrived, admitted   time.Time
	coldStart           time.Duration
	class               policy.Class
	fallbacks, warnings []string
	watch               *observe.Request
}

func (h *history) fallBack(kind observe.Fallback, reason string) {
	h.fallbacks = append(h.fallbacks, reason)
	h.watch.FellBack(kind, reason)
}

func (h *history) warn(format string, values ...any) {
	h.warnings = append(h.warnings, fmt.Sprintf(format, values...))
}

func newTimeline(h history, answeredBy string) *timeline {
	h.fallbacks, h.warnings = slices.Clone(h.fallbacks), slices.Clone(h.warnings)
	return &timeline{history: h, answeredBy: answeredBy, lastTokens: map[int32]time.Time{}}
}

func (t *timeline) begun() bool { return !t.firstToken.IsZero() }

func (t *timeline) addPlan(plan policy.Plan) {
	t.decoder, t.prefiller, t.reason = plan.Decode.Worker, "", plan.Reason
	t.predicted = new(stats.Milliseconds(time.Since(t.arrived) + policy.Duration(plan.TTFT)))
	if plan.Obstacle != nil {
		t.fallBack(observe.OfPrefill, plan.Obstacle.Error())
	}
	t.throttled = nil
	for _, c := range []*policy.Candidate{plan.Prefill.Candidate, plan.Decode.Candidate} {
		if c != nil && policy.Slowdown(c.Worker) > 1 {
			t.throttled = append(t.throttled, c.GetId())
		}
	}
}

func (t *timeline) addReport(report *batonv1.DecodeReport) {
	t.firstReport, t.latestReport = cmp.Or(t.firstReport, report), cmp.Or(report, t.latestReport)
}

// addToken returns the milliseconds since the request arrived.
func (t *timeline) addToken(answer int32) float64 {
	now := time.Now()
	if last, ok := t.lastTokens[answer]; ok {
		t.gaps = append(t.gaps, now.Sub(last))
		t.observed.Gap(now, now.Sub(last))
	}
	t.firstToken, t.lastTokens[answer], t.finished = cmp.Or(t.firstToken, now), now, nil
	return stats.Milliseconds(now.Sub(t.arrived))
}

// observeFirst follows the sending of every token, so that the first does not wait for it.
func (t *timeline) observeFirst(promptTokens int) {
	if t.observed == nil && t.watch != nil && t.begun() {
		t.observed = t.watch.FirstToken(t.record(), promptTokens)
	}
}

// observeEnd follows the prompt's last token, or its failure.
func (t *timeline) observeEnd() {
	if t.observed == nil {
		return
	}
	for _, failure := range t.latestReport.GetCacheFailures() {
		t.watch.FellBack(observe.OfCache, failure)
	}
	if reason := t.latestReport.GetFallback(); reason != "" {
		t.watch.FellBack(observe.OfHandOff, reason)
	}
	t.observed.End(t.record(), t.gaps)
}

// record must not be changed.
func (t *timeline) record() *batonv1.Record {
	if t.finished != nil {
		return t.finished
	}
	report := t.latestReport
	record := &batonv1.Record{
		Route:                "local",
		DecodeWorker:         t.decoder.GetId(),
		KvBytes:              report.GetKvBytes(),
		PromptTokensOnDecode: report.GetPromptTokensComputed(),
		Preemptions:          report.GetPreemptions(),
		Fallbacks:            slices.Concat(t.fallbacks, report.GetCacheFailures()),
		AnsweredBy:           t.answeredBy,
		TtftMs:               stats.Milliseconds(t.firstToken.Sub(t.arrived)),
		StagesMs:             t.stages(),
		ItlMs:                stats.Percentiles(t.gaps),
		Class:                string(t.class),
		Reason:               t.reason,
		PredictedTtftMs:      t.predicted,
		Cache:                t.firstReport.GetCache(),
		KvType:               t.decoder.GetFingerprint().GetKvType(),
		WireKvType:           report.GetWireKvType(),
		DraftedTokens:        report.GetDraftedTokens(),
		AcceptedTokens:       report.GetAcceptedTokens(),
		Simulated:            t.decoder.GetSimulated(),
		Warnings:             t.warnings,
		TraceId:              t.watch.TraceID(),
		ThrottledWorkers:     t.throttled,
	}
	if t.finished = record; t.remote {
		record.Route, record.StagesMs = "remote", nil
	}
	if report != nil && report.EnergyJoules != nil {
		record.EnergyJoules, record.JoulesPerToken = report.EnergyJoules, new(report.GetEnergyJoules()/float64(len(t.lastTokens)+len(t.gaps)))
	}
	if t.coldStart > 0 {
		record.ColdStartMs = new(stats.Milliseconds(t.coldStart))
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
		Tokenize:  take(t.tokenizing),
		FirstStep: take(t.firstReport.GetFirstStep().AsDuration()),
		Prefill:   take(t.firstReport.GetPrefill().AsDuration()),
		Transfer:  take(t.firstReport.GetTransfer().AsDuration()),
		Queue:     take(rest),
	}
}
