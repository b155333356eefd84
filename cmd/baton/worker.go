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
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/telemetry"
	"github.com/baton/baton/workers"
	"github.com/baton/baton/workers/engine"
)

type workerCommand struct {
	Role          string `help:"prefill or decode." enum:"prefill,decode" required:""`
	ID            string `name:"id" help:"Name in records and lists (default: the role and a random suffix)."`
	NATS          string `name:"nats" help:"@worker-nats" placeholder:"URL"`
	Listen        string `help:"@listen" default:"127.0.0.1:0"`
	Advertise     string `help:"Host, or host and port, at which others reach --listen (default: the same)." placeholder:"ADDRESS"`
	MetricsListen string `help:"Address for /healthz, /readyz and /metrics, which gateways also export for all workers." default:"127.0.0.1:0"`
	exposureFlags
	credentialFlags
	natsFlags
	drainFlags
	rolesFlag
	engineFlags
	roleFlags
	serverFlags
	GPUShare  float64 `name:"gpu-memory-share" help:"Part of its GPUs' memory that the default sizes count on." default:"1"`
	HostShare float64 `name:"host-memory-share" help:"Part of the host's free memory that the default sizes count on." default:"1"`
	// `up` sets the hidden flags. Supervised means that it has already found the model, checked the library and hidden the other
	// workers' GPUs, and that the worker must end when `up` does.
	Supervised bool     `hidden:""`
	Devices    []string `hidden:""`
	Restarts   int      `hidden:""`
	LastError  string   `hidden:""`
	// PartnerArg has the arguments of a prefill worker that shares this decode worker's process and device.
	PartnerArg []string `hidden:"" sep:"none"`
}

func (c *workerCommand) Run(ctx context.Context, a app) error {
	defer onHangup(func() { a.logger(slog.LevelInfo).Warn("SIGHUP does nothing on a worker; send SIGTERM to stop it") })()
	if err := joinLocalUp(ctx, a, c); err != nil {
		return err
	}
	config, err := c.configure(a)
	switch {
	case err != nil:
		return err
	case c.external():
		return c.serveExternal(ctx, config)
	case len(c.PartnerArg) > 0:
		return c.servePair(ctx, a, config)
	default:
		return c.serveInProcess(ctx, a, config)
	}
}

// configure checks the flags, and opens the worker's port.
func (c *workerCommand) configure(a app) (config workers.Config, err error) {
	if c.DrainTimeout < 0 {
		return config, errors.New("--drain-timeout cannot be negative")
	}
	config = c.workerConfig(a)
	config.Members, err = c.loadCredentials(c.natsFlags)
	if err != nil {
		return config, err
	}
	c.Listen, err = resolveListen(c.Listen, c.NATS)
	if err != nil {
		return config, err
	}
	if err := c.allow("--listen", c.Listen, config.Members.Authenticated(), clusterRemedy); err != nil {
		return config, err
	}
	config.ChatTemplate, err = c.checkEngine()
	if err != nil {
		return config, err
	}
	config.Listener, err = listen("--listen", c.Listen)
	if err != nil {
		return config, err
	}
	config.Advertise, err = advertisedAddress(c.Advertise, config.Listener.Addr())
	return config, err
}

// checkEngine validates the flags for the chosen engine. It returns the chat template, if one is given.
func (c *workerCommand) checkEngine() (template string, err error) {
	if c.external() {
		return "", c.checkExternal()
	}
	if c.EngineURL != "" || len(c.Command) > 0 {
		return "", errors.New("--engine-url and a server's command need --engine vllm or sglang")
	}
	return c.check()
}

func (c *workerCommand) checkExternal() error {
	inProcessOnly := []struct {
		flag  string
		given bool
	}{
		{"chat-template", c.ChatTemplate != ""},
		{"draft-model", c.DraftModel != ""},
		{"chunk", c.Chunk != 0},
		{"kv-type", c.KVType != "auto"},
		{"kv-wire", c.KVWire != "auto"},
		{"kv-link", c.KVLink != 0},
		{"kv-store", c.KVStore != 0},
		{"kv-disk", c.KVDisk != 0},
		{"cores", len(c.Cores) > 0},
		{"threads", c.Threads != 0},
		{"gpus", c.GPUs != nil},
		{"gpu-layers", c.GPULayers != 0},
	}
	for _, f := range inProcessOnly {
		if f.given {
			return fmt.Errorf("--%s is not for --engine %s; give the server its own flag for that", f.flag, c.Engine)
		}
	}
	if c.HangTimeout < 0 || c.EngineWait < 0 || c.Slots < 0 || c.Context < 0 || c.Batch < 0 {
		return errors.New("--hang-timeout, --engine-wait, --slots, --context and --batch cannot be negative")
	}
	_, err := c.serverRoot()
	return err
}

