package policy

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// Split says when prompts go to a prefill worker.
type Split string

const (
	// Auto is Always, except that a short prompt does not wait behind others while its decode worker is idle.
	Auto Split = "auto"
	// Always splits whenever a prefill worker can take the prompt.
	Always Split = "always"
	// Never leaves every prompt to its decode worker.
	Never Split = "never"
)

// Candidate is a worker as one gateway sees it.
type Candidate struct {
	*batonv1.Worker
	// Requests and Tokens are what this gateway has in flight there.
	Requests, Tokens int
}

// A report counts every gateway's work but is late; the gateway's own count is prompt but partial.
func (c Candidate) requests() int {
	return max(c.Requests, int(c.GetLoad().GetWaiting()+c.GetLoad().GetRunning()))
}

func (c Candidate) backlog() int { return max(c.Tokens, int(c.GetLoad().GetBacklogTokens())) }

func (c Candidate) holds(tokens int) bool { return tokens <= int(c.GetCapacity().GetContextTokens()) }

// Decoder returns the least loaded of the workers that hold the prompt. Ties go to the earlier.
func Decoder(candidates []Candidate, prompt int) (chosen Candidate, ok bool) {
	able := slices.DeleteFunc(slices.Clone(candidates), func(c Candidate) bool { return !c.holds(prompt) })
	if len(able) == 0 {
		return Candidate{}, false
	}
	// By the share of slots that would be taken, so that a larger worker gets more.
	return slices.MinFunc(able, func(a, b Candidate) int {
		return cmp.Compare((a.requests()+1)*int(b.GetCapacity().GetSlots()), (b.requests()+1)*int(a.GetCapacity().GetSlots()))
	}), true
}

// Splits reports whether a prompt is meant for one of the prefill workers.
func Splits(mode Split, decoder Candidate, prefillers []Candidate, prompt int) bool {
	// Prefill leaves out the last token.
	if mode == Never || prompt < 2 {
		return false
	}
	if mode == Always {
		return true
	}
	allBusy := !slices.ContainsFunc(prefillers, func(c Candidate) bool { return c.backlog() <= kvtransfer.BlockTokens })
	wouldOnlyWait := allBusy && prompt <= kvtransfer.BlockTokens && decoder.requests() == 0
	return len(prefillers) > 0 && !wouldOnlyWait
}

// Prefiller returns the worker with the least backlog that can pair with the decoder, or why none can.
func Prefiller(candidates []Candidate, decoder Candidate, prompt int) (Candidate, error) {
	obstacle := fmt.Errorf("no prefill worker of %s is available", decoder.GetModel())
	var able []Candidate
	for _, c := range candidates {
		if err := kvtransfer.Compatible(c.GetFingerprint(), decoder.GetFingerprint()); err != nil {
			obstacle = fmt.Errorf("%s cannot pair with %s: %w", c.GetId(), decoder.GetId(), err)
		} else if !c.holds(prompt - 1) {
			obstacle = fmt.Errorf("the context of %s holds only %d tokens", c.GetId(), c.GetCapacity().GetContextTokens())
		} else {
			able = append(able, c)
		}
	}
	if len(able) == 0 {
		return Candidate{}, obstacle
	}
	return slices.MinFunc(able, func(a, b Candidate) int { return cmp.Compare(a.backlog(), b.backlog()) }), nil
}
