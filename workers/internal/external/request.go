package external

import (
	"cmp"
	"errors"
	"fmt"

	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/xgrammar"
	"github.com/baton/baton/services/policy/sched"
	"github.com/baton/baton/workers/internal/external/engineclient"
	"github.com/baton/baton/workers/internal/session"
)

// request is what the choices of one Decode stream share. The first choice gets the prompt's KV.
// The others wait for its first token, so that they find the prompt in the server's cache.
type request struct {
	worker  *Worker
	session *session.Session
	choices []*choice
	// prompt is the first choice's chain.
	prompt kvtransfer.Chain
	// promptCached is closed at the first choice's first token.
	promptCached chan struct{}
	// report belongs to the first choice's goroutine.
	report *batonv1.DecodeReport
}

// newRequest fails only for a fault of the request's own.
func newRequest(w *Worker, s *session.Session) (*request, error) {
	start := s.Start
	rule, err := xgrammar.Rule(start.GetForm(), start.GetParameters().GetResponseFormat())
	if err != nil {
		return nil, err
	}
	if s.Resumed() && rule.GetSchema()+rule.GetStructuralTag() != "" {
		return nil, errors.New("a server cannot go on with an answer that a grammar holds")
	}
	if len(s.Choices) > 1 && w.server.NeedsPeer {
		return nil, fmt.Errorf("n is not supported: this server cannot take %d answers to a prompt", len(s.Choices))
	}

	r := &request{
		worker:       w,
		session:      s,
		prompt:       w.chain(start.GetCache(), s.Choices[0].Tokens),
		promptCached: make(chan struct{}),
		report:       new(batonv1.DecodeReport),
	}
	for i, asked := range s.Choices {
		// To the server, the output of an earlier worker is part of the prompt.
		earlier := asked.Tokens[len(start.GetPrompt()):]
		parameters := serverParameters(s, asked.Index, len(earlier))
		c := &choice{
			sequence: newSequence(asked.Context, s.Shed, len(asked.Tokens), int(parameters.GetMaxTokens())),
			request:  r,
			index:    asked.Index,
			earlier:  earlierOutput{tokens: earlier, textEnd: string(asked.TextEnd)},
			prompt: engineclient.Request{
				Prompt:   asked.Tokens,
				Salt:     start.GetCache().GetSalt(),
				Sampling: &batonv1.Sampling{Parameters: parameters, Rule: rule},
			},
		}
		c.preempt = r.preempt
		if i > 0 {
			c.entry.Awaits = sched.SiblingKV
			c.entry.SharedTokens = len(start.GetPrompt()) - 1
		} else if start.GetAwaitKv() {
			c.entry.Awaits = sched.HandOff
		}
		r.choices = append(r.choices, c)
	}
	return r, nil
}

// preempt ends all the choices at once, which makes the server free their slots. A gateway whose
// client lags learns of it only later, and then resumes the request.
func (r *request) preempt() {
	r.session.Preempt()
	for _, c := range r.session.Choices {
		c.Stop()
	}
}

// serverParameters returns what to ask of the server for one choice, which already has so many tokens.
func serverParameters(s *session.Session, index int32, generated int) *batonv1.Parameters {
	asked := s.Start.GetParameters()
	p := proto.CloneOf(cmp.Or(asked, new(batonv1.Parameters)))
	// Each choice is a request of its own, the gateway looks for stop strings, and the rule has the response format.
	p.N = nil
	p.Stop = nil
	p.ResponseFormat = nil
	p.MaxTokens = new(int32(s.MaxTokens - generated))
	p.MinTokens = max(0, min(int32(s.MaxTokens), asked.GetMinTokens())-int32(generated))
	// A seed takes a server off its fastest sampler, so it gets one only if the client chose it.
	p.Seed = nil
	if !s.Start.GetSeedDrawn() {
		p.Seed = new(asked.GetSeed() + int64(index))
	}
	return p
}
