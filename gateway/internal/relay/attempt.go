package relay

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/policy/retry"
)

// attempt is one try at serving a prompt: the gateway's end of a Decode stream to one decode worker.
type attempt struct {
	gen    *generation
	placed *placement
	call   DecodeCall

	started time.Time
	// tokensAtStart counts the tokens that earlier attempts delivered.
	tokensAtStart int
	// draining is set once the worker has asked the prompt to move.
	draining bool
	// undelivered has the tokens that collect holds back.
	undelivered []*batonv1.Token
	// received counts the worker's tokens, and flow is the latest that the worker was told.
	received int64
	flow     *batonv1.Flow
}

// errPreempted ends an attempt on an external engine, whose slot has gone to another request. The prompt then queues again.
var errPreempted = errors.New("the request was preempted")

// flowWindow returns how many tokens a worker may be ahead of the client. That bounds the memory that a slow client takes on the worker
// and in the gateway. It covers a few steps, so that a client which keeps up never makes the worker pause.
func flowWindow(p *prompt) int64 {
	const plainTokens, logprobsLikeAToken = 512, 4
	return int64(2*p.ChoicesPerPrompt()) + plainTokens/int64(1+p.Parameters.GetTopLogprobs()/logprobsLikeAToken)
}

// startAttempt asks the decode worker for a slot and KV space. For a split request, the worker answers Reserved once it has them,
// and then waits for a lease. Otherwise it computes the prompt itself, and its first answer is a token. The caller closes the attempt.
// The other end of the stream is DecodeService.Decode in workers/internal/session/decode.go.
func startAttempt(ctx context.Context, workers Workers, gen *generation, placed *placement) (*attempt, error) {
	a := &attempt{gen: gen, placed: placed, call: placed.standby, started: time.Now(), tokensAtStart: gen.timeline.Tokens()}
	a.flow = firstFlow(gen)
	if placed.standby != nil {
		a.takeOver()
		return a, nil
	}
	var err error
	a.call, err = workers.Decode(ctx, placed.decoder())
	if err != nil {
		return nil, classify(ctx, "decode", placed.decoder(), err, retry.Call{Connected: false})
	}
	a.send(&batonv1.DecodeRequest{Kind: &batonv1.DecodeRequest_Start{Start: decodeStart(gen, placed, a.flow)}})
	return a, nil
}

func firstFlow(gen *generation) *batonv1.Flow {
	return &batonv1.Flow{TokenLimit: flowWindow(gen.prompt), MaxRunning: gen.maxRunning()}
}

func decodeStart(gen *generation, placed *placement, flow *batonv1.Flow) *batonv1.DecodeStart {
	p := gen.prompt
	afterFirstToken := gen.resumeRules()
	afterFirstToken.Previous = placed.decoder()
	return &batonv1.DecodeStart{
		Incarnation: placed.decoder().GetIncarnation(),
		Prompt:      p.tokens,
		Resume:      placed.input.resume,
		Parameters:  p.sampling,
		// SeedDrawn says that the gateway chose the seed, since the client gave none.
		SeedDrawn: p.Parameters == nil || p.Parameters.Seed == nil,
		// Form is the output format, and Urgency the class and the deadlines.
		Form:    p.format,
		Urgency: gen.urgency(placed.Ticket),
		AwaitKv: placed.isSplit(),
		Cache:   p.cache.decodePlan(placed),

		AcceptsTokens: true,
		Flow:          flow,
		Resumable:     p.mayResume && afterFirstToken.CanResumeOn(placed.decoder()),
	}
}

// takeOver gives the target of a live migration the tokens that came while it stood by.
func (a *attempt) takeOver() {
	known := a.placed.input.resume[0]
	tokens := a.gen.choices[known.GetIndex()].tokens[len(known.GetTokens()):]
	a.send(&batonv1.DecodeRequest{Kind: &batonv1.DecodeRequest_TakeOver{TakeOver: &batonv1.TakeOver{Tokens: tokens}}})
}

// askToSave asks the source of a live migration to make its KV ready to be fetched, and perhaps to stop.
func (a *attempt) askToSave(stop bool) {
	a.send(&batonv1.DecodeRequest{Kind: &batonv1.DecodeRequest_SaveKv{SaveKv: &batonv1.SaveKV{Stop: stop}}})
}

