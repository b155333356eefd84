package auth

import (
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/pbkdf2"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"math/big"
	"time"

	"golang.org/x/crypto/chacha20poly1305"
)

const (
	// domain changes whenever the derivation does.
	domain = "baton cluster secret 1"
	// Whoever connects sees the certificate and can test guesses against it, so a secret must be long and a guess slow.
	leastSecret = 16
	rounds      = 100_000
)

// SealBytes is what Seal adds to a message at most.
const SealBytes = chacha20poly1305.NonceSizeX + chacha20poly1305.Overhead

// NewSecret returns 130 random bits.
func NewSecret() string { return rand.Text() }

// derive gives every holder of a secret the same certificate, and the same key for messages.
func (c *Cluster) derive(secret string) error {
	if len(secret) < leastSecret {
		return fmt.Errorf("the cluster secret must have at least %d characters; `openssl rand -hex 16` makes one", leastSecret)
	}
	stretched, err := pbkdf2.Key(sha256.New, secret, []byte(domain), rounds, sha256.Size)
	if err != nil {
		return err
	}
	keys, err := hkdf.Expand(sha256.New, stretched, domain, ed25519.SeedSize+chacha20poly1305.KeySize)
	if err != nil {
		return err
	}
	key := ed25519.NewKeyFromSeed(keys[:ed25519.SeedSize])
	template := &x509.Certificate{
		SerialNumber: big.NewInt(1), Subject: pkix.Name{CommonName: "Baton cluster"}, KeyUsage: x509.KeyUsageDigitalSignature | x509.KeyUsageCertSign,
		IsCA: true, BasicConstraintsValid: true, NotBefore: time.Unix(0, 0), NotAfter: time.Date(9999, 1, 1, 0, 0, 0, 0, time.UTC),
	}
	encoded, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return err
	}
	leaf, err := x509.ParseCertificate(encoded)
	if err != nil {
		return err
	}
	own := &tls.Certificate{Certificate: [][]byte{encoded}, PrivateKey: key, Leaf: leaf}
	c.own, c.members = func() (*tls.Certificate, error) { return own, nil }, x509.NewCertPool()
	c.members.AddCert(leaf)
	c.seal, err = chacha20poly1305.NewX(keys[ed25519.SeedSize:])
	return err
}

// Seal encrypts a message for one subject, if there is a secret.
func (c *Cluster) Seal(subject string, message []byte) []byte {
	if c == nil || c.seal == nil {
		return message
	}
	nonce := make([]byte, c.seal.NonceSize(), len(message)+SealBytes)
	_, _ = rand.Read(nonce)
	return c.seal.Seal(nonce, nonce, message, []byte(subject))
}

// Unseal is the reverse of Seal.
func (c *Cluster) Unseal(subject string, sealed []byte) ([]byte, error) {
	if c == nil || c.seal == nil {
		return sealed, nil
	}
	if size := c.seal.NonceSize(); len(sealed) >= size {
		if message, err := c.seal.Open(nil, sealed[:size], sealed[size:], []byte(subject)); err == nil {
			return message, nil
		}
	}
	return nil, errors.New("its sender does not have this cluster secret")
}
