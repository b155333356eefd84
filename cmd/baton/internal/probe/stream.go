package probe

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"time"
)

// maxGaps bounds what a server that ignores the limit can make the probe keep.
const maxGaps = 1 << 20

// record is what the probe shows of Baton's.
type record struct {
	TTFT      float64 `json:"ttft_ms"`
	Simulated bool    `json:"simulated"`
}

type chunk struct {
	Choices []struct {
		Delta struct {
			Content, Reasoning, Refusal string
			ReasoningContent            string            `json:"reasoning_content"`
			ToolCalls                   []json.RawMessage `json:"tool_calls"`
		}
		FinishReason string `json:"finish_reason"`
	}
	Error json.RawMessage
	Baton *record
}

// read times the chunks that have output. A chunk with only a role, as many servers send at once, is no token.
func (s *sample) read(stream io.Reader, sent time.Time) error {
	lines, last, finished := bufio.NewScanner(stream), time.Time{}, false
	lines.Buffer(nil, maxReplyBytes)
	for lines.Scan() && len(s.gaps) < maxGaps {
		now := time.Now()
		data, ok := bytes.CutPrefix(lines.Bytes(), []byte("data:"))
		if data = bytes.TrimSpace(data); !ok || len(data) == 0 {
			continue
		}
		if string(data) == "[DONE]" {
			finished = true
			break
		}
		var c chunk
		if err := json.Unmarshal(data, &c); err != nil {
			return fmt.Errorf("an event is not OpenAI's: %w", err)
		}
		if len(c.Error) > 0 && string(c.Error) != "null" {
			return fmt.Errorf("the stream failed: %s", c.Error)
		}
		if c.Baton != nil {
			s.server = c.Baton
		}
		if len(c.Choices) == 0 {
			continue
		}
		finished = finished || c.Choices[0].FinishReason != ""
		switch d := c.Choices[0].Delta; {
		case d.Content+d.Reasoning+d.ReasoningContent+d.Refusal == "" && len(d.ToolCalls) == 0:
		case last.IsZero():
			s.ttft, last = now.Sub(sent), now
		default:
			s.gaps, last = append(s.gaps, now.Sub(last)), now
		}
	}
	switch {
	case lines.Err() != nil:
		return fmt.Errorf("read the stream: %w", lines.Err())
	case last.IsZero():
		return errors.New("no token was streamed; check that the endpoint streams, or change --prompt")
	case !finished:
		return errors.New("the stream ended before the answer did")
	}
	return nil
}
