package engineclient

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// samplingParams has the sampling fields whose names both engines share.
// All are always sent, because a server would fill a missing one from its model's defaults.
type samplingParams struct {
	Temperature        float64           `json:"temperature"`
	TopP               float64           `json:"top_p"`
	TopK               int32             `json:"top_k"`
	MinP               float64           `json:"min_p"`
	PresencePenalty    float64           `json:"presence_penalty"`
	FrequencyPenalty   float64           `json:"frequency_penalty"`
	RepetitionPenalty  float64           `json:"repetition_penalty"`
	LogitBias          map[int32]float64 `json:"logit_bias,omitempty"`
	IgnoreEOS          bool              `json:"ignore_eos"`
	SkipSpecialTokens  bool              `json:"skip_special_tokens"`
	SpaceSpecialTokens bool              `json:"spaces_between_special_tokens"`
}

func samplingParamsOf(s *batonv1.Sampling) samplingParams {
	p := s.GetParameters()
	one := new(1.0)
	params := samplingParams{
		Temperature:       *cmp.Or(p.Temperature, one),
		TopP:              *cmp.Or(p.TopP, one),
		TopK:              cmp.Or(p.GetTopK(), -1),
		MinP:              p.GetMinP(),
		PresencePenalty:   p.GetPresencePenalty(),
		FrequencyPenalty:  p.GetFrequencyPenalty(),
		RepetitionPenalty: *cmp.Or(p.RepetitionPenalty, one),
		LogitBias:         p.GetLogitBias(),
		IgnoreEOS:         p.GetIgnoreEos(),
		SkipSpecialTokens: !s.GetRule().GetKeepControls(),
	}
	// Both engines refuse a top_p of 0. It keeps only the likeliest token, and so does a top_k of 1.
	if params.TopP == 0 {
		params.TopP = 1
		params.TopK = 1
	}
	return params
}

// hashedSalt returns a digest of the request's cache salt, because vLLM refuses a salt that is long or has a slash.
func hashedSalt(r Request) string {
	if r.Salt == "" {
		return ""
	}
	digest := sha256.Sum256([]byte(r.Salt))
	return hex.EncodeToString(digest[:])
}
