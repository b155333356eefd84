package main

import (
	"cmp"
	"context"
	"log/slog"

	"github.com/baton/baton/gateway"
	"github.com/baton/baton/services/cluster/bus"
	"github.com/baton/baton/services/telemetry"
)

type gatewayCommand struct {
	frontFlags
	NATS       string `name:"nats" help:"URL of your own NATS server, or several with commas, in place of the embedded one." placeholder:"URL"`
	NATSListen string `name:"nats-listen" help:"Address of the embedded NATS server." default:"127.0.0.1:4222"`
	brokerFlags
	memberFlags
	natsFlags
}

func (c *gatewayCommand) Run(ctx context.Context, a app) error {
	log := a.logger(slog.LevelInfo)
	config, err := c.gatewayConfig(log)
	if err != nil {
		return err
	}
	config.Members, err = c.open(c.natsFlags, true)
	if err != nil {
		return err
	}
	join := invitation{nats: c.NATS, members: c.memberFlags, advertised: c.NATSAdvertise != ""}
	config.NATS = c.NATS
	if c.NATS == "" {
		var broker *bus.Broker
		broker, join.nats, err = c.startBroker(c.NATSListen, c.exposureFlags, config.Members)
		if err != nil {
			return err
		}
		defer broker.Close()
		config.NATS = broker.URL()
		log.Info("workers can join", "nats", cmp.Or(join.nats, broker.URL()))
	}
	for flag, file := range map[string]string{"--nats-creds=": c.NATSCreds, "--nats-ca=": c.NATSCA} {
		if file != "" {
			join.args = append(join.args, flag+file)
		}
	}
	join.print()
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
