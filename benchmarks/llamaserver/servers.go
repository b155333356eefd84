package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"os/exec"
	"path/filepath"

	"github.com/baton/baton/benchmarks/internal/servers"
)

// tools are the programs and the model file that both sides use.
type tools struct {
	servers.Baton
	peerPath, model string
}

func findTools(ctx context.Context, baton servers.Baton, model string) (t tools, err error) {
	t.Baton = baton
	if t.model, err = baton.Output(ctx, "model", "pull", model); err != nil {
		return t, err
	}
	library, err := baton.Output(ctx, "engine", "install")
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

func (t tools) baton(flags []string) servers.Command {
	return t.Up(append([]string{"--model", t.model}, flags...)...)
}

func (t tools) llamaServer(flags []string) servers.Command {
	return servers.Command{Name: "llama-server", Path: t.peerPath, ReadyPath: "/health", Args: func(at servers.Addresses) []string {
		host, port, _ := net.SplitHostPort(at.HTTP.String())
		return append([]string{"--model", t.model, "--host", host, "--port", port}, flags...)
	}}
}

// server has served one long prompt.
type server struct {
	*servers.Server
	// prompts starts from one seed, so that every server gets the same ones.
	prompts *rand.Rand
}

func start(ctx context.Context, c servers.Command) (*server, error) {
	running, err := c.Start(ctx)
	if err != nil {
		return nil, err
	}
	s := &server{running, rand.New(rand.NewPCG(1, 1))}
	if _, err = s.stream(ctx, s.prompt(longPrompt), 4, oneWord, nil); err != nil {
		s.Stop()
		return nil, fmt.Errorf("warm up %s: %w", c.Name, err)
	}
	return s, nil
}
