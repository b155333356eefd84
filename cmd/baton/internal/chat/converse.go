package chat

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"

	"golang.org/x/term"
)

const greeting = "Ctrl-C stops an answer, /clear starts afresh, and Ctrl-D leaves."

// Converse reads prompts from the terminal until the user leaves. It takes over the interrupt signal.
func (s *Session) Converse(ctx context.Context) error {
	signal.Ignore(os.Interrupt)
	fmt.Fprintln(os.Stderr, greeting)
	editor := term.NewTerminal(struct {
		io.Reader
		io.Writer
	}{os.Stdin, os.Stderr}, "> ")
	for {
		prompt, err := readPrompt(ctx, editor)
		switch {
		case errors.Is(err, io.EOF) || prompt == "/exit":
			fmt.Fprintln(os.Stderr)
			return nil
		case err != nil:
			return err
		case prompt == "/clear":
			s.clearHistory()
		case prompt != "":
			answering, stop := signal.NotifyContext(ctx, os.Interrupt)
			if err := s.Ask(answering, prompt); err != nil && answering.Err() == nil {
				fmt.Fprintln(os.Stderr, "Error:", err)
			}
			stop()
		}
	}
}

func readPrompt(ctx context.Context, editor *term.Terminal) (string, error) {
	input := int(os.Stdin.Fd())
	before, err := term.MakeRaw(input)
	if err != nil {
		return "", fmt.Errorf("set up the terminal: %w", err)
	}
	defer func() { _ = term.Restore(input, before) }()
	if width, height, err := term.GetSize(input); err == nil && width > 0 {
		_ = editor.SetSize(width, height)
	}
	editor.SetBracketedPasteMode(true)
	defer editor.SetBracketedPasteMode(false)

	var lines []string
	ended := make(chan error, 1)
	// Nothing interrupts a read of standard input, so after a signal this goroutine ends only with the process.
	go func() {
		// The lines of a paste belong to one prompt.
		var err error = term.ErrPasteIndicator
		for errors.Is(err, term.ErrPasteIndicator) {
			var line string
			line, err = editor.ReadLine()
			lines = append(lines, line)
		}
		ended <- err
	}()
	select {
	case <-ctx.Done():
		return "", ctx.Err()
	case err := <-ended:
		return strings.TrimSpace(strings.Join(lines, "\n")), err
	}
}
