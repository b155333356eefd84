package openaiclient

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// maxChunks bounds the memory that a server which ignores the output limit can make its client use.
const maxChunks = 1 << 20

// Message is one turn of a chat.
type Message struct {
	Role    string `json:"role"`
	Content string `json:"content"`
}

// Request is a completion to time. A field that is not set is not sent.
type Request struct {
	Model string `json:"model,omitempty"`
	// Messages go to the chat route.
	Messages []Message `json:"messages,omitempty"`
	// Prompt, if set, goes to the completions route instead. It is a JSON string or a JSON list of token ids.
	Prompt      json.RawMessage   `json:"-"`
	Temperature *float64          `json:"temperature,omitempty"`
	TopK        *int              `json:"top_k,omitempty"`
	TopP        *float64          `json:"top_p,omitempty"`
	MinP        *float64          `json:"min_p,omitempty"`
	LogitBias   map[int32]float64 `json:"logit_bias,omitempty"`
	IgnoreEOS   bool              `json:"ignore_eos,omitempty"`
	MaxTokens   int               `json:"-"`
	// PromptCacheKey asks the server to keep the requests of one conversation together.
	PromptCacheKey string `json:"prompt_cache_key,omitempty"`
	// Usage asks for the token counts at the end of the stream.
	Usage bool `json:"-"`
	// OnFirstChunk, if set, is called when the first output arrives.
	OnFirstChunk func() `json:"-"`
}

// TokenPrompt encodes token ids for Request.Prompt.
func TokenPrompt(tokens []int32) json.RawMessage {
	// Marshalling numbers cannot fail.
	prompt, _ := json.Marshal(tokens)
	return prompt
}

// Answer is a stream as its client saw it. Usage and Record are nil unless the server sent them.
type Answer struct {
	// Chunks are the times at which the chunks with output arrived.
	Chunks []time.Time
	Usage  *batonv1.Usage
	Record *batonv1.Record
}

// Gaps returns the times between consecutive chunks.
func (a Answer) Gaps() (gaps []time.Duration) {
	for i := 1; i < len(a.Chunks); i++ {
		gaps = append(gaps, a.Chunks[i].Sub(a.Chunks[i-1]))
	}
	return gaps
}

// Stream sends a request and notes when each token arrives. After an error, the Answer has what arrived before it.
func (c *Client) Stream(ctx context.Context, r Request) (Answer, error) {
	events, err := c.openCompletion(ctx, r)
	if err != nil {
		return Answer{}, err
	}
	defer events.Close()
	return timeChunks(events, r.OnFirstChunk)
}

// limitField is one of the two names that a request can give its output limit.
type limitField int

const (
	maxTokens limitField = iota
	maxCompletionTokens
)

// openCompletion finds out which name a server wants for a chat's output limit. OpenAI's newer models refuse max_tokens with
// status 400, while older servers ignore max_completion_tokens and would generate without a limit. So until a chat has
// succeeded, max_tokens is sent first, and a chat that is refused with 400 is sent once more with the other name.
func (c *Client) openCompletion(ctx context.Context, r Request) (*Events, error) {
	open := func(route string, field limitField) (*Events, error) {
		body, err := r.encode(field)
		if err != nil {
			return nil, err
		}
		return c.Open(ctx, Call{Route: route, Body: body})
	}
	if r.Prompt != nil {
		return open("completions", maxTokens)
	}
	const chatRoute = "chat/completions"
	if accepted := c.limitField.Load(); accepted != nil {
		return open(chatRoute, *accepted)
	}
	field := maxTokens
	events, err := open(chatRoute, field)
	if StatusOf(err) == http.StatusBadRequest {
		field = maxCompletionTokens
		events, err = open(chatRoute, field)
	}
	if err == nil {
		c.limitField.Store(&field)
	}
	return events, err
}

