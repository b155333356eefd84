package main

import (
	"cmp"
	"fmt"
	"net"
	"strings"
)

type exposureFlags struct {
	Insecure bool `help:"Allow listening beyond this machine without credentials."`
}

// allow refuses an address that other machines can reach, unless credentials guard it or --insecure is set.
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

// autoHost, as the host in --listen, stands for the address through which this machine reaches NATS.
const autoHost = "auto"

// resolveListen replaces autoHost in an address. It returns any other address unchanged.
func resolveListen(address, nats string) (string, error) {
	host, port, err := net.SplitHostPort(withPort(address, "0"))
	if err != nil || host != autoHost {
		return address, nil
	}
	first, _, _ := strings.Cut(nats, ",")
	broker, err := parseNATS(first)
	if err != nil {
		return "", err
	}
	// Dialling UDP only looks up the route, and sends nothing.
	route, err := net.Dial("udp", net.JoinHostPort(broker.Hostname(), cmp.Or(broker.Port(), "4222")))
	if err != nil {
		return "", fmt.Errorf("--listen auto finds no route to NATS: %w; give an address", err)
	}
	defer func() { _ = route.Close() }()
	host, _, err = net.SplitHostPort(route.LocalAddr().String())
	return net.JoinHostPort(host, port), err
}

// withPort adds a port to an address that has none.
func withPort(address, port string) string {
	if _, _, err := net.SplitHostPort(address); err == nil {
		return address
	}
	return net.JoinHostPort(strings.Trim(address, "[]"), port)
}
