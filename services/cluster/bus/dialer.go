package bus

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/baton/baton/services/cluster/auth"
)

const (
	// dialTimeout bounds the TCP connection, and then the greeting and the TLS handshake together.
	dialTimeout      = 2 * time.Second
	maxGreetingBytes = 64 << 10
)

// optionalTLSDialer uses TLS if the broker's greeting requires it, and plaintext otherwise.
// nats.go cannot do this itself: once it is given a TLS configuration, it refuses a plaintext broker.
type optionalTLSDialer struct{ config *tls.Config }

// SkipTLSHandshake tells nats.go that Dial has already done the handshake.
func (optionalTLSDialer) SkipTLSHandshake() bool { return true }

func (d optionalTLSDialer) Dial(network, address string) (_ net.Conn, err error) {
	raw, err := net.DialTimeout(network, address, dialTimeout)
	if err != nil {
		return nil, err
	}
	defer func() {
		_ = raw.SetDeadline(time.Time{})
		if err != nil {
			_ = raw.Close()
		}
	}()
	_ = raw.SetDeadline(time.Now().Add(dialTimeout))
	// The broker sends nothing after its INFO line until the client speaks, so the buffered reader cannot read too far.
	greeting, err := bufio.NewReader(io.LimitReader(raw, maxGreetingBytes)).ReadBytes('\n')
	if err != nil {
		return nil, fmt.Errorf("read the broker's greeting: %w", err)
	}
	var info struct {
		TLSRequired bool `json:"tls_required"`
	}
	if err := json.Unmarshal(bytes.TrimPrefix(greeting, []byte("INFO")), &info); err != nil {
		return nil, fmt.Errorf("%s is no NATS server", address)
	}
	conn := raw
	if info.TLSRequired {
		secure := tls.Client(raw, d.config)
		err := secure.Handshake()
		if errors.Is(err, auth.ErrOtherSecret) {
			return nil, err
		}
		if err != nil {
			return nil, fmt.Errorf("%w; for a broker with a certificate of its own, use a tls:// URL", err)
		}
		conn = secure
	}
	return replayConn{conn, io.MultiReader(bytes.NewReader(greeting), conn)}, nil
}

// replayConn replays the greeting that Dial consumed, since nats.go expects to read it too.
type replayConn struct {
	net.Conn
	reader io.Reader
}

func (g replayConn) Read(p []byte) (int, error) { return g.reader.Read(p) }
