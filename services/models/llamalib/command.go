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

// findTool returns the path of the first of these programs that exists, or "".
func findTool(names ...string) string {
	for _, name := range names {
		if path, err := exec.LookPath(name); err == nil {
			return path
		}
	}
	return ""
}

// command is a run of an outside tool.
type command struct {
	args []string
	// defaults are variables that apply unless the user has set them.
	defaults []string
	limit    time.Duration
	// onLine, if set, sees each line of output.
	onLine func(string)
}

// failure is a tool that ended badly.
type failure struct {
	tool      string
	cause     error
	lastLines []string
}

func (f *failure) Error() string {
	return strings.Join(append([]string{fmt.Sprintf("%s failed (%v)", f.tool, f.cause)}, f.lastLines...), "\n    ")
}

// run returns a *failure unless the tool succeeds.
func (c command) run(ctx context.Context) error {
	const keptLines, longestLine = 12, 300
	ctx, cancel := context.WithTimeoutCause(ctx, c.limit, fmt.Errorf("it took over %s", c.limit))
	defer cancel()
	process := exec.CommandContext(ctx, c.args[0], c.args[1:]...)
	// Of two values for a variable, the later counts.
	process.Env = slices.Concat(c.defaults, os.Environ())
	// A build has many processes, and cancelling must end them all.
	process.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	process.Cancel = func() error { return syscall.Kill(-process.Process.Pid, syscall.SIGTERM) }
	process.WaitDelay = time.Second

	output, input := io.Pipe()
	process.Stdout, process.Stderr = input, input
	ended := make(chan error, 1)
	go func() {
		ended <- process.Run()
		_ = input.Close()
	}()
	f := &failure{tool: filepath.Base(c.args[0])}
	for lines := bufio.NewScanner(output); lines.Scan(); {
		line := strings.TrimSpace(lines.Text())
		if c.onLine != nil {
			c.onLine(line)
		}
		if line != "" {
			f.lastLines = append(f.lastLines[max(0, len(f.lastLines)-keptLines+1):], line[:min(len(line), longestLine)])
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
