package bus

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"time"
)

const greetingBytes = 64 << 10

// upgrader uses TLS if the broker asks for it, and does without otherwise. nats.go can only always or never use given credentials.
type upgrader struct{ config *tls.Config }

// SkipTLSHandshake tells nats.go that Dial has seen to it.
func (upgrader) SkipTLSHandshake() bool { return true }

func (u upgrader) Dial(network, address string) (_ net.Conn, err error) {
	raw, err := net.DialTimeout(network, address, replyLimit)
	if err != nil {
		return nil, err
	}
	defer func() {
		_ = raw.SetDeadline(time.Time{})
		if err != nil {
			_ = raw.Close()
		}
	}()
	_ = raw.SetDeadline(time.Now().Add(replyLimit))
	// A broker says nothing more until it is spoken to.
	greeting, err := bufio.NewReader(io.LimitReader(raw, greetingBytes)).ReadBytes('\n')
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
		secure := tls.Client(raw, u.config)
		if err := secure.Handshake(); err != nil {
			return nil, fmt.Errorf("%w; for a broker with a certificate of its own, use a tls:// URL", err)
		}
		conn = secure
	}
	return greeted{conn, io.MultiReader(bytes.NewReader(greeting), conn)}, nil
}

// greeted gives nats.go the greeting that Dial has read.
type greeted struct {
	net.Conn
	all io.Reader
}

func (g greeted) Read(p []byte) (int, error) { return g.all.Read(p) }
