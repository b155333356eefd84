package relay

import (
	"cmp"
	"fmt"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/text"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
	"github.com/baton/baton/services/policy/retry"
	"github.com/baton/baton/services/telemetry/stats"
)

// A token passes through the three types of this file on its way to the client. The prompt's generation finds the token's choice,
// the choice turns the token into a delta of text, and the request's output merges the deltas of all prompts into one stream.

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
	if g.prompt.ahead {
		return &batonv1.Urgency{Class: batonv1.Class_CLASS_BATCH, Ahead: true, TtftLeft: durationpb.New(aheadLimit), Ticket: ticket}
	}
	return &batonv1.Urgency{
		Class:    g.prompt.class.Proto(),
		TtftLeft: durationpb.New(g.untilNextToken()),
		Itl:      durationpb.New(g.prompt.objective.ITL),
		Ticket:   ticket,
	}
}

// newJobID numbers the prompt's jobs. The field is called Attempt, but one attempt can have several jobs.
func (g *generation) newJobID(prefiller *batonv1.Worker) *batonv1.JobID {
	g.jobs++
	return &batonv1.JobID{RequestId: g.prompt.id, Attempt: g.jobs, Incarnation: prefiller.GetIncarnation()}
}

const (
	// callIDLength is the length of a tool call's id that Mistral's templates insist on when the call comes back in a chat.
	callIDLength = 9
	// textEndBytes is how much of a choice's text an external engine gets to continue its detokenization after a resume.
	textEndBytes = 32
)

// choice turns the tokens of one of a prompt's n outputs into deltas.
type choice struct {
	text      *text.Detokenizer
	minTokens int
	tokens    []int32
	toolCalls int32
	// textBytes is the length of the tokens' text, and textEnd has its last bytes.
	textBytes int
	textEnd   []byte
	// heldLogprobs belong to the tokens whose text is held back.
	heldLogprobs []heldLogprob
	finished     bool
	// stop is the stop string that ended the choice, if one did.
	stop string
}

type heldLogprob struct {
	*batonv1.TokenLogprob
	// start and end are the token's place in the choice's text.
	start, end int
}

// tokenEvent has all the parts of one token's event, so that they take one allocation.
type tokenEvent struct {
	event api.Event
	kind  batonv1.Event_Delta
	delta batonv1.Delta
	id    [1]int32
}

// add returns the event with the token's delta, and the finish reason if the choice ends with this token.
func (c *choice) add(token *batonv1.Token) (*api.Event, batonv1.FinishReason) {
	e := &tokenEvent{id: [1]int32{token.GetId()}}
	delta := &e.delta
	e.kind.Delta = delta
	e.event.Kind = &e.kind
	if !token.GetBare() {
		c.tokens = append(c.tokens, token.GetId())
		delta.TokenIds = e.id[:]
	}

	reason := token.GetFinishReason()
	parts, stopped := c.text.Add(text.Piece{
		Bytes:       token.GetPiece(),
		NotAToken:   token.GetBare(),
		Last:        reason != batonv1.FinishReason_FINISH_REASON_UNSPECIFIED,
		IgnoreStops: len(c.tokens) <= c.minTokens,
	})
	for _, part := range parts {
		c.addPart(delta, part)
	}
	switch {
	case stopped:
		c.stop = c.text.Stop()
		reason = batonv1.FinishReason_FINISH_REASON_STOP
	case reason == batonv1.FinishReason_FINISH_REASON_STOP && c.toolCalls > 0:
		reason = batonv1.FinishReason_FINISH_REASON_TOOL_CALLS
	}
	c.finished = reason != batonv1.FinishReason_FINISH_REASON_UNSPECIFIED

	c.textEnd = append(c.textEnd, token.GetPiece()...)
	c.textEnd = slices.Delete(c.textEnd, 0, max(0, len(c.textEnd)-textEndBytes))
	start := c.textBytes
	c.textBytes += len(token.GetPiece())
	if token.GetLogprob() != nil {
		c.heldLogprobs = append(c.heldLogprobs, heldLogprob{token.GetLogprob(), start, c.textBytes})
	}
	// The tokens of a stop string are never shown, and so neither are their log probabilities.
	delta.Logprobs = c.releaseLogprobs(c.finished && !stopped)
	return &e.event, reason
}

func (c *choice) addPart(delta *batonv1.Delta, part formats.Part) {
	switch part.Kind {
	case formats.Reasoning:
		delta.Reasoning += part.Text
	case formats.Content:
		delta.Text += part.Text
	case formats.Call:
		delta.ToolCalls = append(delta.ToolCalls, &batonv1.ToolCallDelta{Index: c.toolCalls, Id: api.NewID()[:callIDLength], Name: part.Text})
		c.toolCalls++
	case formats.Arguments:
		if len(delta.ToolCalls) == 0 {
			delta.ToolCalls = []*batonv1.ToolCallDelta{{Index: c.toolCalls - 1}}
		}
		delta.ToolCalls[len(delta.ToolCalls)-1].Arguments += part.Text
	}
}

