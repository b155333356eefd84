package bus

import (
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"os"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"golang.org/x/time/rate"
	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/services/cluster/auth"
)

const (
	reconnectWait = 200 * time.Millisecond
	// A broker that is frozen or cut off is left after missedPings.
	pingInterval = time.Second
	missedPings  = 3
	// complaintPause is the least time between two warnings of one kind.
	complaintPause = 10 * time.Second
)

// Bus is a connection that is made, and made again, whenever a broker is there.
type Bus struct {
	conn      *nats.Conn
	members   *auth.Cluster
	log       *slog.Logger
	strangers rate.Sometimes

	mu        sync.Mutex
	onConnect []func()
}

// Connect returns at once, even if no broker answers yet. urls has commas between those of a cluster.
func Connect(urls, name string, members *auth.Cluster, log *slog.Logger) (*Bus, error) {
	b, broker := &Bus{members: members, log: log, strangers: rate.Sometimes{Interval: complaintPause}}, members.Broker(urls)
	waiting := rate.Sometimes{Interval: complaintPause}
	options := []nats.Option{
		nats.Name(name),
		nats.RetryOnFailedConnect(true),
		nats.MaxReconnects(-1),
		nats.IgnoreAuthErrorAbort(),
		nats.ReconnectWait(reconnectWait),
		nats.ReconnectJitter(reconnectWait/2, reconnectWait/2),
		nats.PingInterval(pingInterval),
		nats.MaxPingsOutstanding(missedPings),
		nats.FlusherTimeout(missedPings * pingInterval),
		// A job or a report that arrives late is worse than one that is lost.
		nats.ReconnectBufSize(-1),
		nats.ConnectHandler(b.connected),
		nats.ReconnectHandler(b.connected),
		nats.ReconnectErrHandler(func(_ *nats.Conn, err error) {
			waiting.Do(func() {
				log.Warn("waiting for NATS; start the gateway, or check --nats and the cluster secret", "error", err)
			})
		}),
		nats.DisconnectErrHandler(func(_ *nats.Conn, err error) {
			if err != nil {
				log.Warn("lost NATS; reconnecting", "error", err)
			}
		}),
		nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) { log.Warn("NATS error", "error", err) }),
	}
	if !broker.Plain {
		options = append(options, nats.Secure(broker.TLS))
	} else if broker.TLS != nil {
		options = append(options, nats.SetCustomDialer(upgrader{broker.TLS}))
	}
	if broker.Credentials != "" {
		if _, err := os.Stat(broker.Credentials); err != nil {
			return nil, fmt.Errorf("--nats-creds: %w", err)
		}
		options = append(options, nats.UserCredentials(broker.Credentials))
	}
	conn, err := nats.Connect(urls, options...)
	// That error would repeat the URL, or a piece of its password.
	if _, ok := errors.AsType[*url.Error](err); ok {
		return nil, errors.New("--nats must be URLs such as nats://host:4222, with any password percent-encoded")
	}
	if err != nil {
		return nil, fmt.Errorf("connect to NATS: %w; check --nats", err)
	}
	b.conn = conn
	return b, nil
}

func (b *Bus) connected(*nats.Conn) {
	b.log.Info("connected to NATS")
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, call := range b.onConnect {
		call()
	}
}

// whenConnected calls call now and after every connection.
func (b *Bus) whenConnected(call func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.onConnect = append(b.onConnect, call)
	call()
}

// Connected reports whether the broker is reachable.
func (b *Bus) Connected() bool { return b.conn.IsConnected() }

// Close sends what is pending and disconnects.
func (b *Bus) Close() { b.conn.Close() }

// publish is for messages whose loss a later message or a time-out makes up for.
func (b *Bus) publish(subject string, message proto.Message) {
	data, err := proto.Marshal(message)
	if err == nil {
		err = b.conn.Publish(subject, b.members.Seal(subject, data))
	}
	if err != nil && b.Connected() {
		b.log.Warn("cannot publish", "subject", subject, "error", err)
	}
}

func (b *Bus) read(m *nats.Msg, into proto.Message) error {
	data, err := b.members.Unseal(m.Subject, m.Data)
	if err != nil {
		return err
	}
	if err := proto.Unmarshal(data, into); err != nil {
		return fmt.Errorf("it is malformed, or sealed with a cluster secret: %w", err)
	}
	return nil
}

func (b *Bus) decode(m *nats.Msg, into proto.Message) bool {
	err := b.read(m, into)
	if err != nil {
		b.strangers.Do(func() { b.log.Warn("ignoring a message", "subject", m.Subject, "error", err) })
	}
	return err == nil
}
