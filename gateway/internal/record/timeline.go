// Package record builds and writes a prompt's record: its route, its workers, and where its time went.
//
// A [Timeline] collects what happens to the prompt, and reads no clock. The record itself is the message batonv1.Record,
// which gRPC and REST send as it is. One list of its fields gives both the JSON of the other front ends and the log line.
package record

import (
	"cmp"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/telemetry/stats"
)

// maxFallbacks keeps a record short.
const maxFallbacks = 32

// Fallback is a kind of detour from a request's intended route. The values are labels of baton_fallbacks_total.
type Fallback string

const (
	// ModelFallback means that another model or a fallback endpoint was asked.
	ModelFallback Fallback = "model"
	// DecodeFallback means that a decode worker was left before it gave a token.
	DecodeFallback Fallback = "decode"
	// MigrationFallback means that a decode worker was left after it gave a token.
	MigrationFallback Fallback = "migration"
	// PrefillFallback means that a prefill worker did not take the job, or that there was none to ask.
	PrefillFallback Fallback = "prefill"
	// HandOffFallback means that the pull of the KV from a prefill worker failed.
	HandOffFallback Fallback = "hand_off"
	// CacheFallback means that a peer or the disk failed to give cached blocks.
	CacheFallback Fallback = "cache"
)

// Fallbacks lists the kinds.
func Fallbacks() []Fallback {
	return []Fallback{ModelFallback, DecodeFallback, MigrationFallback, PrefillFallback, HandOffFallback, CacheFallback}
}

// Origin is what is known about a prompt before it is routed.
type Origin struct {
	Arrived, Admitted time.Time
	// ColdStart is the wait for the model to load, and Tokenizing the wait for the prompt's tokens.
	ColdStart, Tokenizing time.Duration
	Class                 policy.Class
	TraceID               string
	// AnsweredBy is the model's name, or the host of a fallback endpoint if Remote is set.
	AnsweredBy string
	Remote     bool
	// Fallbacks say why earlier models or endpoints did not answer.
	Fallbacks []string
	Warnings  []string
	// OnFallback is called once for each later fallback.
	OnFallback func(kind Fallback, reason string)
}

// Timeline collects what goes into the record of one prompt, over all its attempts. It is for one goroutine.
type Timeline struct {
	origin              Origin
	fallbacks, warnings []string
	tokens              tokenTimes
	firstDelta          time.Time
	routing             routing
	reports             reports
	// tokensBeforeAttempt counts the tokens from the decode workers that the prompt has left.
	tokensBeforeAttempt int
	// migrations and requeues count the moves to another worker, and the preemptions that ended an attempt.
	migrations, requeues int32
	// requeued is set from such a preemption until the next token.
	requeued  bool
	deviceUse deviceUse
	// cached is the record that was last built. A new token or report drops it.
	cached *batonv1.Record
}

// deviceUse is what the prompt has cost its workers.
type deviceUse struct {
	seconds float64
	// attemptSeconds and attemptJoules are the latest sums that the current attempt's worker has told.
	attemptSeconds, attemptJoules float64
}

// tokenTimes has when the output tokens reached the gateway.
type tokenTimes struct {
	count        int
	first, last  time.Time
	lastByChoice []time.Time
	// gaps are between consecutive tokens of one choice.
	gaps []time.Duration
}

// routing is what the router decided. The reason and the prediction explain the first token, so a migration leaves them as they are.
type routing struct {
	decoder *batonv1.Worker
	// prefiller is the id of the worker that took the current attempt's prefill job.
	prefiller       string
	reason          string
	predictedTTFTMs *float64
	// throttled has the ids of the chosen workers whose GPUs were throttled.
	throttled []string
	// borrowed has the ids of the workers that ran the other role's phase, over all attempts.
	borrowed []string
}

// noteBorrowed counts a worker as borrowed if it has the given role.
func (r *routing) noteBorrowed(w *batonv1.Worker, otherRole string) {
	if w.GetRole() == otherRole && !slices.Contains(r.borrowed, w.GetId()) {
		r.borrowed = append(r.borrowed, w.GetId())
	}
}

// reports has what the decode workers said about the prompt. A worker's later report replaces its earlier one.
type reports struct {
	// first has the times that led to the first token.
	first *batonv1.DecodeReport
	// current is from the current attempt, and earlier is the sum over the attempts before it.
	current, earlier *batonv1.DecodeReport
	// earlierPrefiller is the id of the last prefill worker that gave KV to an earlier attempt.
	earlierPrefiller string
	cacheHits        *batonv1.CacheHits
}

