package external

import (
	"context"
	"slices"
	"strings"
	"unicode/utf8"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/workers/internal/external/engineclient"
)

// resumeWindow bounds how many tokens before and after a resume are detokenized together.
const resumeWindow = 128

// earlierOutput is what a choice got from the workers that had it before.
type earlierOutput struct {
	tokens []int32
	// textEnd is the end of the text that the client has.
	textEnd string
}

// resumedText does incremental detokenization for a choice that was resumed in the middle of a character.
// The server that began the choice held that character's first bytes back, and this server takes them
// for part of the prompt, so the character would be missing from the text of both.
type resumedText struct {
	server *engineclient.Server
	// tokens span the point of the resume. They are nil once the server's own text is right.
	tokens []int32
	// sent is the start of their text, which the client already has.
	sent string
}

func endsInPartialCharacter(text string) bool { return strings.HasSuffix(text, string(utf8.RuneError)) }

func newResumedText(ctx context.Context, server *engineclient.Server, earlier earlierOutput) (*resumedText, error) {
	tail := slices.Clone(earlier.tokens[max(0, len(earlier.tokens)-resumeWindow):])
	if len(tail) == 0 {
		return new(resumedText), nil
	}
	text, err := server.Detokenize(ctx, tail)
	if err != nil || !endsInPartialCharacter(text) {
		return new(resumedText), err
	}
	// Servers differ in how much they hold back, so textEnd says where the client's text stops.
	// If a special token hides that place, only the last character is assumed to be missing.
	sent := strings.TrimRight(text, string(utf8.RuneError))
	if earlier.textEnd == "" {
		sent = ""
	} else if at := strings.LastIndex(sent, earlier.textEnd); at >= 0 {
		sent = sent[:at+len(earlier.textEnd)]
	}
	return &resumedText{server: server, tokens: tail, sent: sent}, nil
}

// correct replaces a chunk's text with its own, until both its text and the server's end in a whole character.
func (r *resumedText) correct(ctx context.Context, chunk *engineclient.Chunk) error {
	if r.tokens == nil {
		return nil
	}
	r.tokens = append(r.tokens, chunk.Tokens...)
	if chunk.Finish == batonv1.FinishReason_FINISH_REASON_STOP && len(chunk.Tokens) > 0 {
		// The end-of-sequence token has no text.
		r.tokens = r.tokens[:len(r.tokens)-1]
	}
	text, err := r.server.Detokenize(ctx, r.tokens)
	lastChance := len(r.tokens) >= 2*resumeWindow || chunk.Finish != batonv1.FinishReason_FINISH_REASON_UNSPECIFIED
	if endsInPartialCharacter(text) && !lastChance {
		chunk.Text = ""
		return err
	}
	if lastChance || chunk.Text != "" {
		r.tokens = nil
	}
	chunk.Text = strings.TrimPrefix(text, r.sent)
	r.sent = text
	return err
}
