// Package client connects the terminal commands to a gateway's gRPC API.
package client

import (
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/auth"
)

const connectLimit = 10 * time.Second

// Client is a connection to a gateway. It must be closed.
type Client struct {
	batonv1.InferenceServiceClient
	batonv1.OperatorServiceClient
	conn *grpc.ClientConn
	key  string
}

// Target says how to reach a gateway.
type Target struct {
	Address, Key string
	TLS          bool
	// CA is a PEM file of authorities to trust in place of the system's. Setting it implies TLS.
	CA string
}

// Open connects and runs first, a call whose failure it reports as a wrong address or a wrong key.
func Open(ctx context.Context, t Target, first func(context.Context, *Client) error) (*Client, error) {
	transport := insecure.NewCredentials()
	if t.TLS || t.CA != "" {
		roots, err := auth.Roots(t.CA)
		if err != nil {
			return nil, fmt.Errorf("--tls-ca: %w", err)
		}
		transport = credentials.NewClientTLSFromCert(roots, "")
	}
	conn, err := grpc.NewClient(t.Address, grpc.WithTransportCredentials(transport), grpc.WithNoProxy(),
		// The flow-control windows are fixed, because to size dynamic ones gRPC would answer each token with a ping.
		grpc.WithStaticStreamWindowSize(1<<20), grpc.WithStaticConnWindowSize(16<<20))
	if err != nil {
		return nil, fmt.Errorf("--grpc %s: %w", t.Address, err)
	}
	c := &Client{
		InferenceServiceClient: batonv1.NewInferenceServiceClient(conn),
		OperatorServiceClient:  batonv1.NewOperatorServiceClient(conn),
		conn:                   conn,
		key:                    t.Key,
	}
	ctx, cancel := context.WithTimeout(c.WithKey(ctx), connectLimit)
	defer cancel()
	err = first(ctx, c)
	if err == nil {
		return c, nil
	}
	c.Close()
	if status.Code(err) == codes.Unauthenticated {
		return nil, errors.New("the gateway wants another key; set --api-key or BATON_API_KEY")
	}
	reason := status.Convert(err).Message()
	return nil, fmt.Errorf("no gateway answers at %s (%s); start `baton up`, or check --grpc and --tls", t.Address, reason)
}

// Ping is a first call for Open that only checks the address and the key.
func Ping(ctx context.Context, c *Client) error {
	_, err := c.ListModels(ctx, &batonv1.ListModelsRequest{})
	return err
}

// Close ends the connection.
func (c *Client) Close() { _ = c.conn.Close() }

// WithKey returns a context whose calls carry the API key.
func (c *Client) WithKey(ctx context.Context) context.Context {
	return metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+c.key)
}
