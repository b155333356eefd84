// Package supervisor runs child processes that do not outlive their parent.
package supervisor

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"time"
)

const (
	stopGrace = 5 * time.Second
	tailBytes = 1024
)

// Child is a process to run.
type Child struct {
	Name string
	Path string
	Args []string
	Env  []string
	// Output gets its standard output and error.
	Output io.Writer
}

// Run returns when the child has ended. Once ctx is done it asks the child to stop, and
// later kills it. An end before that is an error, which holds the child's last line.
//
// The child's standard input closes when this process ends in any way; see [WhileParentLives].
func Run(ctx context.Context, child Child) error {
	lifeline, held, err := os.Pipe()
	if err != nil {
		return fmt.Errorf("start %s: %w", child.Name, err)
	}
	defer func() { _, _ = lifeline.Close(), held.Close() }()

	var last tail
	command := exec.CommandContext(ctx, child.Path, child.Args...)
	command.Env, command.Stdin = child.Env, lifeline
	command.Stdout = io.MultiWriter(&last, child.Output)
	command.Stderr = command.Stdout
	// A group of its own, so that Ctrl-C reaches only the parent, which stops the parts in order.
	command.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	command.Cancel = func() error { return command.Process.Signal(syscall.SIGTERM) }
	command.WaitDelay = stopGrace

	err = command.Run()
	switch {
	case ctx.Err() != nil:
		return nil
	case command.ProcessState == nil:
		return fmt.Errorf("start %s: %w", child.Name, err)
	default:
		return fmt.Errorf("%s ended (%s)%s", child.Name, command.ProcessState, last.suffix())
	}
}

// WhileParentLives returns a context that ends when the process that called [Run] for this one does.
// If this process is still there some seconds later, it exits.
func WhileParentLives(ctx context.Context) context.Context {
	ctx, cancel := context.WithCancel(ctx)
	// Lasts as long as the process.
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		cancel()
		time.AfterFunc(stopGrace, func() { os.Exit(1) })
	}()
	return ctx
}

// tail keeps the end of what is written to it.
type tail struct {
	mu   sync.Mutex
	text []byte
}

func (t *tail) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.text = append(t.text, p...)
	t.text = t.text[max(0, len(t.text)-tailBytes):]
	return len(p), nil
}

func (t *tail) suffix() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	text := strings.TrimSpace(string(t.text))
	if text == "" {
		return ""
	}
	return ": " + text[strings.LastIndexByte(text, '\n')+1:]
}
