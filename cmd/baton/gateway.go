package main

import (
	"cmp"
	"context"
	"log/slog"
	"sync"

	"github.com/baton/baton/gateway"
	"github.com/baton/baton/services/cluster/bus"
)

type gatewayCommand struct {
	gatewayFlags
	NATS       string `name:"nats" help:"URL of your own NATS server, or several with commas, in place of the embedded one." placeholder:"URL"`
	NATSListen string `name:"nats-listen" help:"Address of the embedded NATS server." default:"127.0.0.1:4222"`
	brokerFlags
	credentialFlags
	natsFlags
}

func (c *gatewayCommand) Run(ctx context.Context, a app) error {
	log := a.logger(slog.LevelInfo)
	reloader := newKeyReloader(c.keyFlags, log)
	config, err := c.gatewayConfig(log)
	if err != nil {
		return err
	}
	config.Members, err = c.loadOrCreateCredentials(c.natsFlags)
	if err != nil {
		return err
	}
	join := joinHint{nats: c.NATS, credentials: c.credentialFlags, advertised: c.NATSAdvertise != "", args: argsOf(c.natsFlags)}
	config.NATS = c.NATS
	if c.NATS == "" {
		var broker *bus.Broker
		broker, join.nats, err = c.startBroker(c.NATSListen, c.exposureFlags, config.Members)
		if err != nil {
			return err
		}
		defer broker.Close()
		config.Broker = broker
		log.Info("workers can join", "nats", cmp.Or(join.nats, broker.URL()))
	}
	join.print()
	defer a.observeGateway(ctx, &config)()
	log.Info("serving", "http", config.HTTP.Addr(), "grpc", config.GRPC.Addr())
	g := gateway.New(config)
	var reloading sync.WaitGroup
	defer reloading.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	reloading.Go(func() { reloader.run(ctx, g) })
	return g.Serve(ctx)
}
