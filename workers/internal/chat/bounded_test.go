package chat

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/testkit"
)

// wordTokenizer makes a token of each word. A prompt that starts with "slow" takes until its caller leaves.
type wordTokenizer struct {
	batonv1.UnimplementedTokenizerServiceServer
	bytes, slow atomic.Int64
}

func (w *wordTokenizer) Tokenize(ctx context.Context, request *batonv1.TokenizeRequest) (*batonv1.TokenizedPrompt, error) {
	w.bytes.Add(int64(len(request.GetPrompt())))
	if strings.HasPrefix(request.GetPrompt(), "slow") {
		w.slow.Add(1)
		<-ctx.Done()
	}
	return &batonv1.TokenizedPrompt{TokenIds: make([]int32, len(strings.Fields(request.GetPrompt())))}, nil
}

func TestOnlyATextThatCannotFitIsRefusedAndEarly(t *testing.T) {
	const limit = 1000
	for text, tooLong := range map[string]bool{
		strings.Repeat("é ", 2<<20):                              true,
		strings.Repeat(strings.Repeat("é", 2000)+" ", limit):     false,
		strings.Repeat("a ", limit) + strings.Repeat(" ", 4<<20): false,
	} {
		words := new(wordTokenizer)
		chat := &batonv1.ChatRequest{Messages: []*batonv1.ChatMessage{userMessage(text)}}
		for _, request := range []*batonv1.TokenizeRequest{{Prompt: text, ContextTokens: limit}, {Chat: chat, ContextTokens: limit}} {
			got := testkit.Must(NewBounded(words).Tokenize(t.Context(), request))
			if got.GetTooLong() != tooLong || tooLong && words.bytes.Load() > 256<<10 {
				t.Errorf("%d bytes are too long: %t, after %d were tokenized", len(text), got.GetTooLong(), words.bytes.Load())
			}
		}
	}
}

func TestLongTextsHoldUpNeitherShortOnesNorAnotherTenants(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		words := new(wordTokenizer)
		b := NewBounded(words)
		flooder := &batonv1.Tenant{Id: 1}
		huge := "slow" + strings.Repeat(" ", 8<<20-100)
		for range 4 {
			go func() { _, _ = b.Tokenize(t.Context(), &batonv1.TokenizeRequest{Prompt: huge, Tenant: flooder}) }()
		}
		synctest.Wait()
		testkit.Must(b.Tokenize(t.Context(), &batonv1.TokenizeRequest{Prompt: "hi", Tenant: flooder}))
		testkit.Must(b.Tokenize(t.Context(), &batonv1.TokenizeRequest{Prompt: strings.Repeat("a ", 1<<20), Tenant: &batonv1.Tenant{Id: 2}}))
		if words.slow.Load() != 1 {
			t.Errorf("%d texts of the largest size are tokenized at once", words.slow.Load())
		}
	})
}
