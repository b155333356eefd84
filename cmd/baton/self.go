package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"

	"github.com/baton/baton/cmd/baton/internal/cluster"
)

// crashError is a process of Baton's that ended without an error message of its own.
type crashError struct {
	cause  error
	output string
}

func (e *crashError) Error() string { return fmt.Sprintf("%v: %s", e.cause, e.output) }

// askSelf runs a command of this program with more environment variables, and decodes the JSON that it prints.
func askSelf[Answer any](ctx context.Context, cacheDir string, env []string, args ...string) (answer Answer, err error) {
	self, err := os.Executable()
	if err != nil {
		return answer, err
	}
	command := exec.CommandContext(ctx, self, append(args, "--cache-dir="+cacheDir)...)
	var complaint bytes.Buffer
	command.Env, command.Stderr = append(cluster.ChildEnvironment(), env...), &complaint
	output, err := command.Output()
	if err == nil {
		return answer, json.Unmarshal(output, &answer)
	}
	if ctx.Err() != nil {
		return answer, fmt.Errorf("`baton %s` did not finish: %w", strings.Join(args[:2], " "), context.Cause(ctx))
	}
	if _, refusal, refused := strings.Cut(complaint.String(), errorPrefix); refused {
		return answer, errors.New(strings.TrimSpace(refusal))
	}
	// A Go panic says its cause first, and llama.cpp last.
	line, _, _ := strings.Cut(complaint.String(), "\n")
	if at := strings.LastIndex(complaint.String(), "llama.cpp aborted"); at >= 0 {
		line = strings.TrimSpace(complaint.String()[at:])
	}
	return answer, &crashError{cause: err, output: line}
}
