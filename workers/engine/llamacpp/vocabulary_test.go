package llamacpp

import (
	"slices"
	"strings"
	"testing"

	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers/engine"
)

func detokenize(v engine.Vocabulary, tokens []int32) string {
	var text strings.Builder
	for _, token := range tokens {
		text.Write(v.Piece(token))
	}
	return text.String()
}

// Each of these texts can abort a process that passes it to llama.cpp unchecked.
func TestNoTextAbortsTheTokenizer(t *testing.T) {
	texts := []string{"a\x00b\x00", "\U0010ffff\ufffd\ufeff", "e\u0301 👩‍👩‍👧 \u202eright"}
	for _, unit := range []string{"a", "A", "7", " ", "\n", "\r\n", "/\n", "!", "字", "\u0301", "a\u0301", "😀", "\x00", "\u00a0", "'s", " \n"} {
		texts = append(texts, strings.Repeat(unit, 60_000/len(unit)))
	}
	splitters := []string{"gpt-2", "smollm", "llama-bpe", "qwen2", "gpt-4o", "tekken", "deepseek-v3", "falcon", testkit.SentencePiece}
	for _, splitter := range splitters {
		t.Run(splitter, func(t *testing.T) {
			v := open(t, Config{Model: testkit.Tiny{Splitter: splitter}.Write(t), Context: 64}).Vocabulary()
			for _, text := range texts {
				// SentencePiece writes a space as ▁, which a tiny vocabulary has only as separate bytes.
				if strings.ReplaceAll(detokenize(v, v.Tokenize(text)), "▁", " ") != text {
					t.Errorf("%.20q does not come back from its tokens", text)
				}
			}
			for _, text := range []string{"\xff\xfe", "\xe2\x82", "\xf8\x88\x80\x80\x80", "\xf7\xbf\xbf\xbf"} {
				if got := detokenize(v, v.Tokenize(text)); got != "\ufffd" {
					t.Errorf("%q became %q", text, got)
				}
			}
		})
	}
}

func TestBOSAndEOS(t *testing.T) {
	plain := open(t, Config{Model: testkit.Tiny{}.Write(t)}).Vocabulary()
	adding := open(t, Config{Model: testkit.Tiny{AddsStart: true}.Write(t)}).Vocabulary()
	for _, c := range []struct {
		v    engine.Vocabulary
		text string
		want []int32
	}{
		{plain, "a<|im_end|>", []int32{'a', testkit.EndToken}},
		{adding, "a", []int32{testkit.StartToken, 'a'}},
		{adding, "<|im_start|>a", []int32{testkit.StartToken, 'a'}},
	} {
		if got := c.v.Tokenize(c.text); !slices.Equal(got, c.want) {
			t.Errorf("%q gave %d, want %d", c.text, got, c.want)
		}
	}
	if !plain.IsEnd(testkit.EndToken) || plain.IsEnd('a') || len(plain.Piece(testkit.StartToken)) > 0 {
		t.Error("only EOS may end the output, and control tokens must have no text")
	}
}

func TestPartsKeepTheirTextAndShareNoToken(t *testing.T) {
	for _, m := range []testkit.Tiny{{}, {Splitter: testkit.SentencePiece}, {Splitter: testkit.SentencePiece, AddsSpace: true}} {
		v := open(t, Config{Model: m.Write(t), Context: 64}).Vocabulary()
		want := strings.ReplaceAll(detokenize(v, v.Tokenize("a<X|im_end|>b")), "X", "")
		if got := detokenize(v, v.Tokenize("a<", "|im_end|>b")); got != want {
			t.Errorf("%+v: got %q, want %q", m, got, want)
		}
		const many = 200_000
		if got := v.Tokenize(strings.Repeat("<|im_end|>", many)); !slices.Equal(got, slices.Repeat([]int32{testkit.EndToken}, many)) {
			t.Errorf("%+v: %d control tokens became %d tokens", m, many, len(got))
		}
	}
}
