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

// Certificates holds the paths of the PEM files of a new CA, and of a certificate for 127.0.0.1 that the CA issued.
type Certificates struct{ CA, Cert, Key string }

// NewCertificates generates the files in a temporary folder.
func NewCertificates(t testing.TB) Certificates {
	caKey := Must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	leafKey := Must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	from, until := time.Now().Add(-time.Hour), time.Now().Add(24*time.Hour)
	authority := &x509.Certificate{
		Subject: pkix.Name{CommonName: "test authority"}, NotBefore: from, NotAfter: until,
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	}
	leaf := &x509.Certificate{
		Subject: pkix.Name{CommonName: "test"}, NotBefore: from, NotAfter: until, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
	}
	encode := func(kind string, data []byte) []byte { return pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: data}) }
	dir := Files{
		"ca.pem":   encode("CERTIFICATE", Must(x509.CreateCertificate(rand.Reader, authority, authority, caKey.Public(), caKey))),
		"cert.pem": encode("CERTIFICATE", Must(x509.CreateCertificate(rand.Reader, leaf, authority, leafKey.Public(), caKey))),
		"key.pem":  encode("PRIVATE KEY", Must(x509.MarshalPKCS8PrivateKey(leafKey))),
	}.Write(t, t.TempDir())
	return Certificates{filepath.Join(dir, "ca.pem"), filepath.Join(dir, "cert.pem"), filepath.Join(dir, "key.pem")}
}
