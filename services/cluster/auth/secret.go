package auth

import (
	"crypto/cipher"
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/pbkdf2"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"math/big"
	"time"

	"golang.org/x/crypto/chacha20poly1305"
)

const (
	// derivationLabel salts the key derivation. Change it whenever the derivation changes.
	derivationLabel = "baton cluster secret 1"
	// Anyone who connects sees the derived certificate and can test guesses of the secret against it offline.
	// So the secret must be long, and each guess must be slow.
	minSecretLength = 16
	pbkdf2Rounds    = 100_000
)

// SealBytes is the most that Cluster.Seal adds to the size of a message.
const SealBytes = chacha20poly1305.NonceSizeX + chacha20poly1305.Overhead

// NewSecret returns a cluster secret of 130 random bits.
func NewSecret() string { return rand.Text() }

// deriveKeys is deterministic: every holder of a secret gets the same self-signed certificate and the same message cipher.
func deriveKeys(secret string) (*tls.Certificate, cipher.AEAD, error) {
	if len(secret) < minSecretLength {
		return nil, nil, fmt.Errorf("the cluster secret must have at least %d characters; `openssl rand -hex 16` makes one", minSecretLength)
	}
	stretched, err := pbkdf2.Key(sha256.New, secret, []byte(derivationLabel), pbkdf2Rounds, sha256.Size)
	if err != nil {
		return nil, nil, err
	}
	keys, err := hkdf.Expand(sha256.New, stretched, derivationLabel, ed25519.SeedSize+chacha20poly1305.KeySize)
	if err != nil {
		return nil, nil, err
	}
	certificate, err := selfSign(ed25519.NewKeyFromSeed(keys[:ed25519.SeedSize]))
	if err != nil {
		return nil, nil, err
	}
	messageCipher, err := chacha20poly1305.NewX(keys[ed25519.SeedSize:])
	return certificate, messageCipher, err
}

const certificateName = "Baton cluster"

// IsFromSecret reports whether a certificate says that it was derived from a cluster secret. That is only for an error's wording.
func IsFromSecret(certificate *x509.Certificate) bool {
	return certificate.Subject.CommonName == certificateName
}

// selfSign returns a certificate that is its own CA and never expires.
func selfSign(key ed25519.PrivateKey) (*tls.Certificate, error) {
	template := &x509.Certificate{
		SerialNumber:          big.NewInt(1),
		Subject:               pkix.Name{CommonName: certificateName},
		KeyUsage:              x509.KeyUsageDigitalSignature | x509.KeyUsageCertSign,
		IsCA:                  true,
		BasicConstraintsValid: true,
		NotBefore:             time.Unix(0, 0),
		NotAfter:              time.Date(9999, 1, 1, 0, 0, 0, 0, time.UTC),
	}
	encoded, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	leaf, err := x509.ParseCertificate(encoded)
	if err != nil {
		return nil, err
	}
	return &tls.Certificate{Certificate: [][]byte{encoded}, PrivateKey: key, Leaf: leaf}, nil
}
