package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"time"

	"golang.org/x/term"

	"github.com/baton/baton/cmd/baton/internal/client"
	"github.com/baton/baton/cmd/baton/internal/status"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// clientFlags say which gateway to talk to.
type clientFlags struct {
	GRPC   string `name:"grpc" help:"The gateway's gRPC address." default:"127.0.0.1:9000"`
	APIKey string `name:"api-key" help:"The gateway's key." placeholder:"KEY"`
}

type statusCommand struct {
	clientFlags
	OperatorKey string `help:"The gateway's operator key, which latencies need wherever keys are in use." placeholder:"KEY"`
	JSON        bool   `name:"json" help:"Print JSON."`
	Watch       bool   `help:"Print again every second, until interrupted."`
}

func (c *statusCommand) Run(ctx context.Context) error {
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
		// A watch outlasts a restart of the gateway.
		if text, err = c.read(ctx); err != nil && ctx.Err() == nil {
			fmt.Fprintln(os.Stderr, clearScreen+errorPrefix+err.Error())
			text = ""
		}
	}
}

func (c *statusCommand) read(ctx context.Context) (text string, err error) {
	var fleet *batonv1.FleetStatus
	var activity *batonv1.Activity
	var unseen error
	gateway, err := client.Open(ctx, c.GRPC, cmp.Or(c.OperatorKey, c.APIKey), func(ctx context.Context, gateway *client.Client) (err error) {
		if fleet, err = gateway.GetStatus(ctx, &batonv1.GetStatusRequest{}); err == nil {
			activity, unseen = gateway.GetActivity(ctx, &batonv1.GetActivityRequest{})
		}
		return err
	})
	if err != nil {
		return "", err
	}
	defer gateway.Close()
	if !c.JSON {
		return status.Latency(activity, unseen) + "\n" + status.Text(fleet), nil
	}
	return status.JSON(fleet, activity)
}