// NewTimeline returns the timeline of a prompt that has no token yet.
func NewTimeline(origin Origin) *Timeline {
	// The prompts of one request share the origin's lists, so an append must copy them.
	return &Timeline{origin: origin, fallbacks: slices.Clip(origin.Fallbacks), warnings: slices.Clip(origin.Warnings)}
}

// Tokens returns how many output tokens the prompt has, over all its choices.
func (t *Timeline) Tokens() int { return t.tokens.count }

// Gaps returns the times between consecutive tokens of each choice, which must not be changed.
func (t *Timeline) Gaps() []time.Duration { return t.tokens.gaps }

// Warn notes something about the reply that the client would not expect.
func (t *Timeline) Warn(warning string) {
	if !slices.Contains(t.warnings, warning) {
		t.warnings = append(t.warnings, warning)
		t.cached = nil
	}
}

// FallBack notes a detour. The reason must hold nothing of the prompt.
func (t *Timeline) FallBack(kind Fallback, reason string) {
	if len(t.fallbacks) < maxFallbacks {
		t.fallbacks = append(t.fallbacks, reason)
	}
	t.origin.OnFallback(kind, reason)
}

// Routed notes the plan of an attempt that starts now.
func (t *Timeline) Routed(now time.Time, plan route.Plan) {
	r := &t.routing
	r.decoder = plan.Decode.Worker
	r.prefiller = ""
	if t.tokens.count == 0 {
		r.reason = plan.Reason
		r.predictedTTFTMs = new(stats.Milliseconds(now.Sub(t.origin.Arrived) + cost.Duration(plan.TTFT)))
	}
	r.noteBorrowed(r.decoder, roles.Prefill)
	r.throttled = nil
	for _, c := range []*route.Candidate{plan.Prefill.Candidate, plan.Decode.Candidate} {
		if c != nil && route.Slowdown(c.Worker) > 1 {
			r.throttled = append(r.throttled, c.GetId())
		}
	}
	if plan.Obstacle != nil {
		t.FallBack(PrefillFallback, plan.Obstacle.Error())
	}
}

// JobAccepted notes which worker took the current attempt's job.
func (t *Timeline) JobAccepted(prefiller *batonv1.Worker) {
	t.routing.prefiller = prefiller.GetId()
	t.routing.noteBorrowed(prefiller, roles.Decode)
}

// HandOffFailed notes why the decode worker gave up pulling KV from the worker that took the job.
func (t *Timeline) HandOffFailed(reason string) {
	t.FallBack(HandOffFallback, t.handOffFailure(reason))
}

func (t *Timeline) handOffFailure(reason string) string {
	return "the hand-off from " + t.routing.prefiller + " was given up: " + reason
}

// AddReport takes the report that came with a token. It returns the prompt's cache hits the first time that they are known,
// and nil otherwise. An external engine may tell its hits only with the last token.
func (t *Timeline) AddReport(report *batonv1.DecodeReport) *batonv1.CacheHits {
	if report == nil {
		return nil
	}
	r := &t.reports
	r.first = cmp.Or(r.first, report)
	r.current = report
	t.cached = nil
	// The hits of a resumed stream include its own output, so they are not the prompt's.
	if r.cacheHits != nil || t.tokensBeforeAttempt > 0 {
		return nil
	}
	r.cacheHits = report.GetCache()
	return r.cacheHits
}

// AddDeviceUse takes the sums that came with a token, and returns by how much they have grown.
func (t *Timeline) AddDeviceUse(token *batonv1.Token) (seconds, joules float64) {
	use := &t.deviceUse
	seconds = max(0, float64(token.GetDeviceSeconds())-use.attemptSeconds)
	joules = max(0, token.GetReport().GetEnergyJoules()-use.attemptJoules)
	use.seconds += seconds
	use.attemptSeconds += seconds
	use.attemptJoules += joules
	return seconds, joules
}

// AddToken notes a token of a choice, and returns the time since that choice's previous token, if it had one.
func (t *Timeline) AddToken(now time.Time, choice int) (gap time.Duration, hadToken bool) {
	times := &t.tokens
	if times.count == 0 {
		times.first = now
	}
	if firstAfterResume := times.count > 0 && times.count == t.tokensBeforeAttempt; firstAfterResume && !t.requeued {
		t.migrations++
	}
	t.requeued = false
	for len(times.lastByChoice) <= choice {
		times.lastByChoice = append(times.lastByChoice, time.Time{})
	}
	previous := times.lastByChoice[choice]
	times.lastByChoice[choice] = now
	times.last = now
	times.count++
	t.cached = nil
	if previous.IsZero() {
		return 0, false
	}
	gap = now.Sub(previous)
	times.gaps = append(times.gaps, gap)
	return gap, true
}

