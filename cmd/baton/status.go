package main

import (
	"context"
	"fmt"

	"google.golang.org/protobuf/encoding/protojson"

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
	JSON bool `name:"json" help:"Print JSON."`
}

func (c *statusCommand) Run(ctx context.Context) error {
	var fleet *batonv1.FleetStatus
	gateway, err := client.Open(ctx, c.GRPC, c.APIKey, func(ctx context.Context, gateway *client.Client) (err error) {
		fleet, err = gateway.GetStatus(ctx, &batonv1.GetStatusRequest{})
		return err
	})
	if err != nil {
		return err
	}
	defer gateway.Close()
	text := status.Text(fleet)
	if c.JSON {
		data, err := protojson.MarshalOptions{UseProtoNames: true, EmitDefaultValues: true}.Marshal(fleet)
		if err != nil {
			return err
		}
		text = string(data) + "\n"
	}
	_, err = fmt.Print(text)
	return err
}
