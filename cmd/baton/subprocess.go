package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"

	"github.com/baton/baton/cmd/baton/internal/cluster"
)

// subprocessReply is what an internal command prints. An ordinary failure is part of the reply, so that any exit status but 0 is a crash.
type subprocessReply[Result any] struct {
	Result Result `json:"result"`
	Error  string `json:"error,omitempty"`
}

// replyToParent ends an internal command that runSubprocess has started.
func replyToParent[Result any](result Result, err error) error {
	reply := subprocessReply[Result]{Result: result}
	if err != nil {
		reply = subprocessReply[Result]{Error: err.Error()}
	}
	return json.NewEncoder(os.Stdout).Encode(reply)
}

// runSubprocess runs an internal command of this program with more environment variables, and returns what it gave to replyToParent.
// If the command ends without a reply, the error is a *crashError.
func runSubprocess[Result any](ctx context.Context, cacheDir string, env []string, args ...string) (none Result, err error) {
	self, err := os.Executable()
	if err != nil {
		return none, err
	}
	command := exec.CommandContext(ctx, self, append(args, "--cache-dir="+cacheDir)...)
	command.Env = append(cluster.ChildEnvironment(), env...)
	var stderr strings.Builder
	command.Stderr = &stderr
	output, err := command.Output()
	if err != nil && ctx.Err() != nil {
		return none, fmt.Errorf("`baton %s` did not finish: %w", strings.Join(args[:2], " "), context.Cause(ctx))
	}
	if err != nil {
		return none, newCrashError(err, command.ProcessState.ExitCode(), stderr.String())
	}
	var reply subprocessReply[Result]
	if err := json.Unmarshal(output, &reply); err != nil {
		return none, err
	}
	if reply.Error != "" {
		return none, errors.New(reply.Error)
	}
	return reply.Result, nil
}

// crashError is the end of a subprocess that gave no reply.
type crashError struct {
	cause error
	// reason is the line of the subprocess's standard error that says why it ended.
	reason string
}

func newCrashError(cause error, exitCode int, stderr string) *crashError {
	// Go's runtime exits with 2 after a panic or a fatal signal, and prints the reason before a dump of the goroutines.
	// Anything else, such as a failed assertion in llama.cpp, prints its reason last.
	const goRuntimeCrash = 2
	lines := strings.Split(strings.TrimSpace(stderr), "\n")
	if exitCode == goRuntimeCrash {
		return &crashError{cause: cause, reason: lines[0]}
	}
	return &crashError{cause: cause, reason: lines[len(lines)-1]}
}

func (e *crashError) Error() string { return fmt.Sprintf("%v: %s", e.cause, e.reason) }