// close ends the stream, which makes the worker free the prompt's slot.
func (a *attempt) close() { a.call.Close() }

// send ignores an error, because the stream's next receive says why it failed.
func (a *attempt) send(request *batonv1.DecodeRequest) { _ = a.call.Send(request) }

// sendLease tells the decode worker where to pull the prompt's KV. Without a lease, the worker computes the prompt itself.
func (a *attempt) sendLease(lease *batonv1.Lease) {
	a.send(&batonv1.DecodeRequest{Kind: &batonv1.DecodeRequest_Source{Source: &batonv1.KVSource{Lease: lease}}})
}

// updateFlow follows the delivery of tokens. It lets the worker go on once a quarter of the window has been delivered,
// and tells it when the key's concurrency lets more or fewer of the choices run.
func (a *attempt) updateFlow() {
	window := flowWindow(a.gen.prompt)
	maxRunning := a.gen.maxRunning()
	if a.received+window-a.flow.GetTokenLimit() < window/4 && maxRunning == a.flow.GetMaxRunning() {
		return
	}
	a.flow = &batonv1.Flow{TokenLimit: a.received + window, MaxRunning: maxRunning}
	a.send(&batonv1.DecodeRequest{Kind: &batonv1.DecodeRequest_Flow{Flow: a.flow}})
}

// receive waits for the decode worker's next message.
func (a *attempt) receive(ctx context.Context) (*batonv1.DecodeResponse, error) {
	message, err := a.call.Recv()
	if status.Code(err) == codes.Aborted {
		return nil, errPreempted
	}
	if err != nil {
		return nil, a.fail(ctx, err)
	}
	return message, nil
}

// fail returns the error with which the attempt ends, classified for the retry rules.
func (a *attempt) fail(ctx context.Context, err error) error {
	return classify(ctx, "decode", a.placed.decoder(), err, retry.Call{
		Connected:     true,
		Draining:      a.draining,
		Recomputing:   a.tokensAtStart > 0 && a.tokensAtStart == a.gen.timeline.Tokens(),
		Elapsed:       time.Since(a.started),
		PredictedTTFT: cost.Duration(a.placed.TTFT),
	})
}

// tokensIn returns the tokens of a message that has one or several.
func tokensIn(message *batonv1.DecodeResponse) []*batonv1.Token {
	if token := message.GetToken(); token != nil {
		return []*batonv1.Token{token}
	}
	return message.GetTokens().GetTokens()
}

// passOn passes a token on to the client, and reports whether all the prompt's choices have finished.
func (a *attempt) passOn(token *batonv1.Token) (finished bool, err error) {
	decoder := a.placed.decoder()
	a.received++
	if !a.collect(token) {
		return false, nil
	}
	for _, token := range a.undelivered {
		var choiceFinished bool
		choiceFinished, err = a.gen.deliver(decoder, token)
		finished = choiceFinished && a.gen.finished()
		if finished || err != nil {
			break
		}
		if choiceFinished {
			// Only the gateway sees stop strings, so the worker would otherwise go on with this choice.
			a.send(&batonv1.DecodeRequest{Kind: &batonv1.DecodeRequest_Stop{Stop: token.GetIndex()}})
		}
	}
	a.undelivered = a.undelivered[:0]
	a.gen.timeline.observeFirstTokenOnce(len(a.gen.prompt.tokens))
	return finished, err
}

// collect adds a token to undelivered, and reports whether those can be delivered now, as they always can from an in-process engine.
// An external engine sends tokens in groups, with the whole group's text on the last one. A stream that moved in the middle of a
// group would lose that text, so a group is delivered only when it is whole. The context's length bounds the wait.
func (a *attempt) collect(token *batonv1.Token) (ready bool) {
	decoder := a.placed.decoder()
	a.undelivered = append(a.undelivered, token)
	groupContinues := token.GetMore() && decoder.GetServer() != nil
	return !groupContinues || len(a.undelivered) >= int(decoder.GetCapacity().GetContextTokens())
}
