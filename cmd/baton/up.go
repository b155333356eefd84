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

	"github.com/baton/baton/cmd/baton/internal/cluster"
	"github.com/baton/baton/cmd/baton/internal/localup"
	"github.com/baton/baton/gateway"
	"github.com/baton/baton/services/cluster/auth"
	"github.com/baton/baton/services/cluster/bus"
	"github.com/baton/baton/services/host/supervisor"
	"github.com/baton/baton/services/policy/route"
)

const maxLocalWorkers = 64

type upCommand struct {
	Prefill    int      `help:"Prefill workers; 0 is colocated serving." default:"1"`
	Decode     int      `help:"Decode workers." default:"1"`
	ExtraModel []string `help:"Another model to serve, with as many workers of its own." placeholder:"MODEL"`
	NATSListen string   `name:"nats-listen" help:"@nats-listen" placeholder:"ADDRESS"`
	gatewayFlags
	brokerFlags
	credentialFlags
	fleetFlags
	// Supervised is set by `compare`, and makes `up` end when its parent does.
	Supervised bool `hidden:""`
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
	reloader := newKeyReloader(c.keyFlags, a.logger(slog.LevelInfo))
	config, err := c.gatewayConfig(a.logger(slog.LevelWarn))
	if err != nil {
		return err
	}
	defer a.observeGateway(ctx, &config)()
	fleet := c.fleet()
	fleet.attend = reloader.run
	broker, join, err := c.startCluster(&config, fleet)
	if err != nil {
		return err
	}
	defer broker.Close()
	withdraw, err := localup.Announce(a.cacheDir, localup.Cluster{NATS: broker.URL(), Secret: c.ClusterSecret, Args: c.localJoinArgs()})
	if err != nil {
		config.Log.Warn("a worker on this machine will need --nats and the cluster's credentials", "error", err)
	} else {
		defer withdraw()
	}
	return fleet.serve(ctx, a, config, func(ctx context.Context) error {
		fmt.Printf("Ready: OpenAI at %[1]s/v1, REST at %[1]s/baton/v1, gRPC at %[2]s\n", c.url(config), config.GRPC.Addr())
		a.display.Say("The console is at " + c.url(config) + "/")
		join.print()
		<-ctx.Done()
		return nil
	})
}

// localJoinArgs returns the arguments with which a worker on this machine serves the first model, from any folder.
func (c *upCommand) localJoinArgs() []string {
	engine := c.engineFlags
	engine.ModelName = engine.servedName()
	credentials := c.certificates()
	paths := []*string{
		&engine.Model, &engine.ChatTemplate, &engine.SimProfile, &engine.LlamaLib,
		&credentials.ClusterCert, &credentials.ClusterKey, &credentials.ClusterCA,
	}
	for _, path := range paths {
		absolute, err := filepath.Abs(*path)
		if _, missing := os.Stat(*path); err == nil && missing == nil {
			*path = absolute
		}
	}
	return slices.Concat(engine.joinArgs(), argsOfNamed(engine, "llama-lib"), argsOf(credentials))
}

func (c *upCommand) fleet() *localFleet {
	fleet := &localFleet{
		fleetFlags:     c.fleetFlags,
		models:         []engineFlags{c.engineFlags},
		prefillWorkers: c.Prefill,
		decodeWorkers:  c.Decode,
		template:       defaults[workerCommand](),
	}
	fleet.template.drainFlags = c.drainFlags
	if !c.Roles.Lends(c.Router, c.Split) {
		fleet.template.Roles = route.Fixed
	}
	fleet.template.credentialFlags = c.certificates()
	for _, model := range c.ExtraModel {
		// The name, the chat template and the draft model belong to the first model alone.
		extra := c.engineFlags
		extra.Model = model
		extra.ModelName = ""
		extra.ChatTemplate = ""
		extra.DraftModel = ""
		if c.simulated() {
			extra.SimProfile = model
			extra.ModelName = filepath.Base(model)
		}
		fleet.models = append(fleet.models, extra)
	}
	return fleet
}

// startCluster starts the broker, and tells the gateway and the fleet how to join it. Without credentials it generates a secret.
func (c *upCommand) startCluster(config *gateway.Config, fleet *localFleet) (_ *bus.Broker, _ joinHint, err error) {
	join := joinHint{generatedSecret: c.noCredentials(), advertised: c.NATSAdvertise != "", args: c.joinArgs()}
	if join.generatedSecret {
		c.ClusterSecret = auth.NewSecret()
	}
	config.Members, err = c.loadOrCreateCredentials(natsFlags{})
	if err != nil {
		return nil, join, err
	}
	broker, publicURL, err := c.startBroker(cmp.Or(c.NATSListen, cluster.FreePort), c.exposureFlags, config.Members)
	if err != nil {
		return nil, join, err
	}
	join.nats = publicURL
	join.credentials = c.credentialFlags
	config.Broker = broker
	fleet.template.NATS = broker.URL()
	fleet.secret = c.ClusterSecret
	// If workers on other machines can join, they must be able to pull KV from the local workers, so those listen beyond loopback too.
	if ip := broker.Address().IP; !ip.IsLoopback() {
		public, err := parseNATS(publicURL)
		if err != nil {
			broker.Close()
			return nil, join, fmt.Errorf("--nats-advertise %q is no address", c.NATSAdvertise)
		}
		fleet.template.Listen = net.JoinHostPort(ip.String(), "0")
		fleet.template.Advertise = cmp.Or(public.Hostname(), "127.0.0.1")
	}
	return broker, join, nil
}
