// Package auth tells a cluster's members from strangers: by one shared secret, or by the operator's certificates.
package auth

import (
	"crypto/cipher"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"strings"
)

// Config may be empty, for a cluster that lets everyone in.
type Config struct {
	Secret string
	// These are PEM files. Whoever has a certificate from the CA is a member.
	Cert, Key, CA string
	// These are files for the operator's own NATS.
	NATSCredentials, NATSCA string
}

// Cluster is one member's credentials. A nil Cluster has none.
type Cluster struct {
	// own and members are nil if links are open.
	own     func() (*tls.Certificate, error)
	members *x509.CertPool
	// issued is set if own is the operator's.
	issued bool
	// seal is nil without a secret.
	seal cipher.AEAD

	natsCredentials string
	brokers         *x509.CertPool
}

// Open reads the files. With both a secret and certificates, links use the certificates.
func Open(config Config) (c *Cluster, err error) {
	c = &Cluster{natsCredentials: config.NATSCredentials}
	if config.Secret != "" {
		if err := c.derive(config.Secret); err != nil {
			return nil, err
		}
	}
	c.issued = config.Cert+config.Key+config.CA != ""
	if c.issued {
		if config.Cert == "" || config.Key == "" || config.CA == "" {
			return nil, errors.New("--cluster-cert, --cluster-key and --cluster-ca go together")
		}
		c.own, err = Certificate(config.Cert, config.Key)
		if err != nil {
			return nil, fmt.Errorf("--cluster-cert and --cluster-key: %w", err)
		}
		c.members, err = Roots(config.CA)
		if err != nil {
			return nil, fmt.Errorf("--cluster-ca: %w", err)
		}
	}
	c.brokers, err = Roots(config.NATSCA)
	if err != nil {
		return nil, fmt.Errorf("--nats-ca: %w", err)
	}
	return c, nil
}

// Guarded reports whether strangers are kept out.
func (c *Cluster) Guarded() bool { return c != nil && c.own != nil }

// TLS is for both ends of a link between members. It is nil if links are open.
func (c *Cluster) TLS() *tls.Config {
	if !c.Guarded() {
		return nil
	}
	return &tls.Config{
		MinVersion: tls.VersionTLS13, SessionTicketsDisabled: true,
		GetCertificate:       func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return c.own() },
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return c.own() },
		// Members are equals and change their addresses, so verify checks the issuer and no host name.
		ClientAuth: tls.RequireAnyClientCert, InsecureSkipVerify: true, VerifyConnection: c.verify, //nolint:gosec // See above.
	}
}

func (c *Cluster) verify(state tls.ConnectionState) error {
	options := x509.VerifyOptions{Roots: c.members, Intermediates: x509.NewCertPool(), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageAny}}
	for _, issuer := range state.PeerCertificates[1:] {
		options.Intermediates.AddCert(issuer)
	}
	_, err := state.PeerCertificates[0].Verify(options)
	switch {
	case err == nil:
		return nil
	case c.issued:
		return fmt.Errorf("the peer's certificate does not pass --cluster-ca: %w", err)
	default:
		return errors.New("the peer has another cluster secret")
	}
}

// Broker is how to connect to NATS.
type Broker struct {
	// TLS is for a broker that asks for it. Unless Plain is set, one that does not is refused.
	TLS   *tls.Config
	Plain bool
	// Credentials is a file, if set.
	Credentials string
}

// Broker takes the operator's word for a tls:// URL or a NATS CA, and else expects a member.
// With a secret any broker will do, since the messages are sealed.
func (c *Cluster) Broker(url string) Broker {
	if c == nil {
		return Broker{Plain: true}
	}
	if c.brokers == nil && !strings.Contains(url, "tls://") {
		return Broker{TLS: c.TLS(), Plain: !c.issued || c.seal != nil, Credentials: c.natsCredentials}
	}
	config := &tls.Config{MinVersion: tls.VersionTLS12, RootCAs: c.brokers}
	if c.issued {
		config.GetClientCertificate = c.TLS().GetClientCertificate
	}
	return Broker{TLS: config, Credentials: c.natsCredentials}
}
