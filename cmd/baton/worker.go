package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"strings"

	"github.com/baton/baton/kvtransfer"

	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/host/gpu"
	"github.com/baton/baton/services/host/supervisor"
	"github.com/baton/baton/services/telemetry"
	"github.com/baton/baton/workers"
)

type workerCommand struct {
	Role          string `help:"prefill or decode." enum:"prefill,decode" required:""`
	ID            string `name:"id" help:"Name in records and lists (default: the role and a random suffix)."`
	NATS          string `name:"nats" help:"URL of the gateway's NATS server, or of your own." default:"nats://127.0.0.1:4222"`
	Listen        string `help:"Address for gateways and other workers; auto or auto:PORT is the one on the way to --nats." default:"127.0.0.1:0"`
	Advertise     string `help:"Host, or host and port, at which others reach --listen (default: the same)." placeholder:"ADDRESS"`
	MetricsListen string `help:"Address for /healthz, /readyz and /metrics, which gateways also export for all workers." default:"127.0.0.1:0"`
	exposureFlags
	memberFlags
	natsFlags
	drainFlags
	engineFlags
	roleFlags
	serverFlags
	GPUShare  float64 `name:"gpu-memory-share" help:"Part of its GPUs' memory that the default sizes count on." default:"1"`
	HostShare float64 `name:"host-memory-share" help:"Part of the host's free memory that the default sizes count on." default:"1"`
	// Set by `up`, which has already found the model, checked the library and hidden the other workers' GPUs.
	Supervised bool     `hidden:""`
	Devices    []string `hidden:""`
	Restarts   int      `hidden:""`
	LastError  string   `hidden:""`
}

func (c *workerCommand) Run(ctx context.Context, a app) error {
	if c.DrainTimeout < 0 {
		return errors.New("--drain-timeout cannot be negative")
	}
	members, err := c.open(c.natsFlags, false)
	if err != nil {
		return err
	}
	c.Listen, err = resolveListen(c.Listen, c.NATS)
	if err != nil {
		return err
	}
	if err := c.allow("--listen", c.Listen, members.Guarded(), clusterRemedy); err != nil {
		return err
	}
	template, err := c.checkEngine()
	if err != nil {
		return err
	}
	listener, err := listen("--listen", c.Listen)
	if err != nil {
		return err
	}
	config := workers.Config{
		Role: c.Role, ID: c.ID, Model: c.name(), ChatTemplate: template, Listener: listener, NATS: c.NATS, Members: members,
		DrainLimit: c.DrainTimeout, HangLimit: c.HangTimeout, Hung: exit, Restarts: c.Restarts, LastError: c.LastError,
		Chunk: int(c.Chunk), Link: c.KVLink, Speculate: c.Speculate != "off", Quantized: c.KVWire == "q8_0", SeedTime: workers.DefaultSeedTime, Log: a.logger(slog.LevelInfo),
		Cache: workers.Cache{
			Bytes: int64(c.KVStore), HostShare: c.HostShare, RetainShare: c.KVRetainShare, DiskBytes: int64(c.KVDisk), DiskDir: cmp.Or(c.KVDiskDir, a.cacheDir),
		},
	}
	if c.simulated() {
		config.Link *= kvtransfer.Rate(c.SimSpeed)
	}
	config.Advertise, err = advertised(c.Advertise, listener.Addr())
	if err != nil {
		return err
	}
	if c.external() {
		return c.serveBeside(ctx, config)
	}
	if c.Supervised {
		ctx = supervisor.WhileParentLives(ctx)
	} else if err = c.prepareEngine(ctx, a); err != nil {
		return err
	}
	flush, err := c.observe(ctx, &config)
	if err != nil {
		return err
	}
	defer flush()
	if len(c.Cores) > 0 {
		config.Cores = "CPU " + c.Cores.String()
	}
	engines := &opener{workerCommand: c, ctx: ctx, app: a}
	defer engines.close()
	if c.Role == roles.Prefill {
		c.DraftModel = ""
	} else if c.DraftModel != "" {
		config.OpenDraft = engines.openDraft
	}
	return workers.Serve(ctx, engines.open, config)
}

// prepareEngine does for a worker on its own what `up` does for its workers: it finds the library, and hides other GPUs.
func (c *workerCommand) prepareEngine(ctx context.Context, a app) error {
	build, err := c.readyEngine(ctx, a)
	c.LlamaLib = build.Dir
	if err != nil || c.simulated() || c.GPUs == nil {
		return err
	}
	isolation, err := build.Isolate(c.GPUs, os.LookupEnv)
	c.Devices = isolation.Devices
	for _, variable := range isolation.Env {
		name, value, _ := strings.Cut(variable, "=")
		err = errors.Join(err, os.Setenv(name, value))
	}
	return err
}

// observe gives the worker its metrics port, its GPUs and its tracer. flush sends the last spans.
func (c *workerCommand) observe(ctx context.Context, config *workers.Config) (flush func(), err error) {
	if err := c.allow("--metrics-listen", c.MetricsListen, false, metricsRemedy); err != nil {
		return nil, err
	}
	config.Metrics, err = listen("--metrics-listen", c.MetricsListen)
	if err != nil {
		return nil, err
	}
	config.GPUs = c.NVMLGPUs
	if !c.Supervised {
		if err := gpu.Check(); err != nil {
			config.Log.Info(err.Error())
		}
	}
	config.Tracer, flush = telemetry.OpenTracer(ctx, "baton-"+c.Role, c.ID, config.Log)
	return flush, nil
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