// AddDelta notes a delta that goes to the client now. The first one with anything to show counts.
func (t *Timeline) AddDelta(now time.Time, delta *batonv1.Delta) {
	if t.firstDelta.IsZero() && len(delta.GetText())+len(delta.GetReasoning())+len(delta.GetToolCalls()) > 0 {
		t.firstDelta = now
		t.cached = nil
	}
}

// AttemptFailed notes why the prompt leaves its decode worker for another.
func (t *Timeline) AttemptFailed(reason string) {
	t.EndAttempt()
	kind := DecodeFallback
	if t.tokens.count > t.tokensBeforeAttempt {
		kind = MigrationFallback
		t.tokensBeforeAttempt = t.tokens.count
	}
	t.FallBack(kind, reason)
}

// Moved notes that the stream leaves its worker as planned, which is no fallback.
func (t *Timeline) Moved() {
	t.EndAttempt()
	t.tokensBeforeAttempt = t.tokens.count
}

// Preempted notes that the worker has ended the attempt to free its slot, which is no fallback and no migration.
func (t *Timeline) Preempted() {
	t.Moved()
	t.requeues++
	t.requeued = true
}

// EndAttempt closes the current decode worker's report: it counts the report's fallbacks, and adds its figures to the sums.
func (t *Timeline) EndAttempt() {
	r := &t.reports
	for _, failure := range r.current.GetCacheFailures() {
		t.FallBack(CacheFallback, failure)
	}
	if reason := r.current.GetFallback(); reason != "" {
		t.HandOffFailed(reason)
	}
	if receivedKV(r.current) {
		r.earlierPrefiller = t.routing.prefiller
	}
	r.earlier = sum(r.earlier, r.current)
	r.current = nil
	t.deviceUse = deviceUse{seconds: t.deviceUse.seconds}
	t.cached = nil
}

// Record returns the record as of the latest token. The result is shared, and must not be changed.
func (t *Timeline) Record() *batonv1.Record {
	if t.cached != nil {
		return t.cached
	}
	r := &batonv1.Record{
		Route:            "local",
		AnsweredBy:       t.origin.AnsweredBy,
		Class:            string(t.origin.Class),
		TraceId:          t.origin.TraceID,
		DecodeWorker:     t.routing.decoder.GetId(),
		KvType:           t.routing.decoder.GetFingerprint().GetKvType(),
		Simulated:        t.routing.decoder.GetSimulated(),
		Reason:           t.routing.reason,
		PredictedTtftMs:  t.routing.predictedTTFTMs,
		ThrottledWorkers: t.routing.throttled,
		BorrowedWorkers:  t.routing.borrowed,
		Migrations:       t.migrations,
		Warnings:         t.warnings,
	}
	t.fillTimes(r)
	t.fillFromReports(r)
	if t.origin.Remote {
		r.Route = "remote"
		r.StagesMs = nil
	}
	t.cached = r
	return r
}

func (t *Timeline) fillTimes(r *batonv1.Record) {
	// The record has whole microseconds. Truncating first makes the parts add up exactly.
	ttft := t.tokens.first.Sub(t.origin.Arrived).Truncate(time.Microsecond)
	total := t.tokens.last.Sub(t.origin.Arrived)
	r.TtftMs = stats.Milliseconds(ttft)
	if !t.firstDelta.IsZero() {
		r.FirstDeltaMs = new(stats.Milliseconds(t.firstDelta.Sub(t.origin.Arrived).Truncate(time.Microsecond)))
	}
	r.DecodeMs = new(stats.Milliseconds(total - ttft))
	r.TotalMs = new(stats.Milliseconds(total))
	r.ItlMs = stats.Percentiles(t.tokens.gaps)
	r.StagesMs = t.stages(ttft)
	if importing := t.reports.first.GetImporting(); importing != nil {
		r.ImportMs = new(min(stats.Milliseconds(importing.AsDuration()), r.GetStagesMs().GetTransfer()))
	}
	if t.origin.ColdStart > 0 {
		r.ColdStartMs = new(stats.Milliseconds(t.origin.ColdStart))
	}
}

