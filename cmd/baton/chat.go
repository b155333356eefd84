package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/alecthomas/kong"
	"golang.org/x/term"

	"github.com/baton/baton/cmd/baton/internal/chat"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/rpc"
)

type chatCommand struct {
	Words []string `arg:"" optional:"" name:"prompt" help:"What to ask. Piped input comes before it. With neither, the chat is interactive."`
	clientFlags
	modelChoice
	System      string   `help:"System message." placeholder:"TEXT"`
	MaxTokens   *int32   `help:"Longest answer (default: what the context has room for)." placeholder:"N"`
	Temperature *float64 `help:"0 (greedy) to 2." default:"0.7"`
	Seed        *int64   `help:"Seed of the draws (default: random)." placeholder:"N"`
}

func (c *chatCommand) Run(ctx context.Context, line *kong.Context) error {
	prompt := strings.Join(c.Words, " ")
	if !term.IsTerminal(int(os.Stdin.Fd())) {
		piped, err := readPiped(ctx)
		if err != nil {
			return err
		}
		prompt = strings.TrimSpace(piped + "\n\n" + prompt)
		if prompt == "" {
			return errors.New("there is nothing to ask; give a prompt, or pipe one in")
		}
	}
	session, err := chat.Open(ctx, chat.Config{
		Gateway: c.target(), Model: c.name(line), System: c.System,
		Parameters: &batonv1.Parameters{MaxTokens: c.MaxTokens, Temperature: c.Temperature, Seed: c.Seed},
	})
	if err != nil {
		return err
	}
	defer session.Close()
	if prompt == "" {
		return session.Converse(ctx)
	}
	return session.Ask(ctx, prompt)
}

func readPiped(ctx context.Context) (string, error) {
	const hintAfter = 3 * time.Second
	defer time.AfterFunc(hintAfter, func() {
		fmt.Fprintln(os.Stderr, "Waiting for standard input to end; if there is none, add </dev/null")
	}).Stop()
	var text []byte
	read := make(chan error, 1)
	// Nothing interrupts a read of standard input, so after a signal this goroutine ends only with the process.
	go func() {
		var err error
		text, err = io.ReadAll(io.LimitReader(os.Stdin, rpc.MaxMessageBytes+1))
		read <- err
	}()
	select {
	case <-ctx.Done():
		return "", ctx.Err()
	case err := <-read:
		if len(text) > rpc.MaxMessageBytes {
			err = fmt.Errorf("the input is larger than %d MiB", rpc.MaxMessageBytes>>20)
		}
		return strings.TrimSpace(string(text)), err
	}
}
