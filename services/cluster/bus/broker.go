package bus

import (
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/baton/baton/services/cluster/auth"

	"github.com/nats-io/nats-server/v2/server"
)

const brokerStartLimit = 10 * time.Second

// Broker is a NATS server in this process.
type Broker struct {
	server  *server.Server
	address *net.TCPAddr
}

// StartBroker listens on address. Port 0 picks a free one. If members are guarded, only they can connect.
func StartBroker(address string, members *auth.Cluster) (*Broker, error) {
	// The server would report a port in use only by never becoming ready.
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
	if members.Guarded() {
		options.TLSConfig, options.TLSVerify, options.TLSTimeout = members.TLS(), true, brokerStartLimit.Seconds()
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
	if !s.ReadyForConnections(brokerStartLimit) {
		s.Shutdown()
		return nil, fmt.Errorf("NATS did not start on %s; choose another --nats-listen", address)
	}
	listening, _ := s.Addr().(*net.TCPAddr)
	return &Broker{s, listening}, nil
}

// Address is where it listens.
func (b *Broker) Address() *net.TCPAddr { return b.address }

// URL is where clients on this machine connect.
func (b *Broker) URL() string {
	local := *b.address
	if local.IP.IsUnspecified() {
		local.IP = net.IPv4(127, 0, 0, 1)
	}
	return "nats://" + local.String()
}

// Close stops the server and waits for it.
func (b *Broker) Close() {
	b.server.Shutdown()
	b.server.WaitForShutdown()
}
