// Package chat is a terminal client of a gateway's gRPC API.
// Answers go to standard output, and everything else to standard error.
package chat

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/term"
	"google.golang.org/grpc/status"

	"github.com/baton/baton/cmd/baton/internal/client"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/models"
	"github.com/baton/baton/services/term/plaintext"
)

// Config names the gateway and the model, and holds the system message and the sampling parameters.
type Config struct {
	Gateway       client.Target
	Model, System string
	Parameters    *batonv1.Parameters
}

// Session is one conversation.
type Session struct {
	config  Config
	client  *client.Client
	history []*batonv1.ChatMessage
}

// Open checks that the gateway answers and takes the key.
func Open(ctx context.Context, c Config) (*Session, error) {
	var served *batonv1.ListModelsResponse
	gateway, err := client.Open(ctx, c.Gateway, func(ctx context.Context, gateway *client.Client) (err error) {
		served, err = gateway.ListModels(ctx, &batonv1.ListModelsRequest{})
		return err
	})
	if err != nil {
		return nil, err
	}
	s := &Session{config: c, client: gateway}
	// The model may be given as it was to `up`: as a path, or with a quantization.
	serves := func(name string) bool {
		return slices.ContainsFunc(served.GetModels(), func(m *batonv1.Model) bool {
			return m.GetId() == name || slices.Contains(m.GetAliases(), name)
		})
	}
	if name := models.Name(c.Model); c.Model != "" && !serves(c.Model) && serves(name) {
		s.config.Model = name
	}
	s.clearHistory()
	return s, nil
}

// Close ends the connection.
func (s *Session) Close() { s.client.Close() }

func (s *Session) clearHistory() {
	s.history = nil
	if s.config.System != "" {
		s.history = []*batonv1.ChatMessage{{Role: "system", Content: strings.ToValidUTF8(s.config.System, "\ufffd")}}
	}
}

// Ask writes the answer as it comes, and then its speed. A turn that fails is left out of the conversation.
func (s *Session) Ask(ctx context.Context, prompt string) error {
	ctx, cancel := context.WithCancel(s.client.WithKey(ctx))
	defer cancel()
	messages := append(slices.Clip(s.history), &batonv1.ChatMessage{Role: "user", Content: strings.ToValidUTF8(prompt, "\ufffd")})
	var answer strings.Builder
	var first, last time.Time
	thinking := false
	sent := time.Now()
	stream, err := s.client.ChatStream(ctx, &batonv1.ChatRequest{Model: s.config.Model, Messages: messages, Parameters: s.config.Parameters})
	for err == nil {
		var event *batonv1.Event
		event, err = stream.Recv()
		if event.GetFinish() != nil {
			s.history = slices.Concat(messages, []*batonv1.ChatMessage{{Role: "assistant", Content: answer.String()}})
			return errors.Join(write(os.Stdout, "\n"), write(os.Stderr, summary(event, first.Sub(sent), last.Sub(first))))
		}
		delta := event.GetDelta()
		if delta == nil {
			continue
		}
		last = time.Now()
		if first.IsZero() {
			first = last
		}
		thought := delta.GetReasoning()
		thinking = thinking || thought != ""
		if thinking && delta.GetText() != "" {
			thought += "\n\n"
			thinking = false
		}
		answer.WriteString(delta.GetText())
		err = errors.Join(write(os.Stderr, thought), write(os.Stdout, delta.GetText()))
	}
	if !first.IsZero() {
		_ = write(os.Stderr, "\n")
	}
	return errors.New(plaintext.Printable(status.Convert(err).Message()))
}

// summary describes an answer in one line, with the times as this client saw them. rest runs from the first token to the last.
func summary(finish *batonv1.Event, ttft, rest time.Duration) string {
	tokens := finish.GetFinish().GetUsage().GetCompletionTokens()
	var facts []string
	if ttft > 0 {
		facts = append(facts, fmt.Sprintf("TTFT %d ms", ttft.Milliseconds()))
	}
	if tokens > 1 && rest > 0 {
		facts = append(facts, fmt.Sprintf("%.1f tokens/s", float64(tokens-1)/rest.Seconds()), fmt.Sprintf("%d tokens", tokens))
	}
	facts = append(facts, finish.GetFinish().GetRecord().GetRoute(), finish.GetModel())
	if cached := finish.GetFinish().GetUsage().GetCachedTokens(); cached > 0 {
		facts = append(facts, fmt.Sprintf("%d cached", cached))
	}
	if finish.GetFinish().GetRecord().GetSimulated() {
		facts = append(facts, "simulated")
	}
	if finish.GetFinish().GetReason() == batonv1.FinishReason_FINISH_REASON_LENGTH {
		facts = append(facts, "cut off at its length limit")
	}
	return "[" + strings.Join(facts, ", ") + "]\n"
}

// write removes control characters from text for a terminal, and leaves text as it is for a pipe.
func write(to *os.File, text string) error {
	if text == "" {
		return nil
	}
	if term.IsTerminal(int(to.Fd())) {
		text = plaintext.Printable(text)
	}
	_, err := to.WriteString(text)
	return err
}
