package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/baton/baton/services/host/supervisor"
	"github.com/baton/baton/services/openaiclient"
	"github.com/baton/baton/workers"
	"github.com/baton/baton/workers/engine/remote"
)

// serverFlags are for a worker beside vLLM or SGLang.
type serverFlags struct {
	EngineURL  string        `name:"engine-url" help:"URL of the vllm or sglang server." placeholder:"URL" group:"Engine server"`
	EngineKey  string        `help:"That server's API key." placeholder:"KEY" group:"Engine server"`
	EngineWait time.Duration `help:"How long it may take to come up." default:"30m" group:"Engine server"`
	Command    []string      `arg:"" optional:"" help:"After --, a command that runs that server. It ends with the worker, and the worker with it."`
}

// checkEngine is check for a worker, which may stand beside a server.
func (c *workerCommand) checkEngine() (template string, err error) {
	if !c.external() {
		if c.EngineURL != "" || len(c.Command) > 0 {
			return "", errors.New("--engine-url and a server's command need --engine vllm or sglang")
		}
		return c.check()
	}
	for _, f := range []struct {
		flag  string
		given bool
	}{
		{"chat-template", c.ChatTemplate != ""}, {"draft-model", c.DraftModel != ""}, {"chunk", c.Chunk != 0}, {"kv-type", c.KVType != "auto"},
		{"kv-wire", c.KVWire != "auto"}, {"kv-link", c.KVLink != 0}, {"kv-store", c.KVStore != 0}, {"kv-disk", c.KVDisk != 0},
		{"cores", len(c.Cores) > 0}, {"threads", c.Threads != 0}, {"gpus", c.GPUs != nil}, {"gpu-layers", c.GPULayers != 0},
	} {
		if f.given {
			return "", fmt.Errorf("--%s is not for --engine %s; give the server its own flag for that", f.flag, c.Engine)
		}
	}
	if c.HangTimeout < 0 || c.EngineWait < 0 || c.Slots < 0 || c.Context < 0 || c.Batch < 0 {
		return "", errors.New("--hang-timeout, --engine-wait, --slots, --context and --batch cannot be negative")
	}
	_, err = c.serverRoot()
	return "", err
}

func (f serverFlags) serverRoot() (*url.URL, error) {
	root, err := openaiclient.ParseURL(f.EngineURL)
	if err != nil {
		return nil, fmt.Errorf("--engine-url %w", err)
	}
	root.Path = strings.TrimSuffix(root.Path, "v1")
	return root, nil
}

func (c *workerCommand) serveBeside(ctx context.Context, config workers.Config) error {
	root, err := c.serverRoot()
	if err != nil {
		return err
	}
	// Others reach a server on this machine where they reach this worker.
	host := root.Hostname()
	if ip := net.ParseIP(host); host == "localhost" || ip.IsLoopback() || ip.IsUnspecified() {
		host, _, err = net.SplitHostPort(config.Advertise)
		if err != nil {
			return err
		}
	}
	flush, err := c.observe(ctx, &config)
	if err != nil {
		return err
	}
	defer flush()
	// Nothing in this process can hang, so the worker ends in order.
	config.Model, config.Hung = c.ModelName, nil
	ctx, stop := c.runServer(ctx)
	err = workers.ServeBeside(ctx, workers.Server{
		Config:     remote.Config{Engine: c.Engine, URL: root, Key: c.EngineKey, Host: host},
		StartLimit: c.EngineWait, Slots: c.Slots, KVTokens: c.Context, BatchTokens: c.Batch,
	}, config)
	if ended := stop(); ended != nil {
		return ended
	}
	return err
}

// runServer runs the command, if there is one, until stop. The context ends if that does first, and stop then says how.
func (f serverFlags) runServer(ctx context.Context) (_ context.Context, stop func() error) {
	if len(f.Command) == 0 {
		return ctx, func() error { return nil }
	}
	// It outlasts a signal, for the worker's drain.
	serving, end := context.WithCancel(context.WithoutCancel(ctx))
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	var ended error
	running.Go(func() {
		defer cancel()
		// The server has no use for the cluster's secret.
		env := slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "BATON_") })
		ended = supervisor.Run(serving, supervisor.Child{Name: f.Command[0], Path: f.Command[0], Args: f.Command[1:], Env: env, Output: os.Stderr})
	})
	return ctx, func() error {
		end()
		running.Wait()
		return ended
	}
}
