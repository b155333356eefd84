package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"

	"github.com/baton/baton/services/bus"
	"github.com/baton/baton/services/cores"
	"github.com/baton/baton/services/supervisor"
	"github.com/baton/baton/workers"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/engine/llamacpp"
)

type workerCommand struct {
	Role      string `help:"prefill or decode." enum:"prefill,decode" required:""`
	ID        string `name:"id" help:"Name in records and lists (default: the role and a random suffix)."`
	NATS      string `name:"nats" help:"URL of the gateway's NATS server, or of your own." default:"nats://127.0.0.1:4222"`
	Listen    string `help:"Address for gateways and other workers." default:"127.0.0.1:0"`
	Advertise string `help:"Host, or host and port, at which others reach --listen (default: the same)." placeholder:"ADDRESS"`
	exposureFlags
	engineFlags
	roleFlags
	GPUShare  float64 `name:"gpu-memory-share" help:"Part of its GPUs' memory that the default sizes count on." default:"1"`
	HostShare float64 `name:"host-memory-share" help:"Part of the host's free memory that the default sizes count on." default:"1"`
	// Set by `up`, which has already found the model and checked the library.
	Supervised bool `hidden:""`
}

func (c *workerCommand) Run(ctx context.Context, a app) error {
	if err := c.allow("--listen", c.Listen, false, clusterRemedy); err != nil {
		return err
	}
	template, err := c.check()
	if err != nil {
		return err
	}
	listener, err := listen("--listen", c.Listen)
	if err != nil {
		return err
	}
	config := workers.Config{
		Role: c.Role, ID: c.ID, Model: c.name(), ChatTemplate: template, Listener: listener, NATS: c.NATS,
		StoreBytes: int64(c.KVStore), Chunk: c.Chunk, Log: a.logger(slog.LevelInfo),
	}
	if config.Advertise, err = advertised(c.Advertise, listener.Addr()); err != nil {
		return err
	}
	if c.Supervised {
		ctx = supervisor.WhileParentLives(ctx)
	} else if c.LlamaLib, _, err = c.ready(ctx, a); err != nil {
		return err
	}
	if len(c.Cores) > 0 {
		config.Cores = "CPU " + c.Cores.String()
	}
	var e *llamacpp.Engine
	defer func() {
		if e != nil {
			e.Close()
		}
	}()
	return workers.Serve(ctx, func() (engine.Engine, error) {
		e, err = c.open(ctx, a)
		return e, err
	}, config)
}

func (c *workerCommand) open(ctx context.Context, a app) (*llamacpp.Engine, error) {
	if !c.Supervised {
		if err := c.fetchModel(ctx, a); err != nil {
			return nil, err
		}
	}
	threads := cmp.Or(c.Threads, len(cores.Physical(c.Cores)))
	if len(c.Cores) > 0 {
		if err := cores.Pin(c.Cores); err != nil {
			return nil, err
		}
	}
	e, err := llamacpp.Open(ctx, llamacpp.Config{
		Library: c.LlamaLib, Model: c.Model, CacheDir: a.cacheDir, Prefill: c.Role == bus.Prefill,
		Context: c.Context, Slots: c.Slots, Batch: c.Batch, Threads: threads, KVType: c.KVType,
		GPUs: c.GPUs, GPULayers: c.GPULayers, GPUSplitMode: c.GPUSplitMode, TensorSplit: c.TensorSplit, CPUMoE: c.CPUMoE,
		GPUShare: c.GPUShare, HostShare: c.HostShare,
	})
	if err == nil && !e.Info().OnGPU {
		cores.YieldTo(threads)
	}
	return e, err
}

func advertised(given string, listening net.Addr) (string, error) {
	host, port, err := net.SplitHostPort(listening.String())
	if err != nil {
		return "", fmt.Errorf("read the listening address: %w", err)
	}
	if _, _, err := net.SplitHostPort(given); err == nil {
		return given, nil
	}
	if given == "" && net.ParseIP(host).IsUnspecified() {
		return "", errors.New("--listen names every interface, so set --advertise to the address that others should use")
	}
	return net.JoinHostPort(cmp.Or(given, host), port), nil
}
