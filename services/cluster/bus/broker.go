package bus

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/baton/baton/services/cluster/auth"
)

const brokerStartTimeout = 10 * time.Second

// Broker is a NATS server embedded in this process, so that a cluster needs no separate one.
type Broker struct {
	server  *server.Server
	address *net.TCPAddr
}

// StartBroker starts a NATS server on address, where port 0 picks a free port.
// If the cluster authenticates its members, only they can connect.
func StartBroker(address string, members *auth.Cluster) (*Broker, error) {
	// The NATS server reports a port in use only by never becoming ready, so try the port first to fail fast.
	probe, err := net.Listen("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("start NATS: %w; choose another --nats-listen", err)
	}
	resolved, err := net.ResolveTCPAddr("tcp", address)
	err = errors.Join(err, probe.Close())
	if err != nil {
		return nil, fmt.Errorf("start NATS: %w", err)
	}
	options := &server.Options{Port: resolved.Port, NoSigs: true, NoLog: true}
	if members.Authenticated() {
		options.TLSConfig = members.TLS()
		options.TLSVerify = true
		options.TLSTimeout = brokerStartTimeout.Seconds()
	}
	if resolved.IP != nil {
		options.Host = resolved.IP.String()
	}
	if options.Port == 0 {
		options.Port = server.RANDOM_PORT
	}
	s, err := server.NewServer(options)
	if err != nil {
		return nil, fmt.Errorf("start NATS: %w", err)
	}
	s.Start()
	if !s.ReadyForConnections(brokerStartTimeout) {
		s.Shutdown()
		return nil, fmt.Errorf("NATS did not start on %s; choose another --nats-listen", address)
	}
	listening, _ := s.Addr().(*net.TCPAddr)
	return &Broker{s, listening}, nil
}

// Address returns the address that the broker listens on.
func (b *Broker) Address() *net.TCPAddr { return b.address }

// URL returns the URL by which clients on this machine reach the broker.
func (b *Broker) URL() string {
	local := *b.address
	if local.IP.IsUnspecified() {
		local.IP = net.IPv4(127, 0, 0, 1)
	}
	return "nats://" + local.String()
}

// Connect is the package's Connect for a client in the broker's own process. Its messages pass no socket and need no TLS.
func (b *Broker) Connect(name string, members *auth.Cluster, log *slog.Logger) (*Bus, error) {
	return connectOver(b.URL(), name, members, log, nats.InProcessServer(b.server))
}

// Close stops the server and waits until it has shut down.
func (b *Broker) Close() {
	b.server.Shutdown()
	b.server.WaitForShutdown()
}
