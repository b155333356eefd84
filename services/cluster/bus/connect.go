package bus

import (
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"os"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	"golang.org/x/time/rate"

	"github.com/baton/baton/services/cluster/auth"
)

const (
	reconnectWait = 200 * time.Millisecond
	// A broker that is frozen or cut off is given up after this many pings go unanswered.
	maxMissedPings = 3
	pingInterval   = time.Second
	// warningInterval is the least time between two warnings of the same kind.
	warningInterval = 10 * time.Second
)

// Connect returns a Bus at once, even if no broker answers yet, so that processes can start in any order.
// urls is a comma-separated list of the servers of one NATS cluster, and name identifies this client to them.
func Connect(urls, name string, members *auth.Cluster, log *slog.Logger) (*Bus, error) {
	security, err := securityOptions(members.Broker(urls))
	if err != nil {
		return nil, err
	}
	return connectOver(urls, name, members, log, security...)
}

func connectOver(urls, name string, members *auth.Cluster, log *slog.Logger, transport ...nats.Option) (*Bus, error) {
	b := &Bus{members: members, log: log, unreadableWarnings: rate.Sometimes{Interval: warningInterval}}
	options := []nats.Option{nats.Name(name), nats.ConnectHandler(b.handleConnect), nats.ReconnectHandler(b.handleConnect)}
	conn, err := nats.Connect(urls, slices.Concat(options, reconnectOptions(log), transport)...)
	// A url.Error is not passed on, because its text would put the URL's password in the log.
	if _, ok := errors.AsType[*url.Error](err); ok {
		return nil, errors.New("--nats must be URLs such as nats://host:4222, with any password percent-encoded")
	}
	if err != nil {
		return nil, fmt.Errorf("connect to NATS: %w; check --nats", err)
	}
	b.conn = conn
	return b, nil
}

// reconnectOptions make the client notice a dead broker quickly, retry for ever, and log what it is waiting for.
func reconnectOptions(log *slog.Logger) []nats.Option {
	waiting := rate.Sometimes{Interval: warningInterval}
	return []nats.Option{
		nats.RetryOnFailedConnect(true),
		nats.MaxReconnects(-1),
		nats.IgnoreAuthErrorAbort(),
		nats.ReconnectWait(reconnectWait),
		nats.ReconnectJitter(reconnectWait/2, reconnectWait/2),
		nats.PingInterval(pingInterval),
		nats.MaxPingsOutstanding(maxMissedPings),
		nats.FlusherTimeout(maxMissedPings * pingInterval),
		// Buffer nothing while disconnected: a job or a load report that arrives late is worse than one that is lost.
		nats.ReconnectBufSize(-1),
		nats.ReconnectErrHandler(func(_ *nats.Conn, err error) {
			waiting.Do(func() {
				log.Warn("waiting for NATS; start the gateway, or check --nats and the cluster secret", "error", explain(err))
			})
		}),
		nats.DisconnectErrHandler(func(_ *nats.Conn, err error) {
			if err != nil {
				log.Warn("lost NATS; reconnecting", "error", err)
			}
		}),
		nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) { log.Warn("NATS error", "error", err) }),
	}
}

// explain replaces the error of a client without credentials that has met an embedded broker which wants them.
// The certificate's name or issuer, of which crypto/x509 speaks, is not what is wrong.
func explain(err error) error {
	refused, ok := errors.AsType[*tls.CertificateVerificationError](err)
	if ok && len(refused.UnverifiedCertificates) > 0 && auth.IsFromSecret(refused.UnverifiedCertificates[0]) {
		return errors.New("the gateway has a cluster secret; give this process the same one with --cluster-secret-file, and a nats:// URL")
	}
	return err
}

func securityOptions(broker auth.Broker) (options []nats.Option, err error) {
	if !broker.AllowPlaintext {
		options = append(options, nats.Secure(broker.TLS))
	} else if broker.TLS != nil {
		options = append(options, nats.SetCustomDialer(optionalTLSDialer{broker.TLS}))
	}
	if broker.Credentials != "" {
		if _, err := os.Stat(broker.Credentials); err != nil {
			return nil, fmt.Errorf("--nats-creds: %w", err)
		}
		options = append(options, nats.UserCredentials(broker.Credentials))
	}
	return options, nil
}
