package chat

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/workers/engine"
)

var errNoInfill = status.Error(codes.InvalidArgument,
	"suffix needs a model with tokens for fill-in-the-middle, and this one has none; leave suffix out, or serve a model for code")

// infillPrompt returns the prompt after which a model writes what lies between a request's prompt and its suffix.
// Both are escaped, because an editor's file may spell out special tokens.
func infillPrompt(tokens engine.Infill, request *batonv1.TokenizeRequest, escape func(string) string) string {
	return tokens.Prefix + escape(request.GetPrompt()) + tokens.Suffix + escape(request.GetSuffix()) + tokens.Middle
}

// knownInfills are the tokens of Qwen and CodeGemma, StarCoder and Granite, SantaCoder, DeepSeek, and GLM.
var knownInfills = []engine.Infill{
	{Prefix: "<|fim_prefix|>", Suffix: "<|fim_suffix|>", Middle: "<|fim_middle|>"},
	{Prefix: "<fim_prefix>", Suffix: "<fim_suffix>", Middle: "<fim_middle>"},
	{Prefix: "<fim-prefix>", Suffix: "<fim-suffix>", Middle: "<fim-middle>"},
	{Prefix: "<｜fim▁begin｜>", Suffix: "<｜fim▁hole｜>", Middle: "<｜fim▁end｜>"},
	{Prefix: "<|code_prefix|>", Suffix: "<|code_suffix|>", Middle: "<|code_middle|>"},
}

// findInfill returns the known tokens that a server's vocabulary has, if any.
func findInfill(ctx context.Context, s server) (engine.Infill, error) {
	for _, known := range knownInfills {
		tokens, err := s.Tokenize(ctx, known.Prefix+known.Suffix+known.Middle, false)
		if err != nil || len(tokens) == 3 {
			return known, err
		}
	}
	return engine.Infill{}, nil
}
