package openaiclient

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"

	"google.golang.org/protobuf/encoding/protojson"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// protoJSON ignores unknown fields, so that a newer gateway's messages can be read.
var protoJSON = protojson.UnmarshalOptions{DiscardUnknown: true}

// Models returns the names of the server's models, and whether the server is Baton.
func (c *Client) Models(ctx context.Context) (names []string, isBaton bool, err error) {
	reply, err := c.Fetch(ctx, Call{Route: "models"})
	if err != nil {
		return nil, false, err
	}
	var list struct {
		Data []struct {
			ID      string
			OwnedBy string `json:"owned_by"`
		}
	}
	if err := json.Unmarshal(reply, &list); err != nil {
		return nil, false, fmt.Errorf("read the list of models: %w; check --url, or set --model", err)
	}
	for _, model := range list.Data {
		names = append(names, model.ID)
		isBaton = isBaton || model.OwnedBy == "baton"
	}
	return names, isBaton, nil
}

// Only returns the name of a server's only model. With several models or none, its error tells the user to choose.
func Only(names []string) (string, error) {
	if len(names) != 1 {
		return "", fmt.Errorf("set --model; the endpoint lists %d: %s", len(names), strings.Join(names, ", "))
	}
	return names[0], nil
}

// Workers lists the workers of a Baton gateway. No other server has this route.
func (c *Client) Workers(ctx context.Context) ([]*batonv1.Worker, error) {
	reply, err := c.Fetch(ctx, Call{Route: "../baton/v1/workers"})
	if err != nil {
		return nil, err
	}
	list := new(batonv1.ListWorkersResponse)
	err = protoJSON.Unmarshal(reply, list)
	return list.GetWorkers(), err
}
