package llamalib

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
)

// findTool returns the path of the first of the named programs that is installed, or "" if none is.
func findTool(names ...string) string {
	for _, name := range names {
		if path, err := exec.LookPath(name); err == nil {
			return path
		}
	}
	return ""
}

// command describes one run of an external tool.
type command struct {
	args []string
	// defaultEnv has environment variables that apply unless the user has set them.
	defaultEnv []string
	timeout    time.Duration
	// onLine, if set, sees each line of output.
	onLine func(string)
}

// commandError reports a tool that failed, with the last lines of its output.
type commandError struct {
	tool      string
	cause     error
	lastLines []string
}

func (f *commandError) Error() string {
	return strings.Join(append([]string{fmt.Sprintf("%s failed (%v)", f.tool, f.cause)}, f.lastLines...), "\n    ")
}

// run waits for the tool, and returns a *commandError unless it succeeds.
func (c command) run(ctx context.Context) error {
	const keptLines = 12
	const maxLineBytes = 300
	ctx, cancel := context.WithTimeoutCause(ctx, c.timeout, fmt.Errorf("it took over %s", c.timeout))
	defer cancel()
	process := exec.CommandContext(ctx, c.args[0], c.args[1:]...)
	// When a variable appears twice, the later value wins.
	process.Env = slices.Concat(c.defaultEnv, os.Environ())
	// A build starts many processes. A process group lets a cancellation end them all.
	process.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	process.Cancel = func() error { return syscall.Kill(-process.Process.Pid, syscall.SIGTERM) }
	process.WaitDelay = time.Second

	output, input := io.Pipe()
	process.Stdout = input
	process.Stderr = input
	ended := make(chan error, 1)
	go func() {
		ended <- process.Run()
		_ = input.Close()
	}()
	f := &commandError{tool: filepath.Base(c.args[0])}
	for lines := bufio.NewScanner(output); lines.Scan(); {
		line := strings.TrimSpace(lines.Text())
		if c.onLine != nil {
			c.onLine(line)
		}
		if line != "" {
			f.lastLines = append(f.lastLines[max(0, len(f.lastLines)-keptLines+1):], line[:min(len(line), maxLineBytes)])
		}
	}
	// The scanner stops at a very long line, and the tool must not block on the rest.
	_, _ = io.Copy(io.Discard, output)
	f.cause = <-ended
	if f.cause == nil {
		return nil
	}
	if ctx.Err() != nil {
		f.cause = context.Cause(ctx)
	}
	return f
}
