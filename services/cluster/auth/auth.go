// Package auth authenticates the processes of a cluster to each other, and encrypts what they exchange.
//
// A process proves that it is a member in one of two ways. With a shared secret, every member derives the same
// self-signed certificate for mutual TLS, and the same key to encrypt NATS messages. With the operator's PKI,
// any certificate that the cluster's CA issued makes a member.
package auth

import (
	"crypto/cipher"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/binary"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
)

// Config says where a process's credentials come from. With an empty Config, the cluster has no authentication.
type Config struct {
	// Secret is shared by all members.
	Secret string
	// Cert, Key and CA are paths of PEM files. Any holder of a certificate from the CA is a member.
	Cert, Key, CA string
	// NATSCredentials and NATSCA are paths of the files needed to connect to a NATS server that the operator runs.
	NATSCredentials, NATSCA string
}

// Cluster holds one member's credentials. A nil Cluster is valid and has none.
type Cluster struct {
	// certificate and memberCAs are nil if the cluster has no authentication.
	certificate func() (*tls.Certificate, error)
	memberCAs   *x509.CertPool
	// operatorPKI is set if the certificate comes from the operator's files and not from the secret.
	operatorPKI bool
	// messageCipher encrypts NATS messages. It is nil without a secret.
	messageCipher cipher.AEAD
	// sender is this process's random part of each nonce, and sealed counts its messages for the rest.
	sender senderID
	sealed atomic.Uint64

	natsCredentials string
	natsCAs         *x509.CertPool
}

// Open loads the credentials that config names. Given both a secret and certificates, TLS uses the certificates,
// and the secret still encrypts NATS messages.
func Open(config Config) (c *Cluster, err error) {
	c = &Cluster{natsCredentials: config.NATSCredentials}
	if config.Secret != "" {
		certificate, messageCipher, err := deriveKeys(config.Secret)
		if err != nil {
			return nil, err
		}
		c.certificate = func() (*tls.Certificate, error) { return certificate, nil }
		c.memberCAs = x509.NewCertPool()
		c.memberCAs.AddCert(certificate.Leaf)
		c.messageCipher = messageCipher
		_, _ = rand.Read(c.sender[:])
	}
	c.operatorPKI = config.Cert+config.Key+config.CA != ""
	if c.operatorPKI {
		if config.Cert == "" || config.Key == "" || config.CA == "" {
			return nil, errors.New("--cluster-cert, --cluster-key and --cluster-ca go together")
		}
		c.certificate, err = Certificate(config.Cert, config.Key)
		if err != nil {
			return nil, fmt.Errorf("--cluster-cert and --cluster-key: %w", err)
		}
		c.memberCAs, err = Roots(config.CA)
		if err != nil {
			return nil, fmt.Errorf("--cluster-ca: %w", err)
		}
	}
	c.natsCAs, err = Roots(config.NATSCA)
	if err != nil {
		return nil, fmt.Errorf("--nats-ca: %w", err)
	}
	return c, nil
}

// Authenticated reports whether the cluster authenticates its members.
func (c *Cluster) Authenticated() bool { return c != nil && c.certificate != nil }

// TLS returns the mutual TLS configuration for either end of a connection between members, or nil without authentication.
func (c *Cluster) TLS() *tls.Config {
	if !c.Authenticated() {
		return nil
	}
	return &tls.Config{
		MinVersion: tls.VersionTLS13, SessionTicketsDisabled: true,
		GetCertificate:       func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return c.certificate() },
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return c.certificate() },
		// Members change their addresses and all have the same rights, so a host name would prove nothing.
		// The default verification is replaced by verify, which checks only the issuer.
		InsecureSkipVerify: true, //nolint:gosec // VerifyConnection checks the chain.
		VerifyConnection:   c.verify,
		ClientAuth:         tls.RequireAnyClientCert,
	}
}

// ErrOtherSecret fails a handshake.
var ErrOtherSecret = errors.New("the peer has another cluster secret")

func (c *Cluster) verify(state tls.ConnectionState) error {
	options := x509.VerifyOptions{Roots: c.memberCAs, Intermediates: x509.NewCertPool(), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageAny}}
	for _, issuer := range state.PeerCertificates[1:] {
		options.Intermediates.AddCert(issuer)
	}
	_, err := state.PeerCertificates[0].Verify(options)
	switch {
	case err == nil:
		return nil
	case c.operatorPKI:
		return fmt.Errorf("the peer's certificate does not pass --cluster-ca: %w", err)
	case IsFromSecret(state.PeerCertificates[0]):
		return ErrOtherSecret
	default:
		return errors.New("the peer has a certificate of its own, and this process has only a cluster secret")
	}
}

// Broker says how to connect to NATS.
type Broker struct {
	// TLS is used if the broker requires TLS.
	TLS *tls.Config
	// AllowPlaintext accepts a broker that does not offer TLS.
	AllowPlaintext bool
	// Credentials is the path of a NATS credentials file, or empty.
	Credentials string
}

// Broker returns the settings for the NATS server at url.
//
// A tls:// URL or a NATS CA means that the operator runs the broker, which is then verified like any TLS server.
// Otherwise a broker that speaks TLS must be a member of the cluster. With a secret a plaintext broker is
// accepted too, because Seal encrypts each message.
func (c *Cluster) Broker(url string) Broker {
	if c == nil {
		return Broker{AllowPlaintext: true}
	}
	if c.natsCAs == nil && !strings.Contains(url, "tls://") {
		return Broker{TLS: c.TLS(), AllowPlaintext: !c.operatorPKI || c.messageCipher != nil, Credentials: c.natsCredentials}
	}
	config := &tls.Config{MinVersion: tls.VersionTLS12, RootCAs: c.natsCAs}
	if c.operatorPKI {
		config.GetClientCertificate = c.TLS().GetClientCertificate
	}
	return Broker{TLS: config, Credentials: c.natsCredentials}
}

// Seal encrypts a NATS message and binds it to its subject. Without a secret, it returns the message unchanged.
func (c *Cluster) Seal(subject string, message []byte) []byte {
	if c == nil || c.messageCipher == nil {
		return message
	}
	nonce := append(make([]byte, 0, len(message)+SealBytes), c.sender[:]...)
	nonce = binary.BigEndian.AppendUint64(nonce, c.sealed.Add(1))
	return c.messageCipher.Seal(nonce, nonce, message, []byte(subject))
}

var errStranger = errors.New("its sender does not have this cluster secret")

// Unseal decrypts a message that Seal encrypted for the same subject. It refuses one that the filter has seen before.
func (c *Cluster) Unseal(subject string, sealed []byte, seen *ReplayFilter) ([]byte, error) {
	if c == nil || c.messageCipher == nil {
		return sealed, nil
	}
	size := c.messageCipher.NonceSize()
	if len(sealed) < size {
		return nil, errStranger
	}
	nonce := sealed[:size]
	message, err := c.messageCipher.Open(nil, nonce, sealed[size:], []byte(subject))
	if err != nil {
		return nil, errStranger
	}
	if !seen.add(senderID(nonce), binary.BigEndian.Uint64(nonce[len(senderID{}):])) {
		return nil, errors.New("it is a replay of an earlier message")
	}
	return message, nil
}
