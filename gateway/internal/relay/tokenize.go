package relay

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/gateway/internal/api"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
	"github.com/baton/baton/services/policy/retry"
)

// prompt is one tokenized prompt of a request, for one model. It does not change once newPrompt has returned it.
type prompt struct {
	*request
	target target
	// id names the prompt's prefill jobs. The request's id will not do, because clients may choose that.
	id string
	// firstChoice is the index of the prompt's first choice among all the request's choices.
	firstChoice int32
	// sampling is the request's parameters, always with a seed, so that any worker continues with the same random numbers.
	sampling *batonv1.Parameters

	tokens []int32
	// format has the markers of reasoning and tool calls in this prompt's output.
	format *batonv1.AnswerForm
	// tokenizer is the fingerprint of the tokenizer that made the tokens. It is empty if the client sent token ids.
	tokenizer    string
	tokenizeTime time.Duration
	// warnings say how the chat could not be rendered as asked.
	warnings []string
	// rewritesReplies is as in TokenizedPrompt.
	rewritesReplies bool

	// mayResume is set unless the operator has turned resuming off.
	mayResume bool

	cache cacheOptions
	// firstInput is what an attempt gives its workers until the prompt has a token.
	firstInput *input
}

func (p *prompt) maxTokens() int { return int(cmp.Or(p.Parameters.GetMaxTokens(), math.MaxInt32)) }

// tokenizeAll returns the request's prompts, and their total length.
func tokenizeAll(ctx context.Context, config *Config, req *request, target target) (prompts []*prompt, tokens int, err error) {
	sampling := cmp.Or(proto.CloneOf(req.Parameters), &batonv1.Parameters{})
	sampling.Seed = cmp.Or(sampling.Seed, new(rand.Int64()))
	for index := range req.PromptCount() {
		p, err := newPrompt(ctx, config, req, target, sampling, index)
		if err != nil {
			return nil, 0, err
		}
		prompts = append(prompts, p)
		tokens += len(p.tokens)
	}
	return prompts, tokens, nil
}

// newPrompt tokenizes the request's prompt of that index, and checks that some decode worker can serve it.
func newPrompt(ctx context.Context, config *Config, req *request, target target, sampling *batonv1.Parameters, index int) (*prompt, error) {
	p := &prompt{request: req, target: target, id: api.NewID(), firstChoice: int32(index * req.ChoicesPerPrompt()), sampling: sampling}
	p.mayResume = config.Retry.MayResume(1)
	if req.Chat == nil {
		p.tokens = req.Prompts[index].GetTokenIds()
	}
	var tokenized *batonv1.TokenizedPrompt
	if len(p.tokens) == 0 {
		started := time.Now()
		var by *batonv1.Worker
		var err error
		limit := largestContext(config.Registry.Decoders(target.Model))
		tokenized, by, err = tokenize(ctx, config, req, target.Model, index, limit)
		if err != nil {
			return nil, err
		}
		if tokenized.GetTooLong() {
			return nil, errTooLong(req.PromptField(), fmt.Sprint("more than ", limit), limit)
		}
		p.tokenizeTime = time.Since(started)
		p.tokenizer = by.GetFingerprint().GetTokenizer()
		p.tokens = tokenized.GetTokenIds()
		p.format = tokenized.GetForm()
		p.warnings = tokenized.GetWarnings()
		p.rewritesReplies = tokenized.GetRewritesReplies()
	}

	decoders, err := p.eligibleDecoders(config.Registry.Decoders(target.Model), len(p.tokens))
	if err != nil {
		return nil, err
	}
	typical := prefer(decoders, hasDecodeRole)[0]
	if index == 0 {
		if err := api.ValidateTokenIDs("logit_bias", maps.Keys(req.Parameters.GetLogitBias()), typical.GetVocabularySize()); err != nil {
			return nil, err
		}
	}
	if err := api.ValidateTokenIDs("prompt", slices.Values(p.tokens), typical.GetVocabularySize()); err != nil {
		return nil, err
	}

	if defaults := typical.GetSamplingDefaults(); defaults != nil && config.ModelSampling {
		p.sampling = proto.CloneOf(defaults)
		proto.Merge(p.sampling, sampling)
	}
	p.cache = newCacheOptions(config.Sharing, p, tokenized, typical)
	p.firstInput = &input{tokens: p.tokens, contextTokens: len(p.tokens), blocks: newBlockKeys(p.cache.salt, p.tokens, typical)}
	return p, nil
}

// tokenize returns the request's prompt of that index as the model will see it, and the worker that tokenized it.
// Unless the limit is 0, the worker may answer only that the prompt has more tokens than that.
func tokenize(
	ctx context.Context, config *Config, req *request, model string, index, limit int,
) (tokenized *batonv1.TokenizedPrompt, by *batonv1.Worker, err error) {
	question := &batonv1.TokenizeRequest{
		Chat: req.Chat, Suffix: req.Suffix, OmitSpecialTokens: req.OmitSpecialTokens, OmitGenerationPrompt: req.OmitGenerationPrompt,
		Ahead: req.ahead, ContextTokens: int32(limit), Tenant: req.caller.Account.Share,
	}
	if req.Chat == nil {
		question.Prompt = req.Prompts[index].GetText()
	}
	ask := func(w *batonv1.Worker, version int32) (connected bool, err error) {
		question.FormatVersion = version
		by = w
		tokenized, connected, err = config.Workers.Tokenize(ctx, w, question)
		return connected, err
	}
	err = askTokenizer(ctx, config, req, model, newerField(req.Request), ask)
	return tokenized, by, err
}

