package auth

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os"
	"sync"
	"time"
)

// rereadAfter is how soon a renewed certificate is used.
const rereadAfter = 10 * time.Second

// Certificate reads a pair of PEM files now, and again as they are renewed. While they cannot be read, the last pair stays.
func Certificate(certFile, keyFile string) (func() (*tls.Certificate, error), error) {
	first, err := tls.LoadX509KeyPair(certFile, keyFile)
	if err != nil {
		return nil, err
	}
	var mu sync.Mutex
	latest, readAt := &first, time.Now()
	return func() (*tls.Certificate, error) {
		mu.Lock()
		defer mu.Unlock()
		if time.Since(readAt) >= rereadAfter {
			readAt = time.Now()
			if renewed, err := tls.LoadX509KeyPair(certFile, keyFile); err == nil {
				latest = &renewed
			}
		}
		return latest, nil
	}, nil
}

// Roots reads a PEM file of authorities. For no file it returns nil, which TLS takes for the system's.
func Roots(file string) (*x509.CertPool, error) {
	if file == "" {
		return nil, nil
	}
	data, err := os.ReadFile(file)
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(data) {
		return nil, fmt.Errorf("%s has no certificate in PEM", file)
	}
	return roots, nil
}
