package relay

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/keys"
	"github.com/baton/baton/gateway/internal/text"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
	"github.com/baton/baton/services/policy/retry"
	"github.com/baton/baton/services/telemetry/stats"
)

// A token passes through three types on its way to the client. The prompt's generation finds the token's choice,
// the choice (choice.go) turns it into a delta of text, and the request's output (output.go) merges all prompts' deltas into one stream.

// generation is a prompt's output so far. It outlasts the prompt's attempts, which is why a stream can move to another worker.
// It is for one goroutine.
type generation struct {
	prompt   *prompt
	out      *output
	choices  []*choice
	timeline *observedTimeline
	// firstTokenDue is when the TTFT objective runs out.
	firstTokenDue time.Time
	// lastDecoder is the worker that generated the latest token.
	lastDecoder *batonv1.Worker
	// jobs counts the prompt's prefill jobs, over all attempts.
	jobs int32
	// turn has the prompt's places within its key's concurrency. It is nil for a prefill ahead.
	turn *keys.Turn
	// reply, if set, joins the deltas of the one choice, for the chat's next turn.
	reply *api.ChoiceBuilder
}

// newGeneration starts a prompt's output. The TTFT objective counts from the given time. The caller closes the generation.
func newGeneration(p *prompt, since time.Time, out *output) *generation {
	origin := originOf(p.request, p.target)
	origin.Tokenizing = p.tokenizeTime
	origin.Warnings = slices.Concat(origin.Warnings, p.warnings, p.cache.warnings)
	g := &generation{prompt: p, out: out, timeline: newObservedTimeline(origin, p.watch), firstTokenDue: since.Add(p.objective.TTFT)}
	for range p.ChoicesPerPrompt() {
		g.choices = append(g.choices, &choice{
			text:      text.NewDetokenizer(p.format, p.Parameters.GetStop()),
			minTokens: int(p.Parameters.GetMinTokens()),
		})
	}
	return g
}

func (g *generation) close() { g.timeline.observeEnd() }

// deliver sends the client a token's delta, and the choice's finish if that token is its last. It reports whether it was.
func (g *generation) deliver(from *batonv1.Worker, token *batonv1.Token) (choiceFinished bool, err error) {
	index := token.GetIndex()
	if index < 0 || int(index) >= len(g.choices) {
		return false, &api.Error{
			Code:    codes.Internal,
			Message: fmt.Sprintf("%s sent a token for answer %d of %d", from.GetId(), index, len(g.choices)),
		}
	}
	if hits := g.timeline.AddReport(token.GetReport()); hits != nil {
		g.out.addCached(hits)
	}
	seconds, joules := g.timeline.AddDeviceUse(token)
	g.prompt.caller.Account.Usage.Add(keys.Amounts{DeviceSeconds: seconds, Joules: joules})
	c := g.choices[index]
	// The worker goes on with a choice until it hears of the stop string.
	if c.finished {
		return false, nil
	}
	if g.lastDecoder != from {
		g.changeDecoder(from)
	}

	event, reason := c.add(token)
	if count := c.text.NewReasoningTokens(); count > 0 {
		g.out.addReasoning(count)
	}
	now := time.Now()
	// A bare token carries only text or a finish reason from an external engine, and is not a generated token.
	if !token.GetBare() {
		g.timeline.addToken(now, index)
	}
	delta := event.GetDelta()
	g.timeline.AddDelta(now, delta)
	if g.reply != nil {
		g.reply.Add(delta)
	}
	delta.Index = g.prompt.firstChoice + index
	delta.ElapsedMs = stats.Milliseconds(now.Sub(g.prompt.caller.Arrived))
	// A choice's first token is flushed at once. Later tokens share a write with the events right behind them.
	more := len(c.tokens) > 1 && (token.GetMore() || c.finished)
	if err := g.out.send(event, more); err != nil || !c.finished {
		return false, err
	}
	if g.out.wasSlowed() {
		g.timeline.Warn("the key is over its tokens a minute, so the answer was slowed to that rate")
	}
	finish := &batonv1.Finish{Index: g.prompt.firstChoice + index, Reason: reason, StopString: c.stop, Record: g.timeline.Record()}
	return true, g.out.send(&api.Event{Kind: &batonv1.Event_Finish{Finish: finish}}, false)
}

