package openaiclient

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// maxChunks bounds what a server that ignores the limit can make its client keep.
const maxChunks = 1 << 20

// Message is a turn of a chat.
type Message struct {
	Role    string `json:"role"`
	Content string `json:"content"`
}

// Request has Messages for the chat route, or else a Prompt: a JSON string or list of token ids.
type Request struct {
	Model       string          `json:"model,omitempty"`
	Messages    []Message       `json:"messages,omitempty"`
	Prompt      json.RawMessage `json:"-"`
	Temperature *float64        `json:"temperature,omitempty"`
	IgnoreEOS   bool            `json:"ignore_eos,omitempty"`
	MaxTokens   int             `json:"-"`
	Usage       bool            `json:"-"`
}

// Answer is a stream as its client saw it. Usage and Record are nil unless the server sent them.
type Answer struct {
	// Chunks are the times at which output came.
	Chunks []time.Time
	Usage  *batonv1.Usage
	Record *batonv1.Record
}

// Gaps returns the times between the chunks.
func (a Answer) Gaps() (gaps []time.Duration) {
	for i := 1; i < len(a.Chunks); i++ {
		gaps = append(gaps, a.Chunks[i].Sub(a.Chunks[i-1]))
	}
	return gaps
}

func (r Request) encode(newLimit bool) ([]byte, error) {
	type options struct {
		IncludeUsage bool `json:"include_usage"`
	}
	body := struct {
		Request
		Stream   bool    `json:"stream"`
		Options  options `json:"stream_options,omitzero"`
		OldLimit int     `json:"max_tokens,omitempty"`
		NewLimit int     `json:"max_completion_tokens,omitempty"`
	}{Request: r, Stream: true, Options: options{r.Usage}, OldLimit: r.MaxTokens}
	if newLimit {
		body.OldLimit, body.NewLimit = 0, r.MaxTokens
	}
	encoded, err := json.Marshal(body)
	if err != nil || r.Prompt == nil {
		return encoded, err
	}
	// Spliced in, because Marshal would scan a long prompt while the clock runs.
	return bytes.Join([][]byte{[]byte(`{"prompt":`), r.Prompt, []byte(","), encoded[1:]}, nil), nil
}

// Stream returns what came, also after an error.
func (c *Client) Stream(ctx context.Context, r Request) (Answer, error) {
	route, newLimit := "chat/completions", c.newLimit.Load()
	if r.Prompt != nil {
		route = "completions"
	}
	body, err := r.encode(newLimit)
	if err != nil {
		return Answer{}, err
	}
	reply, err := c.Send(ctx, http.MethodPost, route, body)
	if err != nil && !newLimit && strings.Contains(err.Error(), "max_completion_tokens") {
		c.newLimit.Store(true)
		return c.Stream(ctx, r)
	}
	if err != nil {
		return Answer{}, err
	}
	defer Finish(reply)
	return read(reply)
}

type chunk struct {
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
	Error, Baton json.RawMessage
}

// reader keeps the chunks that have output, and beside them all that may have been a token.
type reader struct {
	Answer
	possible []time.Time
	finished bool
}

func read(stream io.Reader) (Answer, error) {
	var r reader
	events := NewEvents(stream, maxReplyBytes)
	for data := range events.All() {
		if err := r.take(time.Now(), data); err != nil {
			return r.Answer, err
		}
		if len(r.possible) == maxChunks {
			break
		}
	}
	// A chunk with only a role, as many servers send at once, is no token. But a token can have no text,
	// such as half a character. Empty chunks were tokens if the usage counts exactly one for each chunk.
	if int(r.Usage.GetCompletionTokens()) == len(r.possible) {
		r.Chunks = r.possible
	}
	switch {
	case events.Err() != nil:
		return r.Answer, fmt.Errorf("read the stream: %w", events.Err())
	case len(r.Chunks) == 0:
		return r.Answer, errors.New("no token was streamed; check that the endpoint streams, or change the prompt")
	case !r.finished && !events.Done:
		return r.Answer, errors.New("the stream ended before the answer did")
	}
	return r.Answer, nil
}

func present(value json.RawMessage) bool { return len(value) > 0 && string(value) != "null" }

func (r *reader) take(now time.Time, data []byte) error {
	var c chunk
	if err := json.Unmarshal(data, &c); err != nil {
		return fmt.Errorf("an event is not OpenAI's: %w", err)
	}
	if present(c.Error) {
		return fmt.Errorf("the stream failed: %s", c.Error)
	}
	if record := new(batonv1.Record); present(c.Baton) {
		if err := lenient.Unmarshal(c.Baton, record); err != nil {
			return fmt.Errorf("read Baton's record: %w", err)
		}
		r.Record = record
	}
	if u := c.Usage; u != nil {
		r.Usage = &batonv1.Usage{PromptTokens: u.Prompt, CompletionTokens: u.Completion, CachedTokens: u.Details.Cached}
	}
	if len(c.Choices) == 0 {
		return nil
	}
	choice := c.Choices[0]
	d := choice.Delta
	r.finished = r.finished || choice.FinishReason != ""
	output := choice.Text+d.Content+d.Reasoning+d.ReasoningContent+d.Refusal != "" || len(d.ToolCalls) > 0
	// Baton's record shows that an answer with no text had its end token.
	output = output || r.Record != nil && len(r.Chunks) == 0
	if output {
		r.Chunks = append(r.Chunks, now)
	}
	if output || !r.finished {
		r.possible = append(r.possible, now)
	}
	return nil
}
