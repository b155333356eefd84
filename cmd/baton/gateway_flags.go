package main

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/baton/baton/cmd/baton/internal/settings"
	"github.com/baton/baton/gateway"
	"github.com/baton/baton/services/cluster/auth"
	"github.com/baton/baton/services/policy/route"
)

// gatewayFlags set up a gateway. `up` and `gateway` share them.
type gatewayFlags struct {
	HTTP             string          `name:"http" help:"Address for OpenAI and REST requests." default:"127.0.0.1:8000"`
	GRPC             string          `name:"grpc" help:"Address for gRPC requests." default:"127.0.0.1:9000"`
	Split            route.Split     `help:"@split" enum:"auto,always,never" default:"auto"`
	Router           route.Router    `help:"@router" enum:"cost,round-robin" default:"cost"`
	PrefixCache      gateway.Sharing `help:"@prefix-cache" enum:"tenant,shared,off" default:"tenant"`
	ModelSampling    bool            `help:"Take the sampling parameters that a request leaves out from the model's GGUF file."`
	PrefillNextTurn  bool            `help:"Prefill a chat's next turn where its template rewrites the reply." default:"true" negatable:""`
	StallTimeout     *time.Duration  `help:"@stall-timeout" placeholder:"DURATION"`
	ColdStartTimeout time.Duration   `help:"Longest wait of a request for its model to load." default:"1m"`
	KeepAlive        time.Duration   `help:"Longest silence of a stream before a keep-alive; 0 sends none." default:"15s"`
	CORSOrigin       []string        `name:"cors-origin" help:"Web origin whose pages may call the gateway, or *." placeholder:"ORIGIN"`
	Telemetry        string          `help:"@telemetry" enum:"on,off" default:"on"`
	Migrations       int             `help:"@migrations" default:"3"`
	RequestMemory    settings.Bytes  `help:"@request-memory" placeholder:"SIZE"`
	TLSCert          string          `name:"tls-cert" help:"Certificate in PEM, for TLS on --http and --grpc." placeholder:"FILE"`
	TLSKey           string          `name:"tls-key" help:"That certificate's key." placeholder:"FILE"`
	rolesFlag
	drainFlags
	keyFlags
	routeFlags
	classFlags
	exposureFlags
}

// gatewayConfig also opens the public ports, so that a port in use is reported before any download begins.
func (f gatewayFlags) gatewayConfig(log *slog.Logger) (c gateway.Config, err error) {
	if f.StallTimeout != nil && *f.StallTimeout <= 0 {
		return c, errors.New("--stall-timeout must be above 0")
	}
	if f.ColdStartTimeout < 0 || f.KeepAlive < 0 || f.DrainTimeout < 0 || f.Migrations < 0 {
		return c, errors.New("--cold-start-timeout, --keep-alive, --drain-timeout and --migrations cannot be negative")
	}
	c = gateway.Config{
		Router:          f.Router,
		Split:           f.Split,
		Roles:           f.Roles,
		Sharing:         f.PrefixCache,
		ModelSampling:   f.ModelSampling,
		ColdStartLimit:  f.ColdStartTimeout,
		KeepAlive:       f.KeepAlive,
		Log:             log,
		Unobserved:      f.Telemetry == "off",
		Migrations:      f.Migrations,
		DrainLimit:      f.DrainTimeout,
		PrefillNextTurn: f.PrefillNextTurn,
		RequestMemory:   int64(f.RequestMemory),
	}
	if f.StallTimeout != nil {
		c.StallLimit = *f.StallTimeout
	}
	if err := cmp.Or(f.setKeys(&c), f.setAliases(&c), f.setFallbacks(&c), f.setOrigins(&c), f.setClasses(&c)); err != nil {
		return c, err
	}
	err = f.openPorts(&c)
	return c, err
}

func (f gatewayFlags) openPorts(c *gateway.Config) (err error) {
	guarded := len(c.Keys) > 0
	if err := cmp.Or(f.allow("--http", f.HTTP, guarded, publicRemedy), f.allow("--grpc", f.GRPC, guarded, publicRemedy)); err != nil {
		return err
	}
	tlsConfig, err := f.tlsConfig()
	if err != nil {
		return err
	}
	c.HTTP, err = listen("--http", f.HTTP)
	if err != nil {
		return err
	}
	c.GRPC, err = listen("--grpc", f.GRPC)
	if err == nil && tlsConfig != nil {
		c.HTTP = tls.NewListener(c.HTTP, tlsConfig)
		c.GRPC = tls.NewListener(c.GRPC, tlsConfig)
	}
	return err
}

// tlsConfig returns nil if the public ports take no TLS.
func (f gatewayFlags) tlsConfig() (*tls.Config, error) {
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

func (f gatewayFlags) url(c gateway.Config) string {
	if f.TLSCert != "" {
		return "https://" + c.HTTP.Addr().String()
	}
	return "http://" + c.HTTP.Addr().String()
}

func (f gatewayFlags) setOrigins(c *gateway.Config) error {
	for _, origin := range f.CORSOrigin {
		origin = strings.TrimSuffix(strings.TrimSpace(origin), "/")
		scheme, host, _ := strings.Cut(origin, "://")
		isOrigin := scheme != "" && host != "" && !strings.Contains(host, "/")
		if origin != "*" && !isOrigin {
			return fmt.Errorf("--cors-origin takes * or an origin such as https://app.example.com, not %q", origin)
		}
		c.Origins = append(c.Origins, origin)
	}
	return nil
}

type drainFlags struct {
	DrainTimeout time.Duration `help:"How long work may go on after SIGTERM or Ctrl-C." default:"20s"`
}

// rolesFlag is for a gateway, which lends workers to the other role, and for a worker, which has to be ready for that.
type rolesFlag struct {
	Roles route.Roles `help:"@roles" enum:"elastic,fixed" default:"elastic"`
}
