package api

import (
	"cmp"
	"errors"
	"fmt"
	"iter"
	"math"
	"regexp"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/rpc"
	"github.com/baton/baton/services/output/formats"
	"github.com/baton/baton/services/output/schema"
)

// The limits on a request's lists. A front end may check them early, before it spends memory on the items.
const (
	MaxChoices  = 2048
	MaxMessages = 8192
	MaxTools    = 512
)

const (
	maxStops       = 64
	maxStopBytes   = 1024
	maxTopLogprobs = 20
	maxSuffixBytes = 8 << 20
)

// Validate returns the first fault of the request that can be found without knowing its model.
func (r Request) Validate() error {
	parameters := cmp.Or(r.Parameters, &batonv1.Parameters{})
	if err := cmp.Or(validatePrompts(r), validateChat(r.Chat), validateParameters(parameters)); err != nil {
		return err
	}
	if r.Choices() > MaxChoices {
		return Invalid("prompt", fmt.Sprintf("and n ask for %d answers, and may ask for %d", r.Choices(), MaxChoices))
	}
	return cmp.Or(validateSize(r), validateSchemas(r))
}

// validateSize refuses a request that has outgrown the limit on its way from JSON to protobuf, in which a number can take five
// times the space. No worker would take it.
func validateSize(r Request) error {
	size := proto.Size(r.Chat) + len(r.Suffix)
	if r.Chat.GetParameters() != r.Parameters {
		size += proto.Size(r.Parameters)
	}
	longest := 0
	for _, prompt := range r.Prompts {
		longest = max(longest, len(prompt.GetText()))
	}
	if size+longest <= rpc.MaxMessageBytes {
		return nil
	}
	return &Error{
		Code: codes.InvalidArgument, Reason: TooLarge,
		Message: fmt.Sprintf("the request is larger than %d MiB once it is decoded; shorten it", rpc.MaxMessageBytes>>20),
	}
}

func validatePrompts(r Request) error {
	both := func(p *batonv1.Prompt) bool { return p.GetText() != "" && len(p.GetTokenIds()) > 0 }
	neither := func(p *batonv1.Prompt) bool { return p.GetText() == "" && r.Suffix == "" && len(p.GetTokenIds()) == 0 }
	hasIDs := func(p *batonv1.Prompt) bool { return len(p.GetTokenIds()) > 0 }
	switch {
	case r.ambiguous || slices.ContainsFunc(r.Prompts, both):
		return Invalid("prompt", "must be given in one way only: as text, token ids, a list or messages")
	case len(r.Prompts)+len(r.Chat.GetMessages()) == 0 || slices.ContainsFunc(r.Prompts, neither):
		return Invalid(r.PromptField(), "must not be empty")
	case len(r.Suffix)*len(r.Prompts) > maxSuffixBytes:
		return Invalid("suffix", fmt.Sprintf("may have %d MiB at most, counted once for each prompt", maxSuffixBytes>>20))
	case r.Suffix != "" && slices.ContainsFunc(r.Prompts, hasIDs):
		return Invalid("suffix", "needs a prompt that is text, and not token ids")
	}
	return nil
}

func validateSchemas(r Request) error {
	err := formats.CheckSchemas(r.Chat.GetTools(), r.Parameters.GetResponseFormat())
	refused, ok := errors.AsType[*formats.SchemaError](err)
	if !ok {
		return err
	}
	failure := &Error{Code: codes.InvalidArgument, Field: refused.Field, Reason: "invalid_schema", Message: err.Error()}
	if _, ok := errors.AsType[schema.UnsupportedError](err); ok {
		failure.Reason = "unsupported_keyword"
	}
	return failure
}

// toolName matches the names that need no quoting in any chat template's tool calls.
var toolName = regexp.MustCompile(`^[\w.:-]{1,128}$`)

