package main

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/baton/baton/cmd/baton/internal/localup"
)

// gatewayNATS is where `baton gateway` runs NATS by default.
const gatewayNATS = "127.0.0.1:4222"

// joinLocalUp gives a worker without credentials the address, the secret and the model of a `baton up` on this machine: the one that
// --nats names, or else the only one, unless a gateway is at the default address. The worker's own flags win over that model's.
func joinLocalUp(ctx context.Context, a app, c *workerCommand) error {
	clusters := localup.Running(a.cacheDir)
	if c.NATS != "" {
		wanted := strings.TrimPrefix(strings.Replace(c.NATS, "localhost", "127.0.0.1", 1), "nats://")
		clusters = slices.DeleteFunc(clusters, func(up localup.Cluster) bool { return up.NATS != "nats://"+wanted })
	} else if i := slices.IndexFunc(clusters, func(up localup.Cluster) bool { return up.NATS == "nats://"+gatewayNATS }); i >= 0 {
		clusters = clusters[i : i+1]
	} else if len(clusters) > 0 && isListening(ctx, gatewayNATS) {
		clusters = nil
	}
	c.NATS = cmp.Or(c.NATS, "nats://"+gatewayNATS)
	if len(clusters) == 0 || !c.noCredentials() || c.Supervised {
		return nil
	}
	if len(clusters) > 1 {
		var urls []string
		for _, up := range clusters {
			urls = append(urls, up.NATS)
		}
		return fmt.Errorf("`baton up` runs %d times on this machine; choose one with --nats: %s", len(urls), strings.Join(urls, " or "))
	}

	type flags struct {
		engineFlags
		credentialFlags
	}
	up := clusters[0]
	shared, err := parseArgs[flags](up.Args)
	if err != nil {
		return fmt.Errorf("read the settings of `baton up`: %w; run the same release as it does", err)
	}
	c.NATS = up.NATS
	c.credentialFlags = shared.credentialFlags
	c.ClusterSecret = up.Secret
	standard := defaults[engineFlags]()
	namesModel := c.Model != standard.Model || c.Engine != standard.Engine && c.Engine != shared.Engine
	if c.SimProfile != standard.SimProfile {
		// Another profile is another model, on the same engine.
		shared.ModelName = ""
	}
	if !namesModel {
		c.engineFlags, err = parseArgs[engineFlags](slices.Concat(argsOf(shared.engineFlags), argsOf(c.engineFlags)))
	}
	a.display.Say("Joining the `baton up` at " + up.NATS + ", for " + c.servedName())
	return err
}

func isListening(ctx context.Context, address string) bool {
	conn, err := (&net.Dialer{Timeout: time.Second}).DialContext(ctx, "tcp", address)
	if err == nil {
		_ = conn.Close()
	}
	return err == nil
}
