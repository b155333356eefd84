package attached

import (
	"context"
	"slices"
	"strings"
	"unicode/utf8"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/workers/engine/remote"
)

// seamTokens bounds how far a seam looks back, and ahead.
const seamTokens = 128

// seam mends an answer that moved in the middle of a character. The server that began it
// had held that text back, and this one takes the character's start for part of the prompt.
type seam struct {
	server *remote.Server
	// tokens is nil once there is nothing to mend. The client has the start of their text, which is had.
	tokens []int32
	had    string
}

func isCut(text string) bool { return strings.HasSuffix(text, string(utf8.RuneError)) }

func newSeam(ctx context.Context, server *remote.Server, earlier *batonv1.BegunAnswer) (*seam, error) {
	tail := slices.Clone(earlier.GetTokens()[max(0, len(earlier.GetTokens())-seamTokens):])
	if len(tail) == 0 {
		return new(seam), nil
	}
	text, err := server.Detokenize(ctx, tail)
	if err != nil || !isCut(text) {
		return new(seam), err
	}
	// Servers differ in how much they hold back. If a control token hides the place, it was only the last character.
	had, end := strings.TrimRight(text, string(utf8.RuneError)), string(earlier.GetTextEnd())
	if at := strings.LastIndex(had, end); end == "" {
		had = ""
	} else if at >= 0 {
		had = had[:at+len(end)]
	}
	return &seam{server, tail, had}, nil
}

// mend puts its own text in a chunk, until that and the server's both end in a whole character.
func (s *seam) mend(ctx context.Context, chunk *remote.Chunk) error {
	if s.tokens == nil {
		return nil
	}
	s.tokens = append(s.tokens, chunk.Tokens...)
	if chunk.Finish == batonv1.FinishReason_FINISH_REASON_STOP && len(chunk.Tokens) > 0 {
		// The end token has no text.
		s.tokens = s.tokens[:len(s.tokens)-1]
	}
	text, err := s.server.Detokenize(ctx, s.tokens)
	over := len(s.tokens) >= 2*seamTokens || chunk.Finish != batonv1.FinishReason_FINISH_REASON_UNSPECIFIED
	if isCut(text) && !over {
		chunk.Text = ""
		return err
	}
	if over || chunk.Text != "" {
		s.tokens = nil
	}
	chunk.Text, s.had = strings.TrimPrefix(text, s.had), text
	return err
}
