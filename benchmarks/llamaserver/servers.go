package main

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/baton/baton/services/supervisor"
)

const (
	startLimit = 5 * time.Minute
	pollPause  = 100 * time.Millisecond
)

// tools are the programs and the model file that both sides use.
type tools struct{ dir, batonPath, peerPath, model string }

func setUp(ctx context.Context, model string) (t tools, err error) {
	if t.dir, err = os.MkdirTemp("", "baton-benchmark"); err != nil {
		return t, err
	}
	defer func() {
		if err != nil {
			t.remove()
		}
	}()
	t.batonPath = filepath.Join(t.dir, "baton")
	if _, err := output(ctx, "go", "build", "-o", t.batonPath, "github.com/baton/baton/cmd/baton"); err != nil {
		return t, err
	}
	if t.model, err = output(ctx, t.batonPath, "model", "pull", model); err != nil {
		return t, err
	}
	library, err := output(ctx, t.batonPath, "engine", "install")
	if err != nil {
		return t, err
	}
	for _, dir := range []string{library, filepath.Join(library, "..", "bin")} {
		if t.peerPath, err = exec.LookPath(filepath.Join(dir, "llama-server")); err == nil {
			return t, nil
		}
	}
	return t, fmt.Errorf("there is no llama-server beside the library in %s", library)
}

func (t tools) remove() { _ = os.RemoveAll(t.dir) }

func output(ctx context.Context, path string, args ...string) (string, error) {
	command := exec.CommandContext(ctx, path, args...)
	command.Stderr = os.Stderr
	text, err := command.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w", command, err)
	}
	return strings.TrimSpace(string(text)), nil
}

// command starts a server on a port.
type command struct {
	name, path, readyPath string
	args                  func(port string) []string
}

func (t tools) baton(flags []string) command {
	return command{"baton", t.batonPath, "/readyz", func(port string) []string {
		return append([]string{"up", "--model", t.model, "--http", "127.0.0.1:" + port, "--grpc", "127.0.0.1:0"}, flags...)
	}}
}

func (t tools) llamaServer(flags []string) command {
	return command{"llama-server", t.peerPath, "/health", func(port string) []string {
		return append([]string{"--model", t.model, "--host", "127.0.0.1", "--port", port}, flags...)
	}}
}

// server is a running command.
type server struct {
	url  string
	stop func()
	// prompts starts from one seed, so that every server gets the same ones.
	prompts *rand.Rand
}

func start(ctx context.Context, c command) (*server, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	_, port, _ := net.SplitHostPort(listener.Addr().String())
	_ = listener.Close()

	ctx, cancel := context.WithCancelCause(ctx)
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		cancel(supervisor.Run(ctx, supervisor.Child{Name: c.name, Path: c.path, Args: c.args(port), Output: io.Discard}))
	}()
	s := &server{url: "http://127.0.0.1:" + port, prompts: rand.New(rand.NewPCG(1, 1)), stop: func() {
		cancel(nil)
		<-ended
	}}
	if err = s.awaitReady(ctx, c.readyPath); err == nil {
		_, err = s.stream(ctx, s.prompt(longPrompt), 4, nil)
	}
	if err != nil {
		s.stop()
		return nil, fmt.Errorf("start %s: %w", c.name, err)
	}
	return s, nil
}

func (s *server) awaitReady(ctx context.Context, path string) error {
	ctx, cancel := context.WithTimeout(ctx, startLimit)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, s.url+path, nil)
	if err != nil {
		return err
	}
	for {
		if response, err := http.DefaultClient.Do(request); err == nil {
			_ = response.Body.Close()
			if response.StatusCode == http.StatusOK {
				return nil
			}
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(pollPause):
		}
	}
}
