package testkit

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"path/filepath"
	"testing"
	"time"
)

// Certificates are the PEM files of a new authority, and of one certificate from it for 127.0.0.1.
type Certificates struct{ CA, Cert, Key string }

// NewCertificates writes them to a temporary folder.
func NewCertificates(t testing.TB) Certificates {
	issuer, own := Must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader)), Must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	from, until := time.Now().Add(-time.Hour), time.Now().Add(24*time.Hour)
	authority := &x509.Certificate{
		Subject: pkix.Name{CommonName: "test authority"}, NotBefore: from, NotAfter: until, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	}
	leaf := &x509.Certificate{Subject: pkix.Name{CommonName: "test"}, NotBefore: from, NotAfter: until, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	encode := func(kind string, data []byte) []byte { return pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: data}) }
	dir := Files{
		"ca.pem":   encode("CERTIFICATE", Must(x509.CreateCertificate(rand.Reader, authority, authority, issuer.Public(), issuer))),
		"cert.pem": encode("CERTIFICATE", Must(x509.CreateCertificate(rand.Reader, leaf, authority, own.Public(), issuer))),
		"key.pem":  encode("PRIVATE KEY", Must(x509.MarshalPKCS8PrivateKey(own))),
	}.Write(t, t.TempDir())
	return Certificates{filepath.Join(dir, "ca.pem"), filepath.Join(dir, "cert.pem"), filepath.Join(dir, "key.pem")}
}