// releaseLogprobs returns the log probabilities of the tokens whose text has started to reach the client, or all of them.
func (c *choice) releaseLogprobs(all bool) (logprobs []*batonv1.TokenLogprob) {
	shown := c.textBytes - c.text.Withheld()
	for len(c.heldLogprobs) > 0 {
		next := c.heldLogprobs[0]
		// The second condition is for a token without text.
		isShown := next.start < shown || next.end <= shown
		if !isShown && !all {
			break
		}
		logprobs = append(logprobs, next.TokenLogprob)
		c.heldLogprobs = c.heldLogprobs[1:]
	}
	return logprobs
}

// output is a request's stream of events. It merges the events of the request's prompts, counts their usage, and sends keep-alives.
// It is safe for concurrent use.
type output struct {
	request           *request
	emit              api.Emit
	keepAliveInterval time.Duration

	mu        sync.Mutex
	model     string
	keepAlive *idleTimer
	// unfinished counts the choices that have no finish yet.
	unfinished int
	sentAny    bool

	// promptTokens is 0 while a fallback endpoint answers, because only that endpoint knows the usage.
	promptTokens, cachedTokens, completionTokens, reasoningTokens int32
	// deltas stands in for an endpoint's completion tokens, until the endpoint tells its usage.
	deltas int32
	// lastUsage is the usage in the latest finish.
	lastUsage *batonv1.Usage
}

// newOutput returns a stream that the caller closes.
func newOutput(req *request, emit api.Emit, keepAlive time.Duration) *output {
	return &output{request: req, emit: emit, keepAliveInterval: keepAlive, unfinished: req.Choices()}
}

// open says which model is about to answer. Keep-alives start only here, because the first one commits an HTTP reply to status 200,
// and up to here the request could still be refused as invalid.
func (o *output) open(model string, promptTokens int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.model = model
	o.promptTokens = int32(promptTokens)
	if o.keepAliveInterval > 0 && o.keepAlive == nil {
		o.keepAlive = newIdleTimer(o.keepAliveInterval, o.sendKeepAlive)
	}
}

// send passes a delta or a finish to the client.
func (o *output) send(event *api.Event, more bool) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if delta := event.GetDelta(); delta != nil && !o.sentAny && o.promptTokens > 0 {
		delta.Usage = o.countedUsage()
	}
	o.sentAny = true
	if !more {
		o.request.stall.restart(0)
	}
	if delta := event.GetDelta(); delta != nil {
		o.deltas++
		o.completionTokens += int32(len(delta.GetTokenIds()))
		o.request.caller.Account.Spend(max(1, len(delta.GetTokenIds())))
	}
	if finish := event.GetFinish(); finish != nil {
		o.unfinished--
		finish.Last = o.unfinished == 0
		if o.promptTokens > 0 {
			finish.Usage = o.countedUsage()
		}
		o.lastUsage = finish.GetUsage()
	}
	return o.write(event, more)
}

func (o *output) sendKeepAlive(time.Duration) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.unfinished > 0 {
		// If the write fails because the client is gone, the request's context ends too.
		_ = o.write(&api.Event{Kind: &batonv1.Event_KeepAlive{KeepAlive: &batonv1.KeepAlive{}}}, false)
	}
}

func (o *output) write(event *api.Event, more bool) error {
	event.RequestId = o.request.caller.RequestID
	event.Model = cmp.Or(event.GetModel(), o.model)
	err := o.emit(event, more)
	if o.keepAlive != nil && !more {
		o.keepAlive.restart(0)
	}
	return err
}

func (o *output) addCached(hits *batonv1.CacheHits) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.cachedTokens += stats.Cached(hits)
}

func (o *output) addReasoning(tokens int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.reasoningTokens += int32(tokens)
}

func (o *output) countedUsage() *batonv1.Usage {
	return &batonv1.Usage{
		PromptTokens: o.promptTokens, CompletionTokens: o.completionTokens, CachedTokens: o.cachedTokens, ReasoningTokens: o.reasoningTokens,
	}
}

// started reports whether the client has any part of an answer.
func (o *output) started() bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.sentAny
}

// close ends the keep-alives, so that emit is not called again. It returns the request's usage, which is nil if no token was sent.
func (o *output) close() *batonv1.Usage {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.unfinished = 0
	if o.keepAlive != nil {
		o.keepAlive.stop()
	}
	switch {
	case !o.sentAny:
		return nil
	case o.promptTokens == 0:
		return cmp.Or(o.lastUsage, &batonv1.Usage{CompletionTokens: o.deltas})
	default:
		return o.countedUsage()
	}
}
