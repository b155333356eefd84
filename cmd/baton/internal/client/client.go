// Package client connects the terminal commands to a gateway's gRPC API.
package client

import (
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc/credentials"

	"github.com/baton/baton/services/cluster/auth"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

const connectLimit = 10 * time.Second

// Client is a connection that must be closed.
type Client struct {
	batonv1.InferenceServiceClient
	batonv1.OperatorServiceClient
	conn *grpc.ClientConn
	key  string
}

// Target is a gateway.
type Target struct {
	Address, Key string
	// TLS is implied by CA, a PEM file that takes the place of the system's authorities.
	TLS bool
	CA  string
}

// Open makes a first call, and explains its failure as one of the address or the key.
func Open(ctx context.Context, t Target, first func(context.Context, *Client) error) (*Client, error) {
	address, key, transport := t.Address, t.Key, insecure.NewCredentials()
	if t.TLS || t.CA != "" {
		roots, err := auth.Roots(t.CA)
		if err != nil {
			return nil, fmt.Errorf("--tls-ca: %w", err)
		}
		transport = credentials.NewClientTLSFromCert(roots, "")
	}
	conn, err := grpc.NewClient(address, grpc.WithTransportCredentials(transport), grpc.WithNoProxy(),
		// With windows that grow, gRPC answers each token with a ping.
		grpc.WithStaticStreamWindowSize(1<<20), grpc.WithStaticConnWindowSize(16<<20))
	if err != nil {
		return nil, fmt.Errorf("--grpc %s: %w", address, err)
	}
	c := &Client{InferenceServiceClient: batonv1.NewInferenceServiceClient(conn), OperatorServiceClient: batonv1.NewOperatorServiceClient(conn), conn: conn, key: key}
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
	return nil, fmt.Errorf("no gateway answers at %s (%s); start `baton up`, or check --grpc and --tls", address, status.Convert(err).Message())
}

// Close ends the connection.
func (c *Client) Close() { _ = c.conn.Close() }

// WithKey returns a context for calls.
func (c *Client) WithKey(ctx context.Context) context.Context {
	return metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+c.key)
}
