package e2e

import (
	"crypto/tls"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/baton/baton/services/cluster/auth"
	"github.com/baton/baton/services/testkit"
)

func TestPublicPortsTakeTLS(t *testing.T) {
	certificates := testkit.NewCertificates(t)
	b, s := up(t, "--engine=sim", "--sim-token-bytes=16", "--tls-cert", certificates.Cert, "--tls-key", certificates.Key)
	address := "--grpc=" + b.await(`gRPC at (\S+)\n`)
	ca := "--tls-ca=" + certificates.CA
	testkit.WantText(t, start(t, "status", address, ca, "--check").wantExit(0), "decode-0 → prefill-0", "handed over")
	testkit.WantText(t, start(t, "status", address).wantExit(1), "--tls")
	testkit.WantText(t, start(t, "status", address, "--tls").wantExit(1), "unknown authority")
	start(t, "chat", address, ca, "--max-tokens=3", "Hello").wantExit(0)
	for _, http2 := range []bool{false, true} {
		trust := &tls.Config{RootCAs: testkit.Must(auth.Roots(certificates.CA)), MinVersion: tls.VersionTLS12}
		s.client = &http.Client{Transport: &http.Transport{ForceAttemptHTTP2: http2, TLSClientConfig: trust}}
		_, stream := s.send(http.MethodPost, "/v1/completions", `{"prompt": "a", "stream": true}`)
		testkit.WantText(t, string(stream), "data: [DONE]")
	}
}

func TestNoSecretIsShown(t *testing.T) {
	file := filepath.Join(t.TempDir(), "secret")
	t.Setenv("BATON_API_KEY", "hidden-key")
	b, s := up(t, "--engine=sim", "--sim-token-bytes=16", "--log-level=debug", "--cluster-secret-file", file, "--nats-advertise=127.0.0.1")
	secret := strings.TrimSpace(string(testkit.Must(os.ReadFile(file))))
	if mode := testkit.Must(os.Stat(file)).Mode(); mode != 0o600 {
		t.Errorf("the file has the mode %s", mode)
	}
	nats := b.await(`(--nats=\S+)`)
	unauthorized := start(t, "worker", "--role=decode", "--engine=sim", nats, "--cluster-secret=a secret of some length")
	unauthorized.await("(another cluster secret)")
	s.header = http.Header{"Authorization": {"Bearer hidden-key"}}
	shown := s.text("/baton/v1/status") + s.text("/metrics") + start(t, "status", "--grpc="+b.await(`gRPC at (\S+)\n`)).wantExit(0) +
		start(t, "worker", "--role=decode", "--engine=sim", "--nats=nats://user:hidden-%zz@127.0.0.1:1").wantExit(1)
	if count := len(s.workers()); count != 2 {
		t.Errorf("there are %d workers", count)
	}
	for _, p := range running(t) {
		shown += testkit.Must(p.CmdlineWithContext(t.Context()))
	}
	check(t, b.Process.Signal(syscall.SIGTERM))
	shown += b.wantExit(0)
	if strings.Contains(shown, secret) || strings.Contains(shown, "hidden-") {
		t.Errorf("a secret is in\n%s", shown)
	}
}
