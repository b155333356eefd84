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
	// Suffix, if set, is the text that follows the output of each prompt.
	Suffix string
	// OmitSpecialTokens and OmitGenerationPrompt are as in TokenizeRequest, and only for Backend.Tokenize.
	OmitSpecialTokens, OmitGenerationPrompt bool
	// Warnings say what the front end left out of its client's request. They go into the record, and so must hold nothing of the prompt.
	Warnings []string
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
		Suffix:      r.GetSuffix(),
	}
	onlySuffix := r.GetSuffix() != "" && len(r.GetPrompts()) == 0
	if r.GetPrompt() != "" || len(r.GetPromptTokenIds()) > 0 || onlySuffix {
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

// FromPrefill returns the Request whose prompt or chat is to be prefilled ahead.
func FromPrefill(r *batonv1.PrefillRequest) Request {
	request := FromGenerate(&batonv1.GenerateRequest{
		Model: r.GetModel(), Parameters: r.GetParameters(), CacheHints: r.GetCacheHints(), ServiceTier: r.GetServiceTier(),
		Prompt: r.GetPrompt(), PromptTokenIds: r.GetPromptTokenIds(), Prompts: r.GetPrompts(), Suffix: r.GetSuffix(),
	})
	if len(r.GetMessages()) == 0 {
		return request
	}
	request.ambiguous = len(request.Prompts) > 0
	request.Chat = &batonv1.ChatRequest{
		Messages: r.GetMessages(), Parameters: r.GetParameters(), ContinueFinalMessage: r.GetContinueFinalMessage(),
		Tools: r.GetTools(), ToolChoice: r.GetToolChoice(), AllowedTools: r.GetAllowedTools(), ParallelToolCalls: r.ParallelToolCalls,
		ChatTemplateKwargs: r.GetChatTemplateKwargs(), ReasoningEffort: r.GetReasoningEffort(),
	}
	return request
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
		request = FromGenerate(&batonv1.GenerateRequest{Prompt: r.GetPrompt(), Suffix: r.GetSuffix()})
	}
	request.Model = cmp.Or(r.GetModel(), request.Model)
	request.OmitSpecialTokens = r.GetOmitSpecialTokens()
	request.OmitGenerationPrompt = r.GetOmitGenerationPrompt()
	return request
}

// UnreadableResult stands in for an image or a file in a tool's result. To refuse that would end an agent's session for good,
// because the result stays in its history.
const UnreadableResult = "[This part of the result is not text, and cannot be shown.]"

// maxWarnings keeps a record short.
const maxWarnings = 16

// Warn is for the front end that builds the request. It adds a warning, unless the request has that one already.
func (r *Request) Warn(warning string) {
	if len(r.Warnings) < maxWarnings && !slices.Contains(r.Warnings, warning) {
		r.Warnings = append(r.Warnings, warning)
	}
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
