package main

import (
	"context"
	"fmt"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/baton/baton/services/host/supervisor"
	"github.com/baton/baton/services/openaiclient"
)

// serverFlags say where a worker finds its external engine, a vLLM or SGLang server, and how to start that server.
type serverFlags struct {
	EngineURL  string        `name:"engine-url" help:"URL of the vllm or sglang server." placeholder:"URL" group:"Engine server"`
	EngineKey  string        `help:"That server's API key." placeholder:"KEY" group:"Engine server"`
	EngineWait time.Duration `help:"How long it may take to come up." default:"30m" group:"Engine server"`
	Command    []string      `arg:"" optional:"" help:"@server.command"`
}

// serverRoot returns --engine-url without /v1, since the servers have routes outside OpenAI's too.
func (f serverFlags) serverRoot() (*url.URL, error) {
	root, err := openaiclient.ParseURL(f.EngineURL)
	if err != nil {
		return nil, fmt.Errorf("--engine-url %w", err)
	}
	root.Path = strings.TrimSuffix(root.Path, "v1")
	return root, nil
}

// startServer runs the server's command, if one is given, until stop is called.
// If the server ends first, the returned context is cancelled, and stop returns an error that says how the server ended.
func (f serverFlags) startServer(ctx context.Context) (_ context.Context, stop func() error) {
	if len(f.Command) == 0 {
		return ctx, func() error { return nil }
	}
	// The server must keep running after SIGTERM has cancelled ctx, so that the worker can drain.
	serverCtx, cancelServer := context.WithCancel(context.WithoutCancel(ctx))
	workerCtx, cancelWorker := context.WithCancel(ctx)
	var running sync.WaitGroup
	var serverErr error
	running.Go(func() {
		defer cancelWorker()
		// The server has no use for the cluster's secret.
		env := slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "BATON_") })
		child := supervisor.Child{Name: f.Command[0], Path: f.Command[0], Args: f.Command[1:], Env: env, Output: os.Stderr}
		serverErr = supervisor.Run(serverCtx, child)
	})
	return workerCtx, func() error {
		cancelServer()
		running.Wait()
		return serverErr
	}
}
