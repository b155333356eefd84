package main

import (
	"context"
	"log/slog"
	"os"

	"github.com/baton/baton/cmd/baton/internal/cluster"
	"github.com/baton/baton/cmd/baton/internal/demo"
	"github.com/baton/baton/gateway"
	"github.com/baton/baton/services/policy/route"
)

type demoCommand struct {
	Prompt string `help:"What to ask (default: a question about a short story)." placeholder:"TEXT"`
	fleetFlags
}

func (c *demoCommand) Run(ctx context.Context, a app) error {
	// The demo is `up` with one worker of each role, on free ports, which does not wait for requests to drain.
	up := upCommand{Prefill: 1, Decode: 1, fleetFlags: c.fleetFlags}
	up.HTTP = cluster.FreePort
	up.GRPC = cluster.FreePort
	config := gateway.Config{Split: route.Always, Log: a.logger(slog.LevelWarn)}
	defer a.observeGateway(ctx, &config)()
	// The demo prints the request's record itself, so by default the request is not logged too.
	config.RequestLog = config.Log
	if err := up.openPorts(&config); err != nil {
		return err
	}
	fleet := up.fleet()
	broker, _, err := up.startCluster(&config, fleet)
	if err != nil {
		return err
	}
	defer broker.Close()
	return fleet.serve(ctx, a, config, func(ctx context.Context) error {
		return demo.Run(ctx, config.GRPC.Addr().String(), c.Prompt, os.Stdout)
	})
}
