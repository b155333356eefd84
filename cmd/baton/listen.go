package main

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strings"
	"time"

	"github.com/baton/baton/services/cluster/auth"

	"github.com/baton/baton/gateway"
	"github.com/baton/baton/services/policy/route"
)

// frontFlags set up a gateway's public side.
type frontFlags struct {
	HTTP             string          `name:"http" help:"Address for OpenAI and REST requests." default:"127.0.0.1:8000"`
	GRPC             string          `name:"grpc" help:"Address for gRPC requests." default:"127.0.0.1:9000"`
	Split            route.Split     `help:"When prompts go to a prefill worker: auto, always or never." enum:"auto,always,never" default:"auto"`
	Router           route.Router    `help:"How workers are chosen: by predicted cost, or round-robin as a baseline." enum:"cost,round-robin" default:"cost"`
	PrefixCache      gateway.Sharing `help:"Who shares cached prefixes: each tenant, shared by all, or off." enum:"tenant,shared,off" default:"tenant"`
	StallTimeout     *time.Duration  `help:"Longest wait for a request's next token (default: 30m, or 4 times the predicted wait if that is longer)." placeholder:"DURATION"`
	ColdStartTimeout time.Duration   `help:"Longest wait of a request for its model to load." default:"1m"`
	KeepAlive        time.Duration   `help:"Longest silence of a stream before a keep-alive; 0 sends none." default:"15s"`
	CORSOrigin       []string        `name:"cors-origin" help:"Web origin whose pages may call the gateway, or *." placeholder:"ORIGIN"`
	Telemetry        string          `help:"off leaves out requests' metrics, log lines and traces, and the console's history." enum:"on,off" default:"on"`
	Migrations       int             `help:"Decode workers that may fail under one stream before it ends with an error; 0 resumes none." default:"3"`
	TLSCert          string          `name:"tls-cert" help:"Certificate in PEM, for TLS on --http and --grpc." placeholder:"FILE"`
	TLSKey           string          `name:"tls-key" help:"That certificate's key." placeholder:"FILE"`
	drainFlags
	keyFlags
	routeFlags
	classFlags
	exposureFlags
}

type drainFlags struct {
	DrainTimeout time.Duration `help:"How long work may go on after SIGTERM or Ctrl-C." default:"20s"`
}

type exposureFlags struct {
	Insecure bool `help:"Allow listening beyond this machine without credentials."`
}

// allow refuses an address that other machines can reach, unless it is guarded or the user insists.
func (f exposureFlags) allow(flag, address string, guarded bool, remedy string) error {
	resolved, err := net.ResolveTCPAddr("tcp", address)
	switch {
	case err != nil:
		return fmt.Errorf("%s must be a host and a port, such as 127.0.0.1:8000: %w", flag, err)
	case !resolved.IP.IsLoopback() && !guarded && !f.Insecure:
		return fmt.Errorf("%s %s would let anyone on the network in; %s", flag, address, remedy)
	}
	return nil
}

const (
	publicRemedy  = "set --api-key or --api-key-file, or pass --insecure"
	metricsRemedy = "metrics have no authentication, so pass --insecure only on a network you trust"
	clusterRemedy = "set --cluster-secret-file, or pass --insecure on a network you trust"
)

func listen(flag, address string) (net.Listener, error) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("%w; choose another %s", err, flag)
	}
	return listener, nil
}

// gatewayConfig opens the public ports, so that one in use is known before any download.
func (f frontFlags) gatewayConfig(log *slog.Logger) (c gateway.Config, err error) {
	if f.StallTimeout != nil && *f.StallTimeout <= 0 {
		return c, errors.New("--stall-timeout must be above 0")
	}
	if f.ColdStartTimeout < 0 || f.KeepAlive < 0 || f.DrainTimeout < 0 || f.Migrations < 0 {
		return c, errors.New("--cold-start-timeout, --keep-alive, --drain-timeout and --migrations cannot be negative")
	}
	c = gateway.Config{Router: f.Router, Split: f.Split, Sharing: f.PrefixCache, ColdStartLimit: f.ColdStartTimeout, KeepAlive: f.KeepAlive, Log: log, Unobserved: f.Telemetry == "off"}
	c.Migrations, c.DrainLimit = f.Migrations, f.DrainTimeout
	if f.StallTimeout != nil {
		c.StallLimit = *f.StallTimeout
	}
	if err := cmp.Or(f.setKeys(&c), f.setAliases(&c), f.setFallbacks(&c), f.setOrigins(&c), f.setClasses(&c)); err != nil {
		return c, err
	}
	err = f.openPorts(&c)
	return c, err
}

func (f frontFlags) openPorts(c *gateway.Config) (err error) {
	guarded := len(c.Keys) > 0
	if err := cmp.Or(f.allow("--http", f.HTTP, guarded, publicRemedy), f.allow("--grpc", f.GRPC, guarded, publicRemedy)); err != nil {
		return err
	}
	secure, err := f.secure()
	if err != nil {
		return err
	}
	c.HTTP, err = listen("--http", f.HTTP)
	if err != nil {
		return err
	}
	c.GRPC, err = listen("--grpc", f.GRPC)
	if err == nil && secure != nil {
		c.HTTP, c.GRPC = tls.NewListener(c.HTTP, secure), tls.NewListener(c.GRPC, secure)
	}
	return err
}

// secure is nil without TLS.
func (f frontFlags) secure() (*tls.Config, error) {
	if f.TLSCert == "" && f.TLSKey == "" {
		return nil, nil
	}
	if f.TLSCert == "" || f.TLSKey == "" {
		return nil, errors.New("--tls-cert and --tls-key go together")
	}
	certificate, err := auth.Certificate(f.TLSCert, f.TLSKey)
	if err != nil {
		return nil, fmt.Errorf("--tls-cert and --tls-key: %w", err)
	}
	return &tls.Config{
		MinVersion: tls.VersionTLS12, NextProtos: []string{"h2", "http/1.1"},
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return certificate() },
	}, nil
}

func (f frontFlags) url(c gateway.Config) string {
	if f.TLSCert != "" {
		return "https://" + c.HTTP.Addr().String()
	}
	return "http://" + c.HTTP.Addr().String()
}

func (f frontFlags) setOrigins(c *gateway.Config) error {
	for _, origin := range f.CORSOrigin {
		origin = strings.TrimSuffix(strings.TrimSpace(origin), "/")
		if scheme, host, _ := strings.Cut(origin, "://"); origin != "*" && (scheme == "" || host == "" || strings.Contains(host, "/")) {
			return fmt.Errorf("--cors-origin takes * or an origin such as https://app.example.com, not %q", origin)
		}
		c.Origins = append(c.Origins, origin)
	}
	return nil
}
