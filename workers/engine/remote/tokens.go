package remote

import (
	"context"
	"encoding/json"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// tokenizing is the same for both engines.
type tokenizing struct {
	Model     string          `json:"model"`
	Prompt    *string         `json:"prompt,omitempty"`
	Start     *bool           `json:"add_special_tokens,omitempty"`
	Messages  []message       `json:"messages,omitempty"`
	Variables json.RawMessage `json:"chat_template_kwargs,omitempty"`
}

type message struct {
	Role      string `json:"role"`
	Content   string `json:"content"`
	Name      string `json:"name,omitempty"`
	Reasoning string `json:"reasoning_content,omitempty"`
}

func (s *Server) tokenize(ctx context.Context, body tokenizing) ([]int32, error) {
	body.Model = s.Model
	reply, err := query[struct{ Tokens []int32 }](ctx, s, "tokenize", encode(body))
	return reply.Tokens, err
}

// Tokenize reads a text. With start, the start token comes first if the model wants one.
func (s *Server) Tokenize(ctx context.Context, text string, start bool) ([]int32, error) {
	return s.tokenize(ctx, tokenizing{Prompt: &text, Start: &start})
}

// TokenizeChat applies the server's template, and opens the assistant's turn. It leaves out calls.
func (s *Server) TokenizeChat(ctx context.Context, messages []*batonv1.ChatMessage, variables json.RawMessage) ([]int32, error) {
	body := tokenizing{Variables: variables}
	for _, m := range messages {
		body.Messages = append(body.Messages, message{m.GetRole(), m.GetContent(), m.GetName(), m.GetReasoning()})
	}
	return s.tokenize(ctx, body)
}

// piece asks for each token only once.
func (s *Server) piece(ctx context.Context, token int32) ([]byte, error) {
	if known, ok := s.pieces.Load(token); ok {
		return known.([]byte), nil
	}
	text, err := s.Detokenize(ctx, []int32{token})
	if err == nil {
		s.pieces.Store(token, []byte(text))
	}
	return []byte(text), err
}
