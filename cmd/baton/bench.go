package main

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/alecthomas/kong"

	"github.com/baton/baton/benchmarks/bench"
	"github.com/baton/baton/benchmarks/load"
	"github.com/baton/baton/cmd/baton/internal/client"
	"github.com/baton/baton/services/openaiclient"
)

type benchCommand struct {
	URL string `name:"url" help:"Base URL of an OpenAI endpoint, or grpc://HOST:PORT (default: Baton at --grpc)."`
	clientFlags
	modelChoice
	Lengths   lengthFlags   `embed:"" group:"Workload"`
	Workload  workloadFlags `embed:"" group:"Workload" set:"requests=50"`
	Load      loadFlags     `embed:"" group:"Load"`
	Devices   int           `help:"What goodput is divided by (default: Baton's GPUs, or its workers)." placeholder:"N" group:"Output"`
	Baseline  string        `help:"An earlier result to compare with. A regression makes the exit status 2." placeholder:"FILE" group:"Output"`
	Tolerance float64       `help:"Share by which a figure may be worse than the baseline's." default:"0.05" group:"Output"`
	Out       string        `help:"Folder for result.json, requests.csv, report.html and profile.json." placeholder:"DIR" group:"Output"`
	JSON      bool          `name:"json" help:"Print JSON." group:"Output"`
}

func (c *benchCommand) Run(ctx context.Context, a app, line *kong.Context) error {
	spec, specErr := c.Workload.spec(c.Lengths)
	schedule, scheduleErr := c.Load.schedule()
	if err := cmp.Or(specErr, scheduleErr); err != nil {
		return err
	}
	config := bench.Config{Schedule: schedule, Devices: c.Devices, Baseline: c.Baseline, Tolerance: c.Tolerance, Out: c.Out}
	b, err := bench.New(config, spec)
	if err != nil {
		return err
	}
	target, disconnect, err := c.connect(ctx, a, line)
	if err != nil {
		return err
	}
	defer disconnect()
	result, err := b.Run(ctx, target, a.display)
	if result == nil {
		return err
	}
	return cmp.Or(printResult(result, c.JSON), result.Save(), err)
}

func (c *benchCommand) connect(ctx context.Context, a app, line *kong.Context) (_ *load.Target, disconnect func(), _ error) {
	asking := c.Load.asking(c.name(line))
	// --grpc on the command line beats a URL from the settings.
	if onCommandLine(line, "grpc") && !onCommandLine(line, "url") {
		c.URL = ""
	}
	c.APIKey = keyForURL(a, line, c.APIKey)
	if address, ok := strings.CutPrefix(c.URL, "grpc://"); ok {
		c.GRPC = strings.TrimSuffix(address, "/")
	} else if c.URL != "" {
		base, err := openaiclient.ParseURL(c.URL)
		if err != nil {
			return nil, nil, fmt.Errorf("--url %w, or grpc://HOST:PORT", err)
		}
		target, err := load.OpenAI(ctx, base, c.APIKey, asking)
		return target, func() { target.Close() }, err
	}
	gateway, err := client.Open(ctx, c.target(), client.Ping)
	if err != nil {
		return nil, nil, err
	}
	target, err := load.GRPC(ctx, gateway, c.GRPC, c.APIKey, asking)
	if err != nil {
		gateway.Close()
	}
	return target, gateway.Close, err
}
