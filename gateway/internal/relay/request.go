package relay

import (
	"fmt"
	"math"
	"slices"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

const (
	maxStops     = 64
	maxStopBytes = 1024
)

// Request is a generation, from any front. It has one of Prompt, Tokens and Messages.
type Request struct {
	Arrived    time.Time
	Model      string
	Prompt     string
	Tokens     []int32
	Messages   []*batonv1.ChatMessage
	Parameters *batonv1.Parameters
	// Chat says that Messages is what the client meant to give.
	Chat bool
}

func (r Request) promptField() string {
	if r.Chat {
		return "messages"
	}
	return "prompt"
}

func (r Request) check() error {
	switch {
	case r.Prompt == "" && len(r.Tokens) == 0 && len(r.Messages) == 0:
		return Invalid(r.promptField(), "must not be empty")
	case r.Prompt != "" && len(r.Tokens)+len(r.Messages) > 0:
		return Invalid("prompt", "cannot be combined with token ids or messages")
	}
	for i, message := range r.Messages {
		if !slices.Contains([]string{"system", "developer", "user", "assistant"}, message.GetRole()) {
			return Invalid(fmt.Sprintf("messages[%d].role", i), fmt.Sprintf("must be system, developer, user or assistant, not %.40q", message.GetRole()))
		}
	}
	if r.Parameters == nil {
		return nil
	}
	return checkParameters(r.Parameters)
}

func checkParameters(p *batonv1.Parameters) error {
	for _, bounded := range []struct {
		name      string
		value     *float64
		low, high float64
	}{
		{"temperature", p.Temperature, 0, 2},
		{"top_p", p.TopP, 0, 1},
		{"min_p", p.MinP, 0, 1},
		{"presence_penalty", p.PresencePenalty, -2, 2},
		{"frequency_penalty", p.FrequencyPenalty, -2, 2},
		{"repetition_penalty", p.RepetitionPenalty, 0.01, 2},
	} {
		if v := bounded.value; v != nil && (math.IsNaN(*v) || *v < bounded.low || *v > bounded.high) {
			return Invalid(bounded.name, fmt.Sprintf("must be from %g to %g, not %g", bounded.low, bounded.high, *v))
		}
	}
	for _, bias := range p.GetLogitBias() {
		if math.IsNaN(bias) || math.Abs(bias) > 100 {
			return Invalid("logit_bias", fmt.Sprintf("takes values from -100 to 100, not %g", bias))
		}
	}
	switch {
	case p.MaxTokens != nil && p.GetMaxTokens() < 1:
		return Invalid("max_tokens", fmt.Sprintf("must be at least 1, not %d", p.GetMaxTokens()))
	case p.GetTopK() < -1:
		return Invalid("top_k", "must be positive, or 0 or -1 to keep every token")
	case len(p.GetStop()) > maxStops:
		return Invalid("stop", fmt.Sprintf("takes at most %d strings", maxStops))
	case slices.ContainsFunc(p.GetStop(), func(stop string) bool { return stop == "" || len(stop) > maxStopBytes }):
		return Invalid("stop", fmt.Sprintf("takes strings of 1 to %d bytes", maxStopBytes))
	}
	return nil
}

// checkVocabulary refuses the token ids that a worker does not have.
func (r Request) checkVocabulary(size int32) error {
	outside := func(field string, token int32) error {
		return Invalid(field, fmt.Sprintf("has the token id %d, but the model's ids run from 0 to %d", token, size-1))
	}
	for _, token := range r.Tokens {
		if token < 0 || token >= size {
			return outside("prompt", token)
		}
	}
	for token := range r.Parameters.GetLogitBias() {
		if token < 0 || token >= size {
			return outside("logit_bias", token)
		}
	}
	return nil
}
