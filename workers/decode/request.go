package decode

import (
	"context"
	"fmt"
	"slices"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/internal/draft"
	"github.com/baton/baton/workers/internal/line"
	"github.com/baton/baton/workers/internal/sampling"
)

// newRequest fails only for a fault of the request's own.
func (w *Worker) newRequest(ctx context.Context, start *batonv1.DecodeStart) (*request, error) {
	prompt, parameters := slices.Clip(start.GetPrompt()), start.GetParameters()
	if err := engine.CheckTokens(w.config.Engine, prompt); err != nil {
		return nil, err
	}
	rules, err := sampling.NewRules(w.config.Engine.Vocabulary(), start)
	if err != nil {
		return nil, err
	}
	r := &request{
		worker: w, prompt: len(prompt), resumed: len(start.GetResume()) > 0,
		// The last token needs no place in the context, so a prompt that fills it still gets one.
		maxTokens: int(w.info.Capacity.GetContextTokens()) - len(prompt) + 1,
		handOffs:  make(chan *handOff, maxHandOffs),
		out:       outbox{posted: line.NewSignal()},
		account:   account{unsent: true, spare: start.GetCache().GetSpare()},
	}
	if asked := int(parameters.GetMaxTokens()); asked > 0 {
		r.maxTokens = min(r.maxTokens, asked)
	}
	if r.resumed {
		err = r.resume(start, rules)
	} else {
		r.startAnswers(start, rules)
	}
	if err != nil {
		return nil, err
	}
	var table draft.Table
	if w.config.Speculate {
		table = draft.NewTable(prompt)
	}
	for _, s := range r.answers {
		s.Urgency, s.Sources, s.Hold = start.GetUrgency(), start.GetCache().GetSources(), w.config.Store.NewHold(start.GetCache())
		s.ctx, s.leave = context.WithCancel(ctx)
		if table != nil {
			s.lookup = draft.NewLookup(table)
		}
	}
	first := r.answers[0]
	first.awaiting = start.GetAwaitKv() && first.Needs() > 0 && (!r.resumed || len(r.answers) == 1)
	return r, nil
}

func (r *request) chainOf(start *batonv1.DecodeStart, tokens []int32) kvtransfer.Chain {
	return kvtransfer.NewChain(r.worker.info.Fingerprint, start.GetCache().GetSalt(), tokens[:len(tokens)-1])
}

func (r *request) startAnswers(start *batonv1.DecodeStart, rules *sampling.Rules) {
	prompt := slices.Clip(start.GetPrompt())
	chain, shared := r.chainOf(start, prompt), new(promptCopy)
	for index := range min(max(1, start.GetParameters().GetN()), formats.MaxPerPrompt) {
		r.answers = append(r.answers, &sequence{request: r, index: index, tokens: prompt, chain: chain, sampler: rules.Sampler(index), copy: shared})
	}
	r.answers[0].copy = nil
}

// resume makes each answer a sequence like one that was preempted. They share the prompt's blocks through the store.
func (r *request) resume(start *batonv1.DecodeStart, rules *sampling.Rules) error {
	// A full line takes it in, and never sheds it.
	r.begun.Store(true)
	for _, begun := range start.GetResume()[:min(len(start.GetResume()), formats.MaxPerPrompt)] {
		s := &sequence{request: r, index: begun.GetIndex(), tokens: slices.Concat(start.GetPrompt(), begun.GetTokens()), sampler: rules.Sampler(begun.GetIndex()), promptSaved: true}
		if err := engine.CheckTokens(r.worker.config.Engine, s.tokens); err != nil {
			return err
		}
		if s.generated() >= r.maxTokens {
			return fmt.Errorf("answer %d already has all its %d tokens", s.index, r.maxTokens)
		}
		if err := s.sampler.Replay(begun.GetTokens()); err != nil {
			return fmt.Errorf("answer %d cannot be resumed: %w", s.index, err)
		}
		s.chain = r.chainOf(start, s.tokens)
		r.answers = append(r.answers, s)
	}
	return nil
}
