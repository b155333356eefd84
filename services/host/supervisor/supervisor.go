// Package supervisor runs child processes that do not outlive their parent, even if the parent is killed with SIGKILL.
//
// The parent holds the only write end of a pipe, and never writes to it. The kernel closes that end however the parent dies,
// so a process that reads the pipe learns of the death. A child that is Baton reads the pipe itself, in [WhileParentLives].
// Any other program gets a watchdog process that reads the pipe on its behalf.
package supervisor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"
)

const (
	// stopGrace is the time between SIGTERM and SIGKILL.
	stopGrace = 5 * time.Second
	tailBytes = 1024
)

// ErrKill makes Run send SIGKILL at once, if it is why Run's context has ended.
var ErrKill = errors.New("killed")

// Child is a process to run.
type Child struct {
	// Name is what errors call the child.
	Name string
	Path string
	Args []string
	Env  []string
	// Output gets the child's standard output and standard error.
	Output io.Writer
	// WatchesParent is set if the child calls WhileParentLives, and so needs no watchdog.
	WatchesParent bool
}

// Run returns when the child has ended, and kills any process that the child has left in its process group.
// Once ctx is done, Run sends the child SIGTERM, and a few seconds later SIGKILL.
// If the child ends before ctx is done, the error holds the last line of the child's output.
func Run(ctx context.Context, child Child) error {
	readEnd, writeEnd, err := os.Pipe()
	if err != nil {
		return fmt.Errorf("start %s: %w", child.Name, err)
	}
	defer func() { _ = errors.Join(readEnd.Close(), writeEnd.Close()) }()

	var last tail
	command := exec.CommandContext(ctx, child.Path, child.Args...)
	command.Env = child.Env
	command.Stdin = readEnd
	command.Stdout = io.MultiWriter(&last, child.Output)
	command.Stderr = command.Stdout
	// In a process group of its own the child misses the terminal's Ctrl-C, so the parent can stop its parts in order.
	command.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	command.Cancel = func() error {
		if errors.Is(context.Cause(ctx), ErrKill) {
			return command.Process.Kill()
		}
		return command.Process.Signal(syscall.SIGTERM)
	}
	command.WaitDelay = stopGrace
	if err := command.Start(); err != nil {
		if ctx.Err() != nil {
			return nil
		}
		return fmt.Errorf("start %s: %w", child.Name, err)
	}

	if group := command.Process.Pid; !child.WatchesParent {
		if err := startWatchdog(group, readEnd); err != nil {
			_, _ = fmt.Fprintf(child.Output, "%s will keep running if this process is killed, since its watchdog failed: %v\n", child.Name, err)
		}
		// This ends the watchdog too. Until then the watchdog keeps the group's id from being given to another process.
		defer func() { _ = syscall.Kill(-group, syscall.SIGKILL) }()
	}
	// ProcessState says all that Wait's error would.
	_ = command.Wait()
	if ctx.Err() != nil {
		return nil
	}
	return fmt.Errorf("%s ended (%s)%s", child.Name, command.ProcessState, last.suffix())
}

// watchdogScript leaves a subshell behind, which waits until descriptor 3 is closed, and then stops its own process group.
// The subshell must survive its own SIGTERM, and the SIGHUP that the kernel may send to a group whose parent has died.
const watchdogScript = `trap '' TERM HUP
(read -r line <&3; kill -TERM 0; command -p sleep "$1"; kill -KILL 0) &`

// startWatchdog adds a process to a group, which ends the whole group once the write end of a pipe is closed.
// Linux's parent-death signal would not do: it reaches only the child, whereas vLLM and SGLang hold their GPUs in grandchildren.
func startWatchdog(group int, readEnd *os.File) error {
	shell := exec.Command("/bin/sh", "-c", watchdogScript, "baton-watchdog", strconv.Itoa(int(stopGrace.Seconds())))
	shell.Env = []string{}
	shell.ExtraFiles = []*os.File{readEnd}
	shell.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pgid: group}
	return shell.Run()
}

// WhileParentLives returns a context that ends when this process's parent does, provided that the parent started it with [Run].
// If this process is still running a few seconds after that, WhileParentLives makes it exit.
func WhileParentLives(ctx context.Context) context.Context {
	ctx, cancel := context.WithCancel(ctx)
	// Nothing interrupts a read of standard input, so this goroutine lasts as long as the process.
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		cancel()
		time.AfterFunc(stopGrace, func() { os.Exit(1) })
	}()
	return ctx
}

// tail is a writer that keeps only the last tailBytes.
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

// suffix returns the last line after a colon, for the end of an error, or nothing if there was no output.
func (t *tail) suffix() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	text := strings.TrimSpace(string(t.text))
	if text == "" {
		return ""
	}
	return ": " + text[strings.LastIndexByte(text, '\n')+1:]
}
