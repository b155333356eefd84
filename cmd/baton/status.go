package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/term"
	grpcstatus "google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/baton/baton/cmd/baton/internal/client"
	"github.com/baton/baton/cmd/baton/internal/status"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/term/plaintext"
)

type statusCommand struct {
	clientFlags
	OperatorKey string `help:"The gateway's operator key, which latencies, usage and --check need wherever keys are in use." placeholder:"KEY"`
	JSON        bool   `name:"json" help:"Print JSON."`
	Watch       bool   `help:"Print again every second, until interrupted." xor:"mode"`
	Check       bool   `help:"Try every link and a hand-off through every pair of workers." xor:"mode"`
}

func (c *statusCommand) Run(ctx context.Context) error {
	c.APIKey = cmp.Or(c.OperatorKey, c.APIKey)
	if c.Check {
		return c.check(ctx)
	}
	text, err := c.read(ctx)
	if err != nil {
		return err
	}
	clearScreen := ""
	if c.Watch && !c.JSON && term.IsTerminal(int(os.Stdout.Fd())) {
		clearScreen = "\x1b[H\x1b[J"
	}
	for {
		if _, err := fmt.Print(clearScreen + text); err != nil || !c.Watch {
			return err
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(time.Second):
		}
		// An error does not end the watch, so that the watch outlasts a restart of the gateway.
		text, err = c.read(ctx)
		if err != nil && ctx.Err() == nil {
			fmt.Fprintln(os.Stderr, clearScreen+errorPrefix+err.Error())
			text = ""
		}
	}
}

func (c *statusCommand) read(ctx context.Context) (text string, err error) {
	var fleet *batonv1.FleetStatus
	var activity *batonv1.Activity
	var activityErr error
	var usage *batonv1.UsageReport
	gateway, err := client.Open(ctx, c.target(), func(ctx context.Context, gateway *client.Client) (err error) {
		fleet, err = gateway.GetStatus(ctx, &batonv1.GetStatusRequest{})
		if err == nil {
			activity, activityErr = gateway.GetActivity(ctx, &batonv1.GetActivityRequest{})
			// This fails without an operator key, as the activity's error then says, and on a gateway of the last release.
			usage, _ = gateway.GetUsage(ctx, &batonv1.GetUsageRequest{})
		}
		return err
	})
	if err != nil {
		return "", err
	}
	defer gateway.Close()
	if !c.JSON {
		return status.Latency(activity, activityErr) + "\n" + status.Usage(usage) + status.Text(fleet), nil
	}
	return status.JSON(fleet, activity, usage)
}

func (c *statusCommand) check(ctx context.Context) error {
	gateway, err := client.Open(ctx, c.target(), client.Ping)
	if err != nil {
		return err
	}
	defer gateway.Close()
	checks, err := gateway.CheckLinks(gateway.WithKey(ctx), &batonv1.CheckLinksRequest{})
	var failed []string
	for tried := 0; err == nil; tried++ {
		var link *batonv1.LinkCheck
		link, err = checks.Recv()
		switch {
		case errors.Is(err, io.EOF) && tried == 0:
			return errors.New("no worker is warm, so there is no link to try")
		case errors.Is(err, io.EOF) && len(failed) > 0:
			const remedy = "if a worker was not reached, check its --listen and --advertise, and any firewall"
			return fmt.Errorf("links to %s failed; %s", plaintext.Printable(strings.Join(failed, ", ")), remedy)
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
		case c.JSON:
			_, err = fmt.Println(protojson.MarshalOptions{UseProtoNames: true, EmitDefaultValues: true}.Format(link))
		default:
			_, err = fmt.Print(status.Link(link))
		}
		if link.GetError() != "" && !slices.Contains(failed, link.GetAddress()) {
			failed = append(failed, link.GetAddress())
		}
	}
	return errors.New(grpcstatus.Convert(err).Message())
}
