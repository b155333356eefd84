package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/baton/baton/services/testkit"
)

// awaitKey waits until a gateway answers a key with a status.
func awaitKey(t *testing.T, url, key string, status int) {
	t.Helper()
	testkit.Eventually(t, fmt.Sprint(key, " gets ", status), func() bool {
		request := testkit.Must(http.NewRequestWithContext(t.Context(), http.MethodGet, url+"/v1/models", nil))
		request.Header.Set("Authorization", "Bearer "+key)
		response, err := http.DefaultClient.Do(request)
		check(t, err)
		check(t, response.Body.Close())
		return response.StatusCode == status
	})
}

func TestTheKeyFileReloadsWhenItChangesAndOnSIGHUP(t *testing.T) {
	// Kubernetes updates a mounted Secret by replacing a link to a folder.
	dir := t.TempDir()
	mount := func(version, keys string) {
		check(t, os.Mkdir(filepath.Join(dir, version), 0o700))
		check(t, os.WriteFile(filepath.Join(dir, version, "keys.yaml"), []byte(keys), 0o600))
		check(t, os.Symlink(version, filepath.Join(dir, "..next")))
		check(t, os.Rename(filepath.Join(dir, "..next"), filepath.Join(dir, "..data")))
	}
	mount("1", "first\n")
	path := filepath.Join(dir, "keys.yaml")
	check(t, os.Symlink("..data/keys.yaml", path))
	b, s := startGateway(t, "--nats-listen", freePort, "--api-key-file", path, "--api-key=flag")

	mount("2", "keys:\n- {key: second, weight: 2}\n")
	awaitKey(t, s.url, "second", http.StatusOK)
	awaitKey(t, s.url, "first", http.StatusUnauthorized)
	check(t, os.WriteFile(path, []byte("keys:\n- key: third\n  weight: heavy\n"), 0o600))
	b.await(`(the old ones stay.*line 3: weight must be)`)
	check(t, os.Remove(path))
	b.await(`(the old ones stay.*no such file)`)
	awaitKey(t, s.url, "second", http.StatusOK)

	check(t, os.WriteFile(path, []byte("fourth\n"), 0o600))
	awaitKey(t, s.url, "fourth", http.StatusOK)
	check(t, b.Process.Signal(syscall.SIGHUP))
	b.await(`(reloaded the keys" added=0 revoked=0)`)
	awaitKey(t, s.url, "flag", http.StatusOK)
}

func TestAWorkerJoinsARunningUpWithNoFlagsButItsRole(t *testing.T) {
	t.Setenv("BATON_CACHE_DIR", t.TempDir())
	flags := []string{"--engine=sim", "--sim-profile=instant", "--sim-token-bytes=4", "--prefill=0", "--operator-key=operator"}
	b, s := up(t, flags...)
	s.header = http.Header{"Authorization": {"Bearer operator"}}
	added := start(t, "worker", "--role=prefill", "--kv-store=8MiB")
	added.await(`(warm and serving)`)
	testkit.Eventually(t, "the worker is listed", func() bool { return len(s.workers()) == 2 })
	grpc := "--grpc=" + b.await(`gRPC at (\S+)\n`)
	testkit.WantText(t, start(t, "status", grpc, "--api-key=operator", "--check").wantExit(0), "prefill-")
	testkit.WantText(t, start(t, "status", grpc, "--api-key=operator").wantExit(0), "DEVICE TIME", "key-06e55b63")

	for process, says := range map[*baton]string{b: "there is no --api-key-file", added: "does nothing on a worker"} {
		check(t, process.Process.Signal(syscall.SIGHUP))
		process.await("(SIGHUP.*" + says + ")")
	}

	second, _ := up(t, flags...)
	testkit.WantText(t, start(t, "worker", "--role=decode").wantExit(1), "runs 2 times", "--nats")
	check(t, second.Process.Kill())
	second.wantExit(-1)
	start(t, "worker", "--role=decode", "--sim-profile=h100-1b", "--model-name=small").await(`(warm and serving.*simulated h100-1b)`)
}

func TestAWorkerWithTheWrongSecretSaysSoAndDoesNotClaimToServe(t *testing.T) {
	b, _ := startGateway(t, "--nats-listen", freePort, "--cluster-secret=the gateway's own secret")
	flags := []string{"worker", "--role=decode", "--engine=sim", "--sim-profile=instant", "--nats", b.await(`nats=(\S+)\n`)}
	for says, w := range map[string]*baton{
		"the gateway has a cluster secret": start(t, flags...),
		"another cluster secret":           start(t, append(flags, "--cluster-secret=some other long secret")...),
	} {
		w.await(`(no gateway is heard)`)
		if said := w.all.String(); !strings.Contains(said, says) || regexp.MustCompile(`x509|tls://|warm and serving`).MatchString(said) {
			t.Errorf("it says\n%s", said)
		}
	}
}
