package relay

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"google.golang.org/grpc/codes"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
	"github.com/baton/baton/services/output/schema"
)

// The limits on a request's lists.
const (
	MaxAnswers  = 2048
	MaxMessages = 8192
	MaxTools    = 512
)

// Request is a generation, from any front. It has either Prompts or Chat.
type Request struct {
	Model       string
	Prompts     []*batonv1.Prompt
	Chat        *batonv1.ChatRequest
	Parameters  *batonv1.Parameters
	CacheHints  *batonv1.CacheHints
	ServiceTier string
	// mixed is set if the client gave its prompt in more than one way.
	mixed bool
}

// ForGenerate returns the Request that r means.
func ForGenerate(r *batonv1.GenerateRequest) Request {
	request := Request{Model: r.GetModel(), Prompts: r.GetPrompts(), Parameters: r.GetParameters(), CacheHints: r.GetCacheHints(), ServiceTier: r.GetServiceTier()}
	if r.GetPrompt() != "" || len(r.GetPromptTokenIds()) > 0 {
		request.Prompts, request.mixed = []*batonv1.Prompt{{Text: r.GetPrompt(), TokenIds: r.GetPromptTokenIds()}}, len(r.GetPrompts()) > 0
	}
	return request
}

// ForChat returns the Request that r means.
func ForChat(r *batonv1.ChatRequest) Request {
	return Request{Model: r.GetModel(), Chat: r, Parameters: r.GetParameters(), CacheHints: r.GetCacheHints(), ServiceTier: r.GetServiceTier()}
}

// ForTokenize returns the Request that r means.
func ForTokenize(r *batonv1.TokenizeRequest) Request {
	request := ForGenerate(&batonv1.GenerateRequest{Prompt: r.GetPrompt()})
	if chat := r.GetChat(); chat != nil {
		request = ForChat(chat)
	} else if len(r.GetMessages()) > 0 {
		request = ForChat(&batonv1.ChatRequest{Messages: r.GetMessages()})
	}
	request.Model = cmp.Or(r.GetModel(), request.Model)
	request.mixed = request.Chat != nil && r.GetPrompt() != "" || r.GetChat() != nil && len(r.GetMessages()) > 0
	return request
}

func (r Request) perPrompt() int { return int(max(1, r.Parameters.GetN())) }

// Answers returns how many answers the request asks for.
func (r Request) Answers() int { return max(1, len(r.Prompts)) * r.perPrompt() }

func (r Request) namesTokens() bool {
	return len(r.Parameters.GetLogitBias()) > 0 || slices.ContainsFunc(r.Prompts, func(p *batonv1.Prompt) bool { return len(p.GetTokenIds()) > 0 })
}

func (r Request) toTokenize(index int) *batonv1.TokenizeRequest {
	if r.Chat != nil {
		return &batonv1.TokenizeRequest{Chat: r.Chat}
	}
	return &batonv1.TokenizeRequest{Prompt: r.Prompts[index].GetText()}
}

func (r Request) promptField() string {
	if r.Chat != nil {
		return "messages"
	}
	return "prompt"
}

// TooMany refuses a list for its length.
func TooMany(field string, limit int) error {
	return Invalid(field, fmt.Sprintf("may have %d items at most", limit))
}

func (r Request) check() error {
	if err := cmp.Or(r.checkPrompts(), checkChat(r.Chat), checkParameters(cmp.Or(r.Parameters, &batonv1.Parameters{}))); err != nil {
		return err
	}
	if r.Answers() > MaxAnswers {
		return Invalid("prompt", fmt.Sprintf("and n ask for %d answers, and may ask for %d", r.Answers(), MaxAnswers))
	}
	err := formats.CheckSchemas(r.Chat.GetTools(), r.Parameters.GetResponseFormat())
	if refused, ok := errors.AsType[*formats.SchemaError](err); ok {
		failure := &Error{Code: codes.InvalidArgument, Field: refused.Field, Reason: "invalid_schema", Message: err.Error()}
		if _, ok := errors.AsType[schema.UnsupportedError](err); ok {
			failure.Reason = "unsupported_keyword"
		}
		return failure
	}
	return err
}

func (r Request) checkPrompts() error {
	both := func(p *batonv1.Prompt) bool { return p.GetText() != "" && len(p.GetTokenIds()) > 0 }
	neither := func(p *batonv1.Prompt) bool { return p.GetText() == "" && len(p.GetTokenIds()) == 0 }
	switch {
	case r.mixed || slices.ContainsFunc(r.Prompts, both):
		return Invalid("prompt", "must be given in one way only: as text, token ids, a list or messages")
	case len(r.Prompts)+len(r.Chat.GetMessages()) == 0 || slices.ContainsFunc(r.Prompts, neither):
		return Invalid(r.promptField(), "must not be empty")
	}
	return nil
}
