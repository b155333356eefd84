package openai

import (
	"context"
	"io"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/jsonbody"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// tokenizeBody is a completion request with vLLM's options for /tokenize.
type tokenizeBody struct {
	body
	AddSpecialTokens *bool `json:"add_special_tokens"`
	ReturnTokenStrs  bool  `json:"return_token_strs"`
}

type tokenizeReply struct {
	Count       int      `json:"count"`
	MaxModelLen int32    `json:"max_model_len"`
	Tokens      []int32  `json:"tokens"`
	TokenStrs   []string `json:"token_strs"`
}

func readTokenizeRequest(from io.Reader) (b tokenizeBody, request api.Request, err error) {
	err = jsonbody.Read(from, &b, func(fields jsonbody.Fields) error {
		// Unlike a completion, this route can do without the generation prompt.
		delete(fields, "add_generation_prompt")
		return checkFields(fields)
	})
	if err != nil {
		return b, request, err
	}
	chat := b.Messages != nil
	request, err = b.request(chat)
	switch {
	case err != nil:
	case chat && !jsonbody.Absent(b.Prompt):
		err = api.Invalid("prompt", "cannot go with messages")
	case !chat && (len(request.Prompts) != 1 || request.HasTokenIDs()):
		err = api.Invalid("prompt", "must be one string, unless there are messages")
	}
	request.OmitSpecialTokens = !chat && b.AddSpecialTokens != nil && !*b.AddSpecialTokens
	request.OmitGenerationPrompt = chat && b.AddGenerationPrompt != nil && !*b.AddGenerationPrompt
	return b, request, err
}

func tokenize(ctx context.Context, backend api.Backend, from io.Reader) (reply tokenizeReply, err error) {
	b, request, err := readTokenizeRequest(from)
	if err != nil {
		return reply, err
	}
	reply.Tokens = []int32{}
	if isEmpty := request.Chat == nil && request.Prompts[0].GetText()+request.Suffix == ""; !isEmpty {
		reply.Tokens, err = backend.Tokenize(ctx, request)
	}
	if err != nil {
		return reply, err
	}
	reply.Count = len(reply.Tokens)
	model, err := backend.Model(b.Model)
	reply.MaxModelLen = model.GetContextTokens()
	if err != nil || !b.ReturnTokenStrs {
		return reply, err
	}
	text, err := backend.Detokenize(ctx, &batonv1.DetokenizeRequest{Model: b.Model, TokenIds: reply.Tokens, Pieces: true})
	reply.TokenStrs = text.GetPieces()
	return reply, err
}

type detokenizeReply struct {
	Prompt string `json:"prompt"`
}

func detokenize(ctx context.Context, backend api.Backend, from io.Reader) (detokenizeReply, error) {
	var b struct {
		Model  string  `json:"model"`
		Tokens []int32 `json:"tokens"`
	}
	err := jsonbody.Read(from, &b, func(fields jsonbody.Fields) error {
		if jsonbody.Absent(fields["tokens"]) {
			return api.Invalid("tokens", "must be a list of token ids")
		}
		return nil
	})
	if err != nil {
		return detokenizeReply{}, err
	}
	text, err := backend.Detokenize(ctx, &batonv1.DetokenizeRequest{Model: b.Model, TokenIds: b.Tokens})
	return detokenizeReply{Prompt: text.GetText()}, err
}
