package main

import (
	"context"
	"log/slog"

	"github.com/baton/baton/gateway"
	"github.com/baton/baton/services/bus"
	"github.com/baton/baton/services/telemetry"
)

type gatewayCommand struct {
	frontFlags
	NATS       string `name:"nats" help:"URL of your own NATS server, in place of the embedded one." placeholder:"URL"`
	NATSListen string `name:"nats-listen" help:"Address of the embedded NATS server." default:"127.0.0.1:4222"`
}

func (c *gatewayCommand) Run(ctx context.Context, a app) error {
	log := a.logger(slog.LevelInfo)
	config, err := c.gatewayConfig(log)
	if err != nil {
		return err
	}
	if config.NATS = c.NATS; c.NATS == "" {
		if err := c.allow("--nats-listen", c.NATSListen, false, clusterRemedy); err != nil {
			return err
		}
		broker, err := bus.StartBroker(c.NATSListen)
		if err != nil {
			return err
		}
		defer broker.Close()
		config.NATS = broker.URL()
		log.Info("workers can join", "nats", broker.URL())
	}
	defer a.observe(ctx, &config)()
	log.Info("serving", "http", config.HTTP.Addr(), "grpc", config.GRPC.Addr())
	return gateway.New(config).Serve(ctx)
}

// observe gives a gateway its request log and its tracer. flush sends the last spans.
func (a app) observe(ctx context.Context, c *gateway.Config) (flush func()) {
	c.RequestLog = a.logger(slog.LevelInfo)
	c.Tracer, flush = telemetry.OpenTracer(ctx, "baton-gateway", "", c.Log)
	return flush
}