func (r Request) encode(field limitField) ([]byte, error) {
	type options struct {
		IncludeUsage bool `json:"include_usage"`
	}
	body := struct {
		Request
		Stream              bool    `json:"stream"`
		Options             options `json:"stream_options,omitzero"`
		MaxTokens           int     `json:"max_tokens,omitempty"`
		MaxCompletionTokens int     `json:"max_completion_tokens,omitempty"`
	}{Request: r, Stream: true, Options: options{r.Usage}}
	if field == maxCompletionTokens {
		body.MaxCompletionTokens = r.MaxTokens
	} else {
		body.MaxTokens = r.MaxTokens
	}
	encoded, err := json.Marshal(body)
	if err != nil || r.Prompt == nil {
		return encoded, err
	}
	// The prompt is spliced in, because Marshal would scan all of a long prompt while the request's clock is running.
	return bytes.Join([][]byte{[]byte(`{"prompt":`), r.Prompt, []byte(","), encoded[1:]}, nil), nil
}

// completionChunk has the fields of either route's chunks that show whether a token arrived.
type completionChunk struct {
	Choices []struct {
		Text  string
		Delta struct {
			Content, Reasoning, Refusal string
			ReasoningContent            string            `json:"reasoning_content"`
			ToolCalls                   []json.RawMessage `json:"tool_calls"`
		}
		FinishReason string `json:"finish_reason"`
	}
	Usage *struct {
		Prompt     int32 `json:"prompt_tokens"`
		Completion int32 `json:"completion_tokens"`
		Details    struct {
			Cached int32 `json:"cached_tokens"`
		} `json:"prompt_tokens_details"`
	}
	// Baton is the request's record, which only Baton sends.
	Baton json.RawMessage
}

// chunkTimer collects an Answer from a stream's chunks.
type chunkTimer struct {
	Answer
	// candidates are the times of all chunks that may have been a token: those with output, and the empty ones before the finish.
	candidates   []time.Time
	finished     bool
	onFirstChunk func()
}

func timeChunks(events *Events, onFirstChunk func()) (Answer, error) {
	timer := chunkTimer{onFirstChunk: onFirstChunk}
	for chunk, err := range Chunks[completionChunk](events) {
		if err != nil {
			return timer.Answer, err
		}
		if err := timer.add(time.Now(), chunk); err != nil {
			return timer.Answer, err
		}
		if len(timer.candidates) == maxChunks {
			break
		}
	}
	// An empty chunk may be no token, like the chunk with only a role that many servers send at once. Or it may be a token without
	// text, such as half a character. The empty chunks were tokens if the usage counts exactly one token for each candidate.
	if int(timer.Usage.GetCompletionTokens()) == len(timer.candidates) {
		timer.Chunks = timer.candidates
	}
	switch {
	case len(timer.Chunks) == 0:
		return timer.Answer, errors.New("no token was streamed; check that the endpoint streams, or change the prompt")
	case !timer.finished && !events.done:
		return timer.Answer, errors.New("the stream ended before the answer did")
	}
	return timer.Answer, nil
}

func (t *chunkTimer) add(now time.Time, chunk *completionChunk) error {
	if isSet(chunk.Baton) {
		record := new(batonv1.Record)
		if err := protoJSON.Unmarshal(chunk.Baton, record); err != nil {
			return fmt.Errorf("read Baton's record: %w", err)
		}
		t.Record = record
	}
	if usage := chunk.Usage; usage != nil {
		t.Usage = &batonv1.Usage{PromptTokens: usage.Prompt, CompletionTokens: usage.Completion, CachedTokens: usage.Details.Cached}
	}
	if len(chunk.Choices) == 0 {
		return nil
	}
	choice := chunk.Choices[0]
	delta := choice.Delta
	t.finished = t.finished || choice.FinishReason != ""
	hasText := choice.Text+delta.Content+delta.Reasoning+delta.ReasoningContent+delta.Refusal != ""
	// Baton sends its record with the finish. If no output came before that, the only token was the end token, and it came here.
	isOnlyToken := t.Record != nil && len(t.Chunks) == 0
	hasOutput := hasText || len(delta.ToolCalls) > 0 || isOnlyToken
	if hasOutput {
		t.Chunks = append(t.Chunks, now)
		if len(t.Chunks) == 1 && t.onFirstChunk != nil {
			t.onFirstChunk()
		}
	}
	if hasOutput || !t.finished {
		t.candidates = append(t.candidates, now)
	}
	return nil
}
