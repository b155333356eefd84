package relay

import (
	"context"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/route"
)

const (
	// maxNextTurns bounds the finished chats whose next turn is being prepared. Beyond that, a next turn goes unprepared.
	maxNextTurns = 256
	// retainLimit is how long a worker gets to answer Retain.
	retainLimit = 5 * time.Second
	// minRewritten is how many tokens of a next turn must be missing from the cache to be worth a prefill.
	minRewritten = 32
)

// mayRewriteReply reports whether a prompt's reply should be kept, to see how the chat's next turn renders it.
// Templates drop earlier reasoning, and write calls in a spelling of their own.
func mayRewriteReply(config *Config, p *prompt) bool {
	isPlainChat := p.Chat != nil && p.ChoicesPerPrompt() == 1 && !p.Chat.GetContinueFinalMessage()
	return config.PrefillNextTurn && isPlainChat && (p.rewritesReplies || len(p.Chat.GetTools()) > 0)
}

// nextTurns prepares the next turns of chats in the background.
type nextTurns struct {
	relay *Relay
	// running has an element for each goroutine.
	running chan struct{}
}

// prepare follows the end of a prompt's reply. After a tool call the client is sure to come back,
// so the workers keep the prefix through its pause.
func (n nextTurns) prepare(gen *generation, placed *placement) {
	p := gen.prompt
	first := gen.choices[0]
	if p.cache.transient || first.toolCalls == 0 && gen.reply == nil {
		return
	}
	select {
	case n.running <- struct{}{}:
	default:
		return
	}
	// The last token has no KV.
	computed := slices.Concat(p.tokens, first.tokens[:max(0, len(first.tokens)-1)])
	go func() {
		defer func() { <-n.running }()
		if first.toolCalls > 0 {
			n.retain(p, computed, placed)
		}
		if gen.reply != nil {
			n.prefill(p, computed, gen.reply.Finish(nil))
		}
	}()
}

// wait returns once no goroutine is running, and lets none start. They all end soon after the relay's context is done.
func (n nextTurns) wait() {
	for range maxNextTurns {
		n.running <- struct{}{}
	}
}

// retain asks a prompt's workers to keep a prefix. A worker that fails to do so costs the next turn only time.
func (n nextTurns) retain(p *prompt, tokens []int32, placed *placement) {
	ctx, cancel := context.WithTimeout(n.relay.serving, retainLimit)
	defer cancel()
	request := &batonv1.RetainRequest{Salt: p.cache.salt, Tenant: p.cache.tenant, Tokens: tokens, Time: durationpb.New(defaultRetention)}
	for _, c := range []*route.Candidate{placed.Prefill.Candidate, placed.Decode.Candidate} {
		if c != nil && c.GetServer() == nil {
			_ = n.relay.config.Workers.Retain(ctx, c.Worker, request)
		}
	}
}

// prefill prefills the chat with its reply, unless the tokens that the workers have computed already cover that.
func (n nextTurns) prefill(p *prompt, computed []int32, reply *batonv1.Choice) {
	select {
	case <-p.left:
	case <-n.relay.serving.Done():
		return
	}
	config := n.relay.config
	caller := p.caller
	var err error
	caller.Permit, err = config.Admission.AdmitAhead(caller.Account, 0)
	if err != nil {
		config.Observer.PrefilledAhead(n.relay.metricLabel(p.target.Model), false)
		return
	}
	defer caller.Permit.Close()
	next := p.Request
	next.Model = p.target.Model
	next.Chat = nextTurn(p.Chat, reply)
	a := &aheadPrefill{relay: n.relay, unasked: true, known: computed, isWorthwhile: func(p *prompt, shared int) bool {
		return shared < len(computed) && len(p.tokens)-shared >= minRewritten
	}}
	// Nobody waits for the result, and a prefill that was dropped has been counted.
	_, _ = a.run(caller.Attach(n.relay.serving), next)
	if len(reply.GetToolCalls()) > 0 && a.placed != nil {
		n.retain(p, a.known, a.placed)
	}
}

// nextTurn returns a chat with its reply, and empty messages in place of what the client will add: the calls' results, or else a question.
// A template renders a reply by what follows it.
func nextTurn(chat *batonv1.ChatRequest, reply *batonv1.Choice) *batonv1.ChatRequest {
	next := proto.CloneOf(chat)
	next.Messages = append(next.Messages,
		&batonv1.ChatMessage{Role: "assistant", Content: reply.GetText(), Reasoning: reply.GetReasoning(), ToolCalls: reply.GetToolCalls()})
	for _, call := range reply.GetToolCalls() {
		next.Messages = append(next.Messages, &batonv1.ChatMessage{Role: "tool", ToolCallId: call.GetId()})
	}
	if len(reply.GetToolCalls()) == 0 {
		next.Messages = append(next.Messages, &batonv1.ChatMessage{Role: "user"})
	}
	return next
}