// stages divides the TTFT among the stages. It uses only durations that were each measured on one clock, so the hosts' clocks
// need not agree. Whatever no other stage accounts for is queue time.
func (t *Timeline) stages(ttft time.Duration) *batonv1.Stages {
	rest := ttft
	take := func(d time.Duration) *float64 {
		d = min(max(0, d.Truncate(time.Microsecond)), rest)
		rest -= d
		return new(stats.Milliseconds(d))
	}
	takeReported := func(d *durationpb.Duration) *float64 {
		// An external engine does not reveal every stage.
		if d == nil && t.routing.decoder.GetServer() != nil {
			return nil
		}
		return take(d.AsDuration())
	}
	return &batonv1.Stages{
		Admit:     take(t.origin.Admitted.Sub(t.origin.Arrived)),
		Tokenize:  take(t.origin.Tokenizing),
		FirstStep: takeReported(t.reports.first.GetFirstStep()),
		Prefill:   takeReported(t.reports.first.GetPrefill()),
		Transfer:  takeReported(t.reports.first.GetTransfer()),
		Queue:     take(rest),
	}
}

func (t *Timeline) fillFromReports(r *batonv1.Record) {
	current := t.reports.current
	all := sum(t.reports.earlier, current)
	r.KvBytes = all.GetKvBytes()
	r.WireKvType = all.GetWireKvType()
	r.PromptTokensOnDecode = all.GetPromptTokensComputed()
	r.Preemptions = all.GetPreemptions() + t.requeues
	r.DraftedTokens = all.GetDraftedTokens()
	r.AcceptedTokens = all.GetAcceptedTokens()
	r.Cache = t.reports.cacheHits
	if t.deviceUse.seconds > 0 {
		r.DeviceMs = new(stats.Milliseconds(cost.Duration(t.deviceUse.seconds)))
	}
	if all != nil && all.EnergyJoules != nil {
		r.EnergyJoules = all.EnergyJoules
		r.JoulesPerToken = new(all.GetEnergyJoules() / float64(t.tokens.count))
	}
	if t.routing.decoder.GetServer() != nil {
		r.Unknown = hiddenByExternalEngine(all)
		if t.requeues > 0 {
			r.Unknown = slices.DeleteFunc(r.Unknown, func(field string) bool { return field == "preemptions" })
		}
	}

	if receivedKV(all) {
		r.Route = "split"
	}
	r.PrefillWorker = t.reports.earlierPrefiller
	if receivedKV(current) {
		r.PrefillWorker = cmp.Or(t.routing.prefiller, r.PrefillWorker)
	}

	// The current report's fallbacks join t.fallbacks only when the attempt ends.
	r.Fallbacks = slices.Concat(t.fallbacks, current.GetCacheFailures())
	if reason := current.GetFallback(); reason != "" {
		r.Fallbacks = append(r.Fallbacks, t.handOffFailure(reason))
	}
}

// sum adds up the counts of an earlier and a later worker's reports. Either may be nil.
func sum(earlier, later *batonv1.DecodeReport) *batonv1.DecodeReport {
	if earlier == nil || later == nil {
		return cmp.Or(earlier, later)
	}
	both := &batonv1.DecodeReport{
		KvBytes:              earlier.GetKvBytes() + later.GetKvBytes(),
		ByTicket:             earlier.GetByTicket() || later.GetByTicket(),
		WireKvType:           cmp.Or(later.GetWireKvType(), earlier.GetWireKvType()),
		PromptTokensComputed: earlier.GetPromptTokensComputed() + later.GetPromptTokensComputed(),
		Preemptions:          earlier.GetPreemptions() + later.GetPreemptions(),
		DraftedTokens:        earlier.GetDraftedTokens() + later.GetDraftedTokens(),
		AcceptedTokens:       earlier.GetAcceptedTokens() + later.GetAcceptedTokens(),
	}
	if earlier.EnergyJoules != nil && later.EnergyJoules != nil {
		both.EnergyJoules = new(earlier.GetEnergyJoules() + later.GetEnergyJoules())
	}
	return both
}

// receivedKV reports whether the decode worker got KV from a prefill worker.
func receivedKV(report *batonv1.DecodeReport) bool {
	return report.GetKvBytes() > 0 || report.GetByTicket()
}

// hiddenByExternalEngine names the record's fields whose values vLLM and SGLang do not reveal.
func hiddenByExternalEngine(report *batonv1.DecodeReport) []string {
	fields := []string{"preemptions", "drafted_tokens", "accepted_tokens"}
	if report.GetByTicket() {
		fields = append(fields, "kv_bytes")
	}
	if report.GetPromptTokensComputed() == 0 {
		fields = append(fields, "prompt_tokens_on_decode")
	}
	return fields
}
