package jsonbody

import (
	"encoding/json"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/baton/baton/gateway/internal/api"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// Sampling has the fields that every front end takes under vLLM's names, also where the front end's own API lacks them.
type Sampling struct {
	MinTokens          int32             `json:"min_tokens,omitzero"`
	Temperature        *float64          `json:"temperature,omitzero"`
	TopP               *float64          `json:"top_p,omitzero"`
	TopK               *int32            `json:"top_k,omitzero"`
	MinP               *float64          `json:"min_p,omitzero"`
	Seed               *int64            `json:"seed,omitzero"`
	IgnoreEOS          bool              `json:"ignore_eos,omitzero"`
	LogitBias          map[int32]float64 `json:"logit_bias,omitempty"`
	PresencePenalty    *float64          `json:"presence_penalty,omitzero"`
	FrequencyPenalty   *float64          `json:"frequency_penalty,omitzero"`
	RepetitionPenalty  *float64          `json:"repetition_penalty,omitzero"`
	ChatTemplateKwargs json.RawMessage   `json:"chat_template_kwargs,omitzero"`
}

// Parameters returns new parameters, which the caller completes.
func (s Sampling) Parameters() *batonv1.Parameters {
	return &batonv1.Parameters{
		MinTokens: s.MinTokens, IgnoreEos: s.IgnoreEOS, Seed: s.Seed, LogitBias: s.LogitBias,
		Temperature: s.Temperature, TopP: s.TopP, TopK: s.TopK, MinP: s.MinP,
		PresencePenalty: s.PresencePenalty, FrequencyPenalty: s.FrequencyPenalty, RepetitionPenalty: s.RepetitionPenalty,
	}
}

// ReadVariables gives a chat the variables for its template.
func (s Sampling) ReadVariables(chat *batonv1.ChatRequest) error {
	if Absent(s.ChatTemplateKwargs) {
		return nil
	}
	chat.ChatTemplateKwargs = new(structpb.Struct)
	if err := protojson.Unmarshal(s.ChatTemplateKwargs, chat.ChatTemplateKwargs); err != nil {
		return api.Invalid("chat_template_kwargs", "must be a JSON object")
	}
	return nil
}