// newerField returns the name of a field that the request has set, and that a worker of format version 1 would ignore.
func newerField(r api.Request) string {
	switch {
	case r.Chat.GetContinueFinalMessage():
		return "continue_final_message"
	case r.Suffix != "":
		return "suffix"
	case r.OmitSpecialTokens:
		return "add_special_tokens"
	case r.OmitGenerationPrompt:
		return "add_generation_prompt"
	default:
		return ""
	}
}

// askTokenizer calls ask for any decode worker of the model, since the request needs one anyway, and for another after a failure.
// If the call needs format version 2, newer names the part of the request that does.
func askTokenizer(
	ctx context.Context, config *Config, req *request, model, newer string, ask func(w *batonv1.Worker, version int32) (bool, error),
) error {
	retries := newRetrier(config, req, model)
	defer retries.endIsolation()
	for {
		decoders := without(config.Registry.Decoders(model), retries.excluded())
		version := commonFormatVersion(decoders)
		decoders = preferUnsuspected(decoders, config.Registry.Suspects())
		// A prefill worker may have been started without the chat template that the operator gave the decode workers.
		decoders = prefer(decoders, hasDecodeRole)
		if len(decoders) == 0 {
			if err := retries.afterNoWorker(ctx, errNoDecoder, !req.hasFallback()); err != nil {
				return err
			}
			continue
		}
		if newer != "" && version < 2 {
			return api.Unsupported(newer, "this model has workers of an older release")
		}
		decoder := decoders[rand.IntN(len(decoders))]
		retries.limitIsolation(0)
		connected, err := ask(decoder, version)
		if err == nil {
			return nil
		}
		err = classify(ctx, "tokenizing", decoder, err, retry.Call{Connected: connected})
		if err := retries.afterFailure(ctx, err, nil); err != nil {
			return err
		}
	}
}

// formatVersion returns the latest version of output formats that a worker can enforce.
func formatVersion(w *batonv1.Worker) int32 { return max(1, w.GetFormatVersion()) }

// commonFormatVersion returns the latest version that this gateway and all the workers can follow, so that a request can run on any.
func commonFormatVersion(workers []*batonv1.Worker) int32 {
	version := int32(formats.Version)
	for _, w := range workers {
		version = min(version, formatVersion(w))
	}
	return version
}

var errNoDecoder = &api.Error{
	Code: codes.Unavailable, Reason: "model_unavailable",
	Message: "no decode worker is ready for this model; wait for one to load, or start `baton worker --role decode`",
}

// eligibleDecoders keeps the decode workers that can serve the prompt with a context of that many tokens.
// If none is left, the error says why.
func (p *prompt) eligibleDecoders(decoders []*batonv1.Worker, contextTokens int) ([]*batonv1.Worker, error) {
	version := formats.VersionOf(p.format)
	decoders = slices.DeleteFunc(decoders, func(w *batonv1.Worker) bool {
		otherTokenizer := p.tokenizer != "" && w.GetFingerprint().GetTokenizer() != p.tokenizer
		return otherTokenizer || formatVersion(w) < version || !p.mayUse(w)
	})
	if len(decoders) == 0 {
		return nil, errNoDecoder
	}

	if p.ChoicesPerPrompt() > 1 {
		decoders = slices.DeleteFunc(decoders, func(w *batonv1.Worker) bool { return w.GetServer().GetNeedsPrefill() })
		if len(decoders) == 0 {
			return nil, api.Unsupported("n", "this model's decode servers take one answer for each hand-off, so send several requests")
		}
	}

	if limit := largestContext(decoders); contextTokens > limit {
		return nil, errTooLong(p.PromptField(), strconv.Itoa(len(p.tokens)), limit)
	}
	return slices.DeleteFunc(decoders, func(w *batonv1.Worker) bool { return contextTokens > int(w.GetCapacity().GetContextTokens()) }), nil
}

func largestContext(workers []*batonv1.Worker) (tokens int) {
	for _, w := range workers {
		tokens = max(tokens, int(w.GetCapacity().GetContextTokens()))
	}
	return tokens
}

func errTooLong(field, tokens string, limit int) error {
	return &api.Error{
		Code: codes.InvalidArgument, Field: field, Reason: "context_length_exceeded",
		// Agent libraries recognize an overflow by these two phrases, which are Anthropic's and OpenAI's.
		Message: fmt.Sprintf("the prompt is too long: it has %s tokens, and the model's maximum context length is %d tokens; shorten it",
			tokens, limit),
	}
}

// targetLength is the context that the prompt and its longest allowed output need.
func (p *prompt) targetLength() int { return len(p.tokens) + p.maxTokens() - 1 }

// mayUse is false only for the other workers of a request that is pinned.
func (p *prompt) mayUse(w *batonv1.Worker) bool {
	return p.pinnedTo == nil || slices.Contains(p.pinnedTo, w.GetIncarnation())
}
