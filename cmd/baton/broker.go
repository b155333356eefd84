package main

import (
	"errors"
	"net"
	"net/url"
	"strconv"
	"strings"

	"github.com/baton/baton/services/cluster/auth"
	"github.com/baton/baton/services/cluster/bus"
)

// brokerFlags set up the embedded NATS server.
type brokerFlags struct {
	NATSAdvertise string `name:"nats-advertise" help:"@nats-advertise" placeholder:"ADDRESS"`
}

// startBroker also returns the URL at which other machines reach the broker. That URL is empty if they cannot.
func (f brokerFlags) startBroker(address string, exposure exposureFlags, members *auth.Cluster) (*bus.Broker, string, error) {
	if err := exposure.allow("--nats-listen", address, members.Authenticated(), clusterRemedy); err != nil {
		return nil, "", err
	}
	broker, err := bus.StartBroker(address, members)
	if err != nil {
		return nil, "", err
	}
	at := *broker.Address()
	if at.IP.IsUnspecified() {
		at.IP = ownAddress()
	}
	switch {
	case f.NATSAdvertise != "":
		return broker, "nats://" + withPort(f.NATSAdvertise, strconv.Itoa(at.Port)), nil
	case at.IP.IsLoopback():
		return broker, "", nil
	default:
		return broker, "nats://" + at.String(), nil
	}
}

// ownAddress returns this machine's first IPv4 address, or else its first IPv6 address, or else loopback.
func ownAddress() net.IP {
	var found net.IP
	addresses, _ := net.InterfaceAddrs()
	for _, address := range addresses {
		network, ok := address.(*net.IPNet)
		if !ok || !network.IP.IsGlobalUnicast() {
			continue
		}
		if network.IP.To4() != nil {
			return network.IP
		}
		if found == nil {
			found = network.IP
		}
	}
	if found == nil {
		return net.IPv4(127, 0, 0, 1)
	}
	return found
}

// parseNATS parses one of the comma-separated URLs in --nats. Its error does not repeat the URL, which may hold a password.
func parseNATS(address string) (*url.URL, error) {
	address = strings.TrimSpace(address)
	if !strings.Contains(address, "://") {
		address = "nats://" + address
	}
	parsed, err := url.Parse(address)
	if err != nil {
		return nil, errors.New("--nats must be URLs such as nats://host:4222, with any password percent-encoded")
	}
	return parsed, nil
}
