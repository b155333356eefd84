package relay

import (
	"cmp"
	"fmt"
	"iter"
	"math"
	"slices"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
)

const (
	maxStops       = 64
	maxStopBytes   = 1024
	maxTopLogprobs = 20
)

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
	case p.GetMinTokens() < 0 || p.MaxTokens != nil && p.GetMinTokens() > p.GetMaxTokens():
		return Invalid("min_tokens", fmt.Sprintf("must be from 0 to max_tokens, not %d", p.GetMinTokens()))
	case p.N != nil && (p.GetN() < 1 || p.GetN() > formats.MaxPerPrompt):
		return Invalid("n", fmt.Sprintf("must be from 1 to %d, not %d", formats.MaxPerPrompt, p.GetN()))
	case p.GetTopLogprobs() < 0 || p.GetTopLogprobs() > maxTopLogprobs:
		return Invalid("top_logprobs", fmt.Sprintf("must be from 0 to %d, not %d", maxTopLogprobs, p.GetTopLogprobs()))
	case p.GetTopLogprobs() > 0 && !p.GetLogprobs():
		return Invalid("top_logprobs", "needs logprobs to be true")
	case p.GetTopK() < -1:
		return Invalid("top_k", "must be positive, or 0 or -1 to keep every token")
	case len(p.GetStop()) > maxStops:
		return Invalid("stop", fmt.Sprintf("takes at most %d strings", maxStops))
	case slices.ContainsFunc(p.GetStop(), func(stop string) bool { return stop == "" || len(stop) > maxStopBytes }):
		return Invalid("stop", fmt.Sprintf("takes strings of 1 to %d bytes", maxStopBytes))
	}
	return checkFormat(p.GetResponseFormat())
}

func checkFormat(f *batonv1.ResponseFormat) error {
	switch {
	case !formats.IsJSON(f) && cmp.Or(f.GetType(), formats.Text) != formats.Text:
		return Invalid("response_format", fmt.Sprintf("must have the type text, json_object or json_schema, not %.40q", f.GetType()))
	case (f.GetType() == formats.JSONSchema) != (f.GetSchema() != ""):
		return Invalid("response_format", "must have a schema if its type is json_schema, and otherwise none")
	}
	return nil
}

// checkVocabulary refuses the token ids that a worker does not have. A size of 0 leaves the upper end to the engine.
func checkVocabulary(field string, tokens iter.Seq[int32], size int32) error {
	for token := range tokens {
		if token < 0 && size == 0 {
			return Invalid(field, fmt.Sprintf("has the negative token id %d", token))
		}
		if token < 0 || token >= size && size > 0 {
			return Invalid(field, fmt.Sprintf("has the token id %d, but the model's ids run from 0 to %d", token, size-1))
		}
	}
	return nil
}
