package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/baton/baton/services/host/supervisor"

	"github.com/baton/baton/services/cluster/auth"

	"github.com/baton/baton/cmd/baton/internal/cluster"
	"github.com/baton/baton/cmd/baton/internal/demo"
	"github.com/baton/baton/cmd/baton/internal/settings"
	"github.com/baton/baton/gateway"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/bus"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/host/cores"
	"github.com/baton/baton/services/host/gpu"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/workers/engine/llamacpp"
)

const maxLocalWorkers = 64

// fleetFlags describe the workers of one machine.
type fleetFlags struct {
	engineFlags
	PrefillRole   roleFlags `embed:"" prefix:"prefill-" group:"Prefill workers"`
	DecodeRole    roleFlags `embed:"" prefix:"decode-" group:"Decode workers"`
	PrefillKVType string    `name:"prefill-kv-type" help:"In place of --kv-type." enum:",auto,f16,q8_0" default:"" placeholder:"TYPE" group:"Prefill workers"`
	DecodeKVType  string    `name:"decode-kv-type" help:"In place of --kv-type." enum:",auto,f16,q8_0" default:"" placeholder:"TYPE" group:"Decode workers"`
}

// layout is what to run: so many workers of each role for each model.
type layout struct {
	models            []engineFlags
	prefills, decodes int
	// joinArgs and joinEnv take a worker into the cluster.
	joinArgs, joinEnv []string
}

// serve runs a gateway and workers, and calls use once all are warm.
func (f *fleetFlags) serve(ctx context.Context, a app, config gateway.Config, l layout, use func(context.Context) error) error {
	if _, err := f.check(); err != nil {
		return err
	}
	for _, model := range l.models {
		if slices.Contains(config.Expected, model.name()) {
			return fmt.Errorf("two models are called %s; name the first with --model-name", model.name())
		}
		config.Expected = append(config.Expected, model.name())
	}
	if err := checkTargets(config); err != nil {
		return err
	}
	config.Workers = len(l.models) * (l.prefills + l.decodes)
	plan := func(ctx context.Context) ([]cluster.Worker, error) { return f.plan(ctx, a, l) }
	return cluster.Run(ctx, config, a.log, plan, func(ctx context.Context, warm []*batonv1.Worker) error {
		a.display.Say(cluster.Describe(warm))
		return use(ctx)
	})
}

func (f *fleetFlags) plan(ctx context.Context, a app, l layout) ([]cluster.Worker, error) {
	for i := range l.models {
		if err := l.models[i].fetchModel(ctx, a); err != nil {
			return nil, err
		}
	}
	build, err := f.readyEngine(ctx, a)
	if err != nil {
		return nil, err
	}
	flagsOf := map[string]roleFlags{roles.Prefill: f.PrefillRole, roles.Decode: f.DecodeRole}
	wish := func(role string, count int) cluster.Role {
		return cluster.Role{Name: role, Count: count * len(l.models), Threads: flagsOf[role].Threads, Cores: flagsOf[role].Cores, GPUs: flagsOf[role].GPUs}
	}
	placements, notes := cluster.Place(
		cluster.Machine{Cores: cores.Physical, GPUs: len(build.GPUs), CanPin: cores.CanPin && !f.simulated()},
		wish(roles.Prefill, l.prefills), wish(roles.Decode, l.decodes))
	if f.simulated() {
		notes = []string{"This is a simulation: its text means nothing, and its times come from a profile."}
	}
	if err := gpu.Check(); err != nil {
		notes = append(notes, "Note: "+err.Error()+".")
	}
	kvTypes := map[string]string{roles.Prefill: f.PrefillKVType, roles.Decode: f.DecodeKVType}
	for _, note := range notes {
		a.display.Say(note)
	}

	var workers []cluster.Worker
	for i, p := range placements {
		role, model := flagsOf[p.Role], l.models[i%len(l.models)]
		model.LlamaLib, model.KVType = build.Dir, cmp.Or(kvTypes[p.Role], model.KVType)
		role.Threads, role.Cores, role.GPUs = p.Threads, p.Cores, settings.GPUs(p.GPUs)
		var isolation llamacpp.Isolation
		if !f.simulated() {
			isolation, err = build.Isolate(p.GPUs, os.LookupEnv)
			if err != nil {
				return nil, err
			}
		}
		env := slices.Concat(l.joinEnv, isolation.Env)
		workers = append(workers, cluster.Worker{ID: p.ID, Role: p.Role, Model: model.ModelName, Env: env, Args: slices.Concat(model.args(), role.args(), l.joinArgs, []string{
			"--devices=" + strings.Join(isolation.Devices, ","),
			fmt.Sprintf("--gpu-memory-share=%g", p.GPUShare), fmt.Sprintf("--host-memory-share=%g", 1/float64(len(placements))),
			"--cache-dir=" + a.cacheDir, "--log-level=" + cmp.Or(a.logLevel, "warn"), "--log-format=" + a.logFormat,
		})})
	}
	for _, model := range l.models {
		a.display.Say(fmt.Sprintf("Starting %d prefill and %d decode workers for %s", l.prefills, l.decodes, model.ModelName))
	}
	return workers, nil
}