// workerConfig returns the part of the configuration that comes straight from the flags.
func (c *workerCommand) workerConfig(a app) workers.Config {
	config := workers.Config{
		Role:            c.Role,
		Elastic:         c.Roles == route.Elastic,
		ID:              c.ID,
		Model:           c.servedName(),
		NATS:            c.NATS,
		DrainLimit:      c.DrainTimeout,
		HangLimit:       c.HangTimeout,
		Hung:            exit,
		Restarts:        c.Restarts,
		LastError:       c.LastError,
		Chunk:           int(c.Chunk),
		Link:            c.KVLink,
		Speculate:       c.Speculate != "off",
		Quantized:       c.KVWire == "q8_0",
		CalibrationTime: workers.DefaultCalibrationTime,
		Log:             a.logger(slog.LevelInfo),
		Cache: workers.Cache{
			Bytes:       int64(c.KVStore),
			HostShare:   c.HostShare,
			RetainShare: c.KVRetainShare,
			DiskBytes:   int64(c.KVDisk),
			DiskDir:     cmp.Or(c.KVDiskDir, a.cacheDir),
		},
	}
	if len(c.Cores) > 0 {
		config.Cores = "CPU " + c.Cores.String()
	}
	if c.simulated() {
		config.Link *= kvtransfer.Rate(c.SimSpeed)
	}
	return config
}

// serveExternal runs a worker in front of a vLLM or SGLang server, and runs that server too if its command is given.
func (c *workerCommand) serveExternal(ctx context.Context, config workers.Config) error {
	root, err := c.serverRoot()
	if err != nil {
		return err
	}
	// Other machines cannot use a loopback URL, so they reach a server on this machine at the worker's advertised host.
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
	// Without --model-name, the worker takes the name from the server.
	config.Model = c.ModelName
	// A hung server blocks no call in this process, so the worker can shut down in order and need not exit at once.
	config.Hung = nil
	ctx, stopServer := c.startServer(ctx)
	err = workers.ServeExternal(ctx, workers.External{
		Engine:      c.Engine,
		URL:         root,
		Key:         c.EngineKey,
		Host:        host,
		StartLimit:  c.EngineWait,
		Slots:       c.Slots,
		KVTokens:    c.Context,
		BatchTokens: c.Batch,
	}, config)
	return cmp.Or(stopServer(), err)
}

// serveInProcess runs a worker on llama.cpp or sim.
func (c *workerCommand) serveInProcess(ctx context.Context, a app, config workers.Config) error {
	if c.Supervised {
		ctx = supervisor.WhileParentLives(ctx)
	} else if err := c.prepareEngine(ctx, a); err != nil {
		return err
	}
	flush, err := c.observe(ctx, &config)
	if err != nil {
		return err
	}
	defer flush()
	loader := &engineLoader{workerCommand: c, ctx: ctx, app: a}
	defer loader.close()
	if c.Role == roles.Prefill {
		c.DraftModel = ""
	} else if c.DraftModel != "" {
		config.OpenDraft = loader.loadDraft
	}
	return workers.Serve(ctx, loader.load, config)
}

// servePair runs this decode worker and its partner on one copy of the weights. Only `up` and `demo` start such a pair.
func (c *workerCommand) servePair(ctx context.Context, a app, decode workers.Config) error {
	if c.Supervised {
		ctx = supervisor.WhileParentLives(ctx)
	} else if err := c.prepareEngine(ctx, a); err != nil {
		return err
	}
	partner, err := parseArgs[workerCommand](c.PartnerArg)
	if err != nil {
		return fmt.Errorf("the prefill worker's arguments: %w", err)
	}
	// The secret came in the environment, which parseArgs does not read.
	partner.credentialFlags = c.credentialFlags
	prefill, err := partner.configure(a)
	if err != nil {
		return err
	}
	flushPrefill, err := partner.observe(ctx, &prefill)
	if err != nil {
		return err
	}
	defer flushPrefill()
	flushDecode, err := c.observe(ctx, &decode)
	if err != nil {
		return err
	}
	defer flushDecode()

	loader := &engineLoader{workerCommand: c, ctx: ctx, app: a}
	defer loader.close()
	if c.DraftModel != "" {
		decode.OpenDraft = loader.loadDraft
	}
	return workers.ServePair(ctx, func() (engine.Pauser, engine.Engine, error) { return loader.loadPair(&partner) }, prefill, decode)
}

// prepareEngine does for a standalone worker what `up` does for its own: it finds the library, and hides the GPUs not in --gpus.
func (c *workerCommand) prepareEngine(ctx context.Context, a app) error {
	build, err := c.fetchLibrary(ctx, a)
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

// observe gives the worker its metrics port, the GPUs to watch, and its tracer. flush sends the last spans.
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

// advertisedAddress returns the host and port at which others reach the worker. --advertise may give a host, or both.
func advertisedAddress(given string, listening net.Addr) (string, error) {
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
