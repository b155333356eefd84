package auth

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os"
	"sync"
	"time"
)

// reloadInterval is the longest that a renewed certificate goes unused.
const reloadInterval = 10 * time.Second

// Certificate loads a certificate and its key from PEM files, and returns a function that gives the current pair.
// The function reloads the files, so that a renewal needs no restart. If a reload fails, the last good pair stays in use.
func Certificate(certFile, keyFile string) (func() (*tls.Certificate, error), error) {
	first, err := tls.LoadX509KeyPair(certFile, keyFile)
	if err != nil {
		return nil, err
	}
	var mu sync.Mutex
	latest := &first
	readAt := time.Now()
	return func() (*tls.Certificate, error) {
		mu.Lock()
		defer mu.Unlock()
		if time.Since(readAt) >= reloadInterval {
			readAt = time.Now()
			if renewed, err := tls.LoadX509KeyPair(certFile, keyFile); err == nil {
				latest = &renewed
			}
		}
		return latest, nil
	}, nil
}

// Roots loads CA certificates from a PEM file. For an empty path it returns nil, which crypto/tls takes as the system's roots.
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