type upCommand struct {
	Prefill    int      `help:"Prefill workers; 0 is colocated serving." default:"1"`
	Decode     int      `help:"Decode workers." default:"1"`
	ExtraModel []string `help:"Another model to serve, with as many workers of its own." placeholder:"MODEL"`
	NATSListen string   `name:"nats-listen" help:"Address of the NATS server, for workers on other machines (default: a free port on loopback)." placeholder:"ADDRESS"`
	frontFlags
	brokerFlags
	memberFlags
	fleetFlags
	// Set by `compare`, which it must not outlive.
	Supervised bool `hidden:""`
}

// openCluster starts the broker, and says how workers join. Without credentials it makes a secret.
func (c *upCommand) openCluster(config *gateway.Config, l *layout) (_ *bus.Broker, join invitation, err error) {
	join.madeUp = c.ClusterSecret+c.ClusterSecretFile+c.ClusterCert == ""
	if join.madeUp {
		c.ClusterSecret = auth.NewSecret()
	}
	config.Members, err = c.open(natsFlags{}, true)
	if err != nil {
		return nil, join, err
	}
	broker, outside, err := c.startBroker(cmp.Or(c.NATSListen, cluster.FreePort), c.exposureFlags, config.Members)
	if err != nil {
		return nil, join, err
	}
	config.NATS, join.nats, join.members, join.args = broker.URL(), outside, c.memberFlags, c.modelArgs()
	join.advertised = c.NATSAdvertise != ""
	l.joinEnv, l.joinArgs = []string{secretVariable + "=" + c.ClusterSecret}, append(c.fileArgs(), "--drain-timeout="+c.DrainTimeout.String(), "--nats="+broker.URL())
	// Its own workers must be in reach of those that join.
	if at := broker.Address().IP; !at.IsLoopback() {
		reached, err := parseNATS(outside)
		if err != nil {
			broker.Close()
			return nil, join, fmt.Errorf("--nats-advertise %q is no address", c.NATSAdvertise)
		}
		l.joinArgs = append(l.joinArgs, "--listen="+net.JoinHostPort(at.String(), "0"), "--advertise="+cmp.Or(reached.Hostname(), "127.0.0.1"))
	}
	return broker, join, nil
}

// modelArgs have a worker elsewhere serve the same model.
func (f engineFlags) modelArgs() []string {
	args := []string{"--model=" + f.Model}
	if f.simulated() {
		args = []string{"--engine=sim", "--sim-profile=" + f.SimProfile, fmt.Sprintf("--sim-speed=%g", f.SimSpeed), fmt.Sprintf("--sim-token-bytes=%d", f.SimTokenBytes)}
	}
	if f.ModelName != "" {
		args = append(args, "--model-name="+f.ModelName)
	}
	if f.ChatTemplate != "" {
		args = append(args, "--chat-template="+f.ChatTemplate)
	}
	return args
}

func (c *upCommand) Run(ctx context.Context, a app) error {
	switch {
	case c.Prefill < 0 || c.Decode < 1 || c.Prefill > maxLocalWorkers || c.Decode > maxLocalWorkers:
		return fmt.Errorf("--prefill must be 0 to %[1]d, and --decode 1 to %[1]d", maxLocalWorkers)
	case c.Prefill == 0 && c.Split == route.Always:
		return errors.New("--split always needs a prefill worker; raise --prefill")
	}
	if c.Supervised {
		ctx = supervisor.WhileParentLives(ctx)
	}
	config, err := c.gatewayConfig(a.logger(slog.LevelWarn))
	if err != nil {
		return err
	}
	defer a.observe(ctx, &config)()
	l := layout{models: []engineFlags{c.engineFlags}, prefills: c.Prefill, decodes: c.Decode}
	for _, spec := range c.ExtraModel {
		extra := c.engineFlags
		extra.Model, extra.ModelName, extra.ChatTemplate, extra.DraftModel = spec, "", "", ""
		if c.simulated() {
			extra.SimProfile, extra.ModelName = spec, filepath.Base(spec)
		}
		l.models = append(l.models, extra)
	}
	broker, join, err := c.openCluster(&config, &l)
	if err != nil {
		return err
	}
	defer broker.Close()
	return c.serve(ctx, a, config, l, func(ctx context.Context) error {
		fmt.Printf("Ready: OpenAI at %[1]s/v1, REST at %[1]s/baton/v1, gRPC at %[2]s\n", c.url(config), config.GRPC.Addr())
		a.display.Say("The console is at " + c.url(config) + "/")
		join.print()
		<-ctx.Done()
		return nil
	})
}

type demoCommand struct {
	Prompt string `help:"What to ask (default: a question about a short story)." placeholder:"TEXT"`
	fleetFlags
}

func (c *demoCommand) Run(ctx context.Context, a app) error {
	front := frontFlags{HTTP: cluster.FreePort, GRPC: cluster.FreePort}
	config := gateway.Config{Split: route.Always, Log: a.logger(slog.LevelWarn)}
	defer a.observe(ctx, &config)()
	// It prints the record itself.
	config.RequestLog = config.Log
	if err := front.openPorts(&config); err != nil {
		return err
	}
	l := layout{models: []engineFlags{c.engineFlags}, prefills: 1, decodes: 1}
	broker, _, err := new(upCommand).openCluster(&config, &l)
	if err != nil {
		return err
	}
	defer broker.Close()
	return c.serve(ctx, a, config, l, func(ctx context.Context) error {
		return demo.Run(ctx, config.GRPC.Addr().String(), c.Prompt, os.Stdout)
	})
}
