package relay

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/baton/baton/gateway/internal/observe"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/telemetry/stats"
)

// maxFallbacks keeps a record short.
const maxFallbacks = 32

// timeline gathers what goes into the record of one prompt.
type timeline struct {
	history
	answeredBy            string
	tokenizing            time.Duration
	firstToken, lastToken time.Time
	lastTokens            map[int32]time.Time // of each answer
	gaps                  []time.Duration
	prefiller             string
	decoder               *batonv1.Worker
	reason                string
	predicted             *float64
	// The first report has the times to the first token; the latest has the counts.
	firstReport, latestReport *batonv1.DecodeReport
	hits                      *batonv1.CacheHits
	// earlier sums the reports of the workers that it has left, and tokensBefore their tokens.
	earlier      *batonv1.DecodeReport
	tokensBefore int
	migrations   int32
	// splitBy is the prefill worker of those.
	splitBy   string
	remote    bool
	throttled []string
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
	if len(h.fallbacks) < maxFallbacks {
		h.fallbacks = append(h.fallbacks, reason)
	}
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

func (t *timeline) tokens() int { return len(t.lastTokens) + len(t.gaps) }

func (t *timeline) addPlan(plan route.Plan) {
	t.decoder, t.prefiller = plan.Decode.Worker, ""
	if !t.begun() {
		t.reason, t.predicted = plan.Reason, new(stats.Milliseconds(time.Since(t.arrived)+cost.Duration(plan.TTFT)))
	}
	if plan.Obstacle != nil {
		t.fallBack(observe.OfPrefill, plan.Obstacle.Error())
	}
	t.throttled = nil
	for _, c := range []*route.Candidate{plan.Prefill.Candidate, plan.Decode.Candidate} {
		if c != nil && route.Slowdown(c.Worker) > 1 {
			t.throttled = append(t.throttled, c.GetId())
		}
	}
}

// addReport returns the prompt's cache hits, once. A server may tell them only with the last token.
func (t *timeline) addReport(report *batonv1.DecodeReport) *batonv1.CacheHits {
	t.firstReport, t.latestReport = cmp.Or(t.firstReport, report), cmp.Or(report, t.latestReport)
	if t.hits != nil || t.tokensBefore > 0 {
		return nil
	}
	t.hits = report.GetCache()
	return t.hits
}

// addToken returns the milliseconds since the request arrived.
func (t *timeline) addToken(answer int32) float64 {
	if t.tokensBefore > 0 && t.tokensBefore == t.tokens() {
		t.migrations++
	}
	now := time.Now()
	if last, ok := t.lastTokens[answer]; ok {
		t.gaps = append(t.gaps, now.Sub(last))
		t.observed.Gap(now, now.Sub(last))
	}
	t.firstToken, t.lastToken, t.lastTokens[answer], t.finished = cmp.Or(t.firstToken, now), now, now, nil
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
	t.observed.End(t.record(), t.gaps)
	t.closeReport()
}

func (t *timeline) givenUp(reason string) string {
	return "the hand-off from " + t.prefiller + " was given up: " + reason
}

func (t *timeline) giveUpHandOff(reason string) { t.fallBack(observe.OfHandOff, t.givenUp(reason)) }

// closeReport counts the present worker's fallbacks, and keeps its figures.
func (t *timeline) closeReport() {
	report := t.latestReport
	for _, failure := range report.GetCacheFailures() {
		t.fallBack(observe.OfCache, failure)
	}
	if report.GetFallback() != "" {
		t.giveUpHandOff(report.GetFallback())
	}
	if handedOver(report) {
		t.splitBy = t.prefiller
	}
	t.earlier, t.latestReport, t.finished = sum(t.earlier, report), nil, nil
}

// leaveDecoder takes in why an attempt ended.
func (t *timeline) leaveDecoder(err error) {
	kind := observe.OfDecode
	t.closeReport()
	if t.tokens() > t.tokensBefore {
		kind, t.tokensBefore = observe.OfStream, t.tokens()
	}
	t.fallBack(kind, AsError(err).withoutText())
}

// sum adds up the counts of two workers' reports.
func sum(a, b *batonv1.DecodeReport) *batonv1.DecodeReport {
	if a == nil || b == nil {
		return cmp.Or(a, b)
	}
	both := &batonv1.DecodeReport{
		KvBytes: a.GetKvBytes() + b.GetKvBytes(), ByTicket: a.GetByTicket() || b.GetByTicket(), WireKvType: cmp.Or(b.GetWireKvType(), a.GetWireKvType()),
		PromptTokensComputed: a.GetPromptTokensComputed() + b.GetPromptTokensComputed(), Preemptions: a.GetPreemptions() + b.GetPreemptions(),
		DraftedTokens: a.GetDraftedTokens() + b.GetDraftedTokens(), AcceptedTokens: a.GetAcceptedTokens() + b.GetAcceptedTokens(),
	}
	if a.EnergyJoules != nil && b.EnergyJoules != nil {
		both.EnergyJoules = new(a.GetEnergyJoules() + b.GetEnergyJoules())
	}
	return both
}

// record must not be changed.
func (t *timeline) record() *batonv1.Record {
	if t.finished != nil {
		return t.finished
	}
	latest, report := t.latestReport, sum(t.earlier, t.latestReport)
	record := &batonv1.Record{
		Route:                "local",
		DecodeWorker:         t.decoder.GetId(),
		KvBytes:              report.GetKvBytes(),
		PromptTokensOnDecode: report.GetPromptTokensComputed(),
		Preemptions:          report.GetPreemptions(),
		Fallbacks:            slices.Concat(t.fallbacks, latest.GetCacheFailures()),
		Migrations:           t.migrations,
		AnsweredBy:           t.answeredBy,
		TtftMs:               stats.Milliseconds(t.firstToken.Sub(t.arrived)),
		StagesMs:             t.stages(),
		ItlMs:                stats.Percentiles(t.gaps),
		Class:                string(t.class),
		Reason:               t.reason,
		PredictedTtftMs:      t.predicted,
		Cache:                t.hits,
		KvType:               t.decoder.GetFingerprint().GetKvType(),
		WireKvType:           report.GetWireKvType(),
		DraftedTokens:        report.GetDraftedTokens(),
		AcceptedTokens:       report.GetAcceptedTokens(),
		Simulated:            t.decoder.GetSimulated(),
		Warnings:             t.warnings,
		TraceId:              t.watch.TraceID(),
		ThrottledWorkers:     t.throttled,
	}
	total := t.lastToken.Sub(t.arrived)
	record.TotalMs, record.DecodeMs = new(stats.Milliseconds(total)), new(stats.Milliseconds(total-t.firstToken.Sub(t.arrived).Truncate(time.Microsecond)))
	if importing := t.firstReport.GetImporting(); importing != nil {
		record.ImportMs = new(min(stats.Milliseconds(importing.AsDuration()), record.GetStagesMs().GetTransfer()))
	}
	t.finished = record
	if t.remote {
		record.Route, record.StagesMs = "remote", nil
	}
	if report != nil && report.EnergyJoules != nil {
		record.EnergyJoules, record.JoulesPerToken = report.EnergyJoules, new(report.GetEnergyJoules()/float64(t.tokens()))
	}
	if besideServer(t.decoder) {
		record.Unknown = unknown(report)
	}
	if t.coldStart > 0 {
		record.ColdStartMs = new(stats.Milliseconds(t.coldStart))
	}
	record.PrefillWorker = t.splitBy
	if handedOver(latest) {
		record.PrefillWorker = cmp.Or(t.prefiller, t.splitBy)
	}
	if handedOver(report) {
		record.Route = "split"
	}
	if latest.GetFallback() != "" {
		record.Fallbacks = append(record.Fallbacks, t.givenUp(latest.GetFallback()))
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
	reported := func(d *durationpb.Duration) *float64 {
		if d == nil && besideServer(t.decoder) {
			return nil
		}
		return take(d.AsDuration())
	}
	return &batonv1.Stages{
		Admit:     take(t.admitted.Sub(t.arrived)),
		Tokenize:  take(t.tokenizing),
		FirstStep: reported(t.firstReport.GetFirstStep()),
		Prefill:   reported(t.firstReport.GetPrefill()),
		Transfer:  reported(t.firstReport.GetTransfer()),
		Queue:     take(rest),
	}
}
