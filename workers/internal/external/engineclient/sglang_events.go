package engineclient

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
		Sampled []sglangLogprob   `json:"output_token_logprobs"`
		Top     [][]sglangLogprob `json:"output_top_logprobs"`
	} `json:"meta_info"`
}

// sglangLogprob is read from a JSON list of three: a log probability, a token id and the token's text.
type sglangLogprob struct{ *batonv1.TokenLogprob }

func (t *sglangLogprob) UnmarshalJSON(data []byte) error {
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

// sglangChunker turns a stream's events into chunks. Depending on the server's settings, each event has either
// the whole output so far, or only what was added to it.
type sglangChunker struct {
	conn     *connection
	logprobs bool
	// tokens and bytes count the output that earlier events brought.
	tokens, bytes int
}

func (a *sglangChunker) next(event *sglangEvent) (chunk Chunk, err error) {
	meta := &event.Meta
	switch finish := meta.Finish; finish.Type {
	case "":
	case "stop":
		chunk.Finish = batonv1.FinishReason_FINISH_REASON_STOP
	case "length":
		chunk.Finish = batonv1.FinishReason_FINISH_REASON_LENGTH
	default:
		return chunk, a.conn.statusError(cmp.Or(finish.Status, http.StatusInternalServerError), cmp.Or(finish.Message, finish.Type))
	}
	added := meta.Count - a.tokens
	if added < 0 || added > len(event.Tokens) {
		return chunk, a.conn.protocolError("its tokens do not match their count")
	}
	chunk.Tokens = event.Tokens[len(event.Tokens)-added:]
	chunk.Text = event.Text
	if cumulative := len(event.Tokens) > added; cumulative {
		chunk.Text = event.Text[min(a.bytes, len(event.Text)):]
	}
	if a.tokens == 0 && added > 0 {
		chunk.Cache = &batonv1.CacheHits{MemoryTokens: meta.Cached}
	}
	a.tokens = meta.Count
	a.bytes += len(chunk.Text)
	if !a.logprobs {
		return chunk, nil
	}
	if len(meta.Sampled) < added {
		return chunk, a.conn.protocolError("it did not give each token its log probability")
	}
	for i, sampled := range meta.Sampled[len(meta.Sampled)-added:] {
		if len(meta.Top) >= added {
			for _, top := range meta.Top[len(meta.Top)-added+i] {
				sampled.Top = append(sampled.Top, top.TokenLogprob)
			}
		}
		chunk.Logprobs = append(chunk.Logprobs, sampled.TokenLogprob)
	}
	return chunk, nil
}
