package remote

import (
	"cmp"
	"encoding/json"
	"errors"
	"net/http"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

type sglangEvent struct {
	Text   string
	Tokens []int32 `json:"output_ids"`
	Meta   struct {
		Count  int   `json:"completion_tokens"`
		Cached int32 `json:"cached_tokens"`
		Finish struct {
			Type, Message string
			Status        int `json:"status_code"`
		} `json:"finish_reason"`
		Own []triple   `json:"output_token_logprobs"`
		Top [][]triple `json:"output_top_logprobs"`
	} `json:"meta_info"`
}

// triple is a list of a log probability, a token and its text.
type triple struct{ *batonv1.TokenLogprob }

func (t *triple) UnmarshalJSON(data []byte) error {
	var parts [3]json.RawMessage
	var text string
	t.TokenLogprob = new(batonv1.TokenLogprob)
	err := json.Unmarshal(data, &parts)
	if err == nil {
		err = errors.Join(json.Unmarshal(parts[0], &t.Logprob), json.Unmarshal(parts[1], &t.TokenId), json.Unmarshal(parts[2], &text))
	}
	t.Piece = []byte(text)
	return err
}

// sglangAnswer makes chunks of events, which have either the whole answer so far or only its growth.
type sglangAnswer struct {
	*Server
	logprobs      bool
	tokens, bytes int
}

func (a *sglangAnswer) next(event *sglangEvent) (chunk Chunk, err error) {
	meta := &event.Meta
	switch finish := meta.Finish; finish.Type {
	case "":
	case "stop":
		chunk.Finish = batonv1.FinishReason_FINISH_REASON_STOP
	case "length":
		chunk.Finish = batonv1.FinishReason_FINISH_REASON_LENGTH
	default:
		return chunk, a.statusError(cmp.Or(finish.Status, http.StatusInternalServerError), cmp.Or(finish.Message, finish.Type))
	}
	grown := meta.Count - a.tokens
	if grown < 0 || grown > len(event.Tokens) {
		return chunk, a.protocolError("its tokens do not match their count")
	}
	chunk.Tokens, chunk.Text = event.Tokens[len(event.Tokens)-grown:], event.Text
	if len(event.Tokens) > grown {
		chunk.Text = event.Text[min(a.bytes, len(event.Text)):]
	}
	if a.tokens == 0 && grown > 0 {
		chunk.Cache = &batonv1.CacheHits{MemoryTokens: meta.Cached}
	}
	a.tokens, a.bytes = meta.Count, a.bytes+len(chunk.Text)
	if !a.logprobs {
		return chunk, nil
	}
	if len(meta.Own) < grown {
		return chunk, a.protocolError("it did not give each token its log probability")
	}
	for i, own := range meta.Own[len(meta.Own)-grown:] {
		if len(meta.Top) >= grown {
			for _, top := range meta.Top[len(meta.Top)-grown+i] {
				own.Top = append(own.Top, top.TokenLogprob)
			}
		}
		chunk.Logprobs = append(chunk.Logprobs, own.TokenLogprob)
	}
	return chunk, nil
}
