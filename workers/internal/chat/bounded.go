package chat

import (
	"context"
	"strings"
	"unicode/utf8"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/budget"
)

const (
	// A request of up to shortBytes takes milliseconds. Such requests have a budget of their own, so that none waits behind a long one.
	shortBytes = 32 << 10
	// callsAtOnce is how many calls each budget allows, which bounds the CPU time that tokenizing takes from the engine.
	callsAtOnce = 4
	// longBudget lets one tenant tokenize one text of the largest size at a time. That takes about thirty times its size in memory.
	longBudget = 12 << 20
)

// Bounded bounds the memory and the time that a TokenizerService takes, and shares them among tenants.
type Bounded struct {
	batonv1.TokenizerServiceServer
	short, long *budget.Budget
}

// NewBounded wraps the service of an in-process or an external engine.
func NewBounded(service batonv1.TokenizerServiceServer) *Bounded {
	return &Bounded{TokenizerServiceServer: service, short: budget.New(callsAtOnce, 0), long: budget.New(longBudget, 0)}
}

// Tokenize implements TokenizerService.
func (b *Bounded) Tokenize(ctx context.Context, request *batonv1.TokenizeRequest) (*batonv1.TokenizedPrompt, error) {
	lane, amount := b.short, int64(1)
	if size := int64(proto.Size(request)); size > shortBytes {
		lane = b.long
		amount = min(max(size, longBudget/callsAtOnce), lane.TenantLimit())
	}
	tenant := request.GetTenant()
	if request.GetAhead() {
		// The amount is doubled only for the check, so that a prefill ahead leaves room for a real request.
		if !lane.TryAcquire(tenant, min(2*amount, lane.TenantLimit())) {
			return nil, status.Error(codes.ResourceExhausted, "the tokenizer has no idle capacity")
		}
		lane.Release(tenant, min(2*amount, lane.TenantLimit())-amount)
	} else if err := lane.Acquire(ctx, tenant, amount); err != nil {
		return nil, status.FromContextError(err).Err()
	}
	defer lane.Release(tenant, amount)

	tooLong, err := exceeds(keptTexts(request), int(request.GetContextTokens()), func(piece string) (int, error) {
		prompt, err := b.TokenizerServiceServer.Tokenize(ctx, &batonv1.TokenizeRequest{Prompt: piece})
		return len(prompt.GetTokenIds()), err
	})
	if tooLong || err != nil {
		return &batonv1.TokenizedPrompt{TooLong: true}, err
	}
	return b.TokenizerServiceServer.Tokenize(ctx, request)
}

// keptTexts returns the texts that a request's prompt must have, if its chat template leaves no message out. A template may trim a
// message, and may drop the reasoning in an assistant's.
func keptTexts(request *batonv1.TokenizeRequest) []string {
	texts := []string{request.GetPrompt(), request.GetSuffix()}
	for _, m := range request.GetChat().GetMessages() {
		if m.GetRole() != "assistant" {
			texts = append(texts, strings.TrimSpace(m.GetContent()))
		}
	}
	return texts
}

// exceeds reports whether texts certainly have more tokens than a limit, which is 0 for none. It counts them piece by piece, and stops once
// that is clear. It does not count texts that may well fit, since those are tokenized in any case.
func exceeds(texts []string, limit int, count func(piece string) (int, error)) (bool, error) {
	const (
		pieceBytes = 64 << 10
		// A text of up to countedBytes is quick to tokenize whole, so its refusal can tell its length.
		countedBytes = 256 << 10
		// Ordinary text has about four bytes in a token.
		suspectBytesInAToken = 8
		// cutTokens is more than the tokens that a piece can gain at its two ends, with a BOS token.
		cutTokens = 16
	)
	size := 0
	for _, text := range texts {
		size += len(text)
	}
	if limit == 0 || size <= max(countedBytes, suspectBytesInAToken*limit) {
		return false, nil
	}
	tokens := 0
	for _, text := range texts {
		for len(text) > cutTokens {
			end := min(len(text), pieceBytes)
			for end < len(text) && !utf8.RuneStart(text[end]) {
				end++
			}
			counted, err := count(text[:end])
			tokens += max(0, counted-cutTokens)
			if err != nil || tokens > limit {
				return err == nil, err
			}
			text = text[end:]
		}
	}
	return false, nil
}