// reservedVariables are the chat template's variables that Baton sets itself.
var reservedVariables = []string{"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}

func validateChat(chat *batonv1.ChatRequest) error {
	if len(chat.GetMessages()) > MaxMessages {
		return TooMany("messages", MaxMessages)
	}
	calls := 0
	for i, message := range chat.GetMessages() {
		calls += len(message.GetToolCalls())
		if calls > MaxMessages {
			return Invalid("messages", fmt.Sprintf("may hold %d tool calls at most", MaxMessages))
		}
		role := message.GetRole()
		if !slices.Contains([]string{"system", "developer", "user", "assistant", "tool"}, role) {
			return Invalid(fmt.Sprintf("messages[%d].role", i), fmt.Sprintf("must be system, developer, user, assistant or tool, not %.40q", role))
		}
		if len(message.GetToolCalls()) > 0 && role != "assistant" {
			return Invalid(fmt.Sprintf("messages[%d].tool_calls", i), "belongs only in an assistant's message")
		}
	}
	for _, name := range reservedVariables {
		if chat.GetChatTemplateKwargs().GetFields()[name] != nil {
			return Invalid("chat_template_kwargs", "cannot set "+name)
		}
	}
	return cmp.Or(validateEmbeddedJSON(chat), validateTools(chat), validateContinuation(chat))
}

func validateContinuation(chat *batonv1.ChatRequest) error {
	if !chat.GetContinueFinalMessage() || len(chat.GetMessages()) == 0 {
		return nil
	}
	const field = "continue_final_message"
	last := chat.GetMessages()[len(chat.GetMessages())-1]
	switch {
	case last.GetRole() != "assistant" || len(last.GetToolCalls()) > 0:
		return Invalid(field, "needs the last message to be the assistant's, without tool calls")
	case chat.GetToolChoice() == formats.Required || formats.IsJSON(chat.GetParameters().GetResponseFormat()):
		return Invalid(field, "cannot go with a required call or a response_format, whose grammar holds from the reply's start")
	}
	return nil
}

func validateTools(chat *batonv1.ChatRequest) error {
	if len(chat.GetTools()) > MaxTools || len(chat.GetAllowedTools()) > MaxTools {
		return TooMany("tools", MaxTools)
	}
	names := map[string]bool{}
	for i, tool := range chat.GetTools() {
		field := fmt.Sprintf("tools[%d].name", i)
		switch name := tool.GetName(); {
		case !toolName.MatchString(name):
			return Invalid(field, fmt.Sprintf("must be 1 to 128 letters, digits and _ . : -, not %.40q", name))
		case names[name]:
			return Invalid(field, fmt.Sprintf("repeats %q", name))
		}
		names[tool.GetName()] = true
	}
	for _, name := range chat.GetAllowedTools() {
		if !names[name] {
			return Invalid("tool_choice", fmt.Sprintf("allows %.40q, which is not among the tools", name))
		}
	}
	switch choice := chat.GetToolChoice(); {
	case !slices.Contains([]string{"", formats.Auto, formats.None, formats.Required}, choice):
		return Invalid("tool_choice", fmt.Sprintf("must be auto, none or required, not %.40q", choice))
	case choice == formats.Required && len(names) == 0:
		return Invalid("tool_choice", "requires a call, but there are no tools")
	}
	return nil
}

func validateParameters(p *batonv1.Parameters) error {
	for _, bounded := range []struct {
		name      string
		value     *float64
		low, high float64
	}{
		{"temperature", p.Temperature, 0, 2},
		{"top_p", p.TopP, 0, 1},
		{"min_p", p.MinP, 0, 1},
		{"presence_penalty", p.PresencePenalty, -2, 2},
		{"frequency_penalty", p.FrequencyPenalty, -2, 2},
		{"repetition_penalty", p.RepetitionPenalty, 0.01, 2},
	} {
		if v := bounded.value; v != nil && (math.IsNaN(*v) || *v < bounded.low || *v > bounded.high) {
			return Invalid(bounded.name, fmt.Sprintf("must be from %g to %g, not %g", bounded.low, bounded.high, *v))
		}
	}
	for _, bias := range p.GetLogitBias() {
		if math.IsNaN(bias) || math.Abs(bias) > 100 {
			return Invalid("logit_bias", fmt.Sprintf("takes values from -100 to 100, not %g", bias))
		}
	}
	switch {
	case p.MaxTokens != nil && p.GetMaxTokens() < 1:
		return Invalid("max_tokens", fmt.Sprintf("must be at least 1, not %d", p.GetMaxTokens()))
	case p.GetMinTokens() < 0 || p.MaxTokens != nil && p.GetMinTokens() > p.GetMaxTokens():
		return Invalid("min_tokens", fmt.Sprintf("must be from 0 to max_tokens, not %d", p.GetMinTokens()))
	case p.N != nil && (p.GetN() < 1 || p.GetN() > formats.MaxChoices):
		return Invalid("n", fmt.Sprintf("must be from 1 to %d, not %d", formats.MaxChoices, p.GetN()))
	case p.GetTopLogprobs() < 0 || p.GetTopLogprobs() > maxTopLogprobs:
		return Invalid("top_logprobs", fmt.Sprintf("must be from 0 to %d, not %d", maxTopLogprobs, p.GetTopLogprobs()))
	case p.GetTopLogprobs() > 0 && !p.GetLogprobs():
		return Invalid("top_logprobs", "needs logprobs to be true")
	case p.GetTopK() < -1:
		return Invalid("top_k", "must be positive, or 0 or -1 to keep every token")
	case len(p.GetStop()) > maxStops:
		return Invalid("stop", fmt.Sprintf("takes at most %d strings", maxStops))
	case slices.ContainsFunc(p.GetStop(), func(stop string) bool { return stop == "" || len(stop) > maxStopBytes }):
		return Invalid("stop", fmt.Sprintf("takes strings of 1 to %d bytes", maxStopBytes))
	}
	return validateFormat(p.GetResponseFormat())
}

func validateFormat(f *batonv1.ResponseFormat) error {
	switch {
	case !formats.IsJSON(f) && cmp.Or(f.GetType(), formats.Text) != formats.Text:
		return Invalid("response_format", fmt.Sprintf("must have the type text, json_object or json_schema, not %.40q", f.GetType()))
	case (f.GetType() == formats.JSONSchema) != (f.GetSchema() != ""):
		return Invalid("response_format", "must have a schema if its type is json_schema, and otherwise none")
	}
	return nil
}

// ValidateTokenIDs refuses the ids that a vocabulary of the given size lacks.
// A size of 0 means that the size is unknown, and leaves the upper bound to the engine.
func ValidateTokenIDs(field string, tokens iter.Seq[int32], size int32) error {
	for token := range tokens {
		if token < 0 && size == 0 {
			return Invalid(field, fmt.Sprintf("has the negative token id %d", token))
		}
		if token < 0 || token >= size && size > 0 {
			return Invalid(field, fmt.Sprintf("has the token id %d, but the model's ids run from 0 to %d", token, size-1))
		}
	}
	return nil
}
