package api

import (
	"cmp"
	"slices"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// Request asks for generated text, from any front end. It has either Prompts or Chat. Nothing changes it once it is built.
type Request struct {
	Model       string
	Prompts     []*batonv1.Prompt
	Chat        *batonv1.ChatRequest
	Parameters  *batonv1.Parameters
	CacheHints  *batonv1.CacheHints
	ServiceTier string
	// ambiguous is set if the client gave its prompt in more than one way, which Validate refuses.
	ambiguous bool
}

// FromGenerate returns the Request for a text completion.
func FromGenerate(r *batonv1.GenerateRequest) Request {
	request := Request{
		Model:       r.GetModel(),
		Prompts:     r.GetPrompts(),
		Parameters:  r.GetParameters(),
		CacheHints:  r.GetCacheHints(),
		ServiceTier: r.GetServiceTier(),
	}
	if r.GetPrompt() != "" || len(r.GetPromptTokenIds()) > 0 {
		request.Prompts = []*batonv1.Prompt{{Text: r.GetPrompt(), TokenIds: r.GetPromptTokenIds()}}
		request.ambiguous = len(r.GetPrompts()) > 0
	}
	return request
}

// FromChat returns the Request for a chat completion.
func FromChat(r *batonv1.ChatRequest) Request {
	return Request{
		Model:       r.GetModel(),
		Chat:        r,
		Parameters:  r.GetParameters(),
		CacheHints:  r.GetCacheHints(),
		ServiceTier: r.GetServiceTier(),
	}
}

// FromTokenize returns the Request whose prompt or chat is to be tokenized.
func FromTokenize(r *batonv1.TokenizeRequest) Request {
	var request Request
	switch {
	case r.GetChat() != nil:
		request = FromChat(r.GetChat())
		request.ambiguous = r.GetPrompt() != "" || len(r.GetMessages()) > 0
	case len(r.GetMessages()) > 0:
		request = FromChat(&batonv1.ChatRequest{Messages: r.GetMessages()})
		request.ambiguous = r.GetPrompt() != ""
	default:
		request = FromGenerate(&batonv1.GenerateRequest{Prompt: r.GetPrompt()})
	}
	request.Model = cmp.Or(r.GetModel(), request.Model)
	return request
}

// PromptCount returns how many prompts the request has. A chat is one prompt.
func (r Request) PromptCount() int { return max(1, len(r.Prompts)) }

// ChoicesPerPrompt returns the parameter n.
func (r Request) ChoicesPerPrompt() int { return int(max(1, r.Parameters.GetN())) }

// Choices returns how many outputs the request asks for. They are numbered prompt by prompt.
func (r Request) Choices() int { return r.PromptCount() * r.ChoicesPerPrompt() }

// HasTokenIDs reports whether the request names tokens by their ids, which have a meaning only for one model.
func (r Request) HasTokenIDs() bool {
	hasIDs := func(p *batonv1.Prompt) bool { return len(p.GetTokenIds()) > 0 }
	return len(r.Parameters.GetLogitBias()) > 0 || slices.ContainsFunc(r.Prompts, hasIDs)
}

// PromptField returns the name of the field that holds the prompt, for errors.
func (r Request) PromptField() string {
	if r.Chat != nil {
		return "messages"
	}
	return "prompt"
}