// changeDecoder follows a worker's first token. It warns the client if that worker was a last resort.
func (g *generation) changeDecoder(to *batonv1.Worker) {
	rules := g.resumeRules()
	if !rules.SameWeights(to) {
		g.timeline.Warn(fmt.Sprintf("%s has other weights than %s, which began the answer", to.GetId(), g.lastDecoder.GetId()))
	}
	if !rules.EnoughContext(to) {
		g.timeline.Warn(fmt.Sprintf("%s has a shorter context than %s, which began the answer", to.GetId(), g.lastDecoder.GetId()))
	}
	g.lastDecoder = to
}

func (g *generation) finished() bool {
	return !slices.ContainsFunc(g.choices, func(c *choice) bool { return !c.finished })
}

// maxRunning returns how many of the choices the key's concurrency lets run at once, or 0 for all.
func (g *generation) maxRunning() int32 {
	if len(g.choices) == 1 {
		return 0
	}
	unfinished := 0
	for _, c := range g.choices {
		if !c.finished {
			unfinished++
		}
	}
	// A prompt that is still in a worker's queue must not keep the key's other requests waiting.
	if g.timeline.Tokens() == 0 {
		unfinished = 1
	}
	return int32(g.turn.Adjust(unfinished))
}

// resumeRules says which workers can continue the output so far.
func (g *generation) resumeRules() retry.Stream {
	p := g.prompt
	return retry.Stream{
		Previous:     g.lastDecoder,
		TargetLength: p.targetLength(),
		HasGrammar:   p.format.GetCalls() != nil || formats.IsJSON(p.Parameters.GetResponseFormat()),
	}
}

// input returns what a new attempt must give its workers to continue from here. Text that the choices hold back stays in the gateway,
// so the client notices nothing of the change.
func (g *generation) input() *input {
	p := g.prompt
	if g.timeline.Tokens() == 0 {
		return p.firstInput
	}
	in := &input{tokens: p.tokens, resumeRules: g.resumeRules()}
	for index, c := range g.choices {
		if !c.finished {
			in.resume = append(in.resume, &batonv1.BegunAnswer{Index: int32(index), Tokens: c.tokens, TextEnd: slices.Clone(c.textEnd)})
			in.contextTokens = max(in.contextTokens, len(p.tokens)+len(c.tokens))
		}
	}
	if len(in.resume) == 1 {
		in.tokens = slices.Concat(p.tokens, in.resume[0].GetTokens())
	}
	in.blocks = newBlockKeys(p.cache.salt, in.tokens, g.lastDecoder)
	return in
}

// untilNextToken returns the time until the next token is due: by the TTFT objective for the first, and by the ITL objective after that.
// It is negative once the first token is late.
func (g *generation) untilNextToken() time.Duration {
	if g.timeline.Tokens() == 0 {
		return time.Until(g.firstTokenDue)
	}
	return cmp.Or(g.prompt.objective.ITL, g.prompt.objective.TTFT)
}

// urgency tells a worker's scheduler where the prompt belongs in its queue.
// The ticket is the id by which this gateway recognizes the attempt in the worker's load reports.
func (g *generation) urgency(ticket uint64) *batonv1.Urgency {
	tenant := g.prompt.caller.Account.Share
	if g.prompt.ahead {
		return &batonv1.Urgency{
			Class: batonv1.Class_CLASS_BATCH, Ahead: true, TtftLeft: durationpb.New(aheadLimit), Ticket: ticket, Tenant: tenant,
		}
	}
	return &batonv1.Urgency{
		Class:    g.prompt.class.Proto(),
		TtftLeft: durationpb.New(g.untilNextToken()),
		Itl:      durationpb.New(g.prompt.objective.ITL),
		Ticket:   ticket,
		Tenant:   tenant,
	}
}

// newJobID numbers the prompt's jobs. The field is called Attempt, but one attempt can have several jobs.
func (g *generation) newJobID(prefiller *batonv1.Worker) *batonv1.JobID {
	g.jobs++
	return &batonv1.JobID{RequestId: g.prompt.id, Attempt: g.jobs, Incarnation: prefiller.GetIncarnation()}
}
