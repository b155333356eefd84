package e2e

import (
	"context"
	"encoding/json"
	"log"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/services/testkit/servers"
)

// serverNames maps the programs that start vLLM and SGLang to their engines. Under such a name, the test binary acts as that server.
var serverNames = map[string]string{"vllm": "vllm", "python3": "sglang"}

// serverCommands returns a folder with a link to the test binary for each of serverNames.
func serverCommands(t *testing.T) string {
	dir := t.TempDir()
	for name := range serverNames {
		check(t, os.Symlink(testkit.Must(os.Executable()), filepath.Join(dir, name)))
	}
	return dir
}

// runAsServer runs a stand-in for vLLM or SGLang, which takes the real server's arguments and variables.
func runAsServer(engine string) {
	given := func(name, defaultValue string) string {
		if i := slices.IndexFunc(os.Args, func(arg string) bool { return strings.HasPrefix(arg, name+"=") }); i >= 0 {
			return os.Args[i][len(name)+1:]
		}
		return defaultValue
	}
	if slices.ContainsFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "BATON_") }) {
		log.Fatal("the server was given Baton's variables")
	}
	c := servers.Config{
		Engine:      engine,
		Model:       given("--served-model-name", "org/served"),
		OnViolation: log.Fatalf,
		Incremental: slices.Contains(os.Args, "--incremental-streaming-output"),
	}
	host := given("--host", "127.0.0.1")
	side := net.JoinHostPort(host, given("--disaggregation-bootstrap-port", "0"))
	c.Role = given("--disaggregation-mode", "")
	if engine == "vllm" {
		var transfer struct {
			Role string `json:"kv_role"`
		}
		if err := json.Unmarshal([]byte(given("--kv-transfer-config", "{}")), &transfer); err != nil {
			log.Fatal(err)
		}
		c.Role = map[string]string{"kv_producer": "prefill", "kv_consumer": "decode"}[transfer.Role]
		if c.Role != "" {
			c.SideHost = os.Getenv("VLLM_NIXL_SIDE_CHANNEL_HOST")
			side = net.JoinHostPort(c.SideHost, os.Getenv("VLLM_NIXL_SIDE_CHANNEL_PORT"))
		}
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	c.API = testkit.Must(new(net.ListenConfig).Listen(ctx, "tcp", net.JoinHostPort(host, given("--port", "8000"))))
	c.Side = testkit.Must(new(net.ListenConfig).Listen(ctx, "tcp", side))
	defer servers.Start(c).Close()
	log.Printf("the server's process is %d.", os.Getpid())
	<-ctx.Done()
}

func startVLLMWorker(t *testing.T, nats string) *baton {
	address := unusedAddress(t)
	_, port, _ := net.SplitHostPort(address)
	return start(t, "worker", "--role=decode", "--engine=vllm", "--engine-url=http://"+address+"/v1", "--nats=nats://"+nats,
		"--", filepath.Join(serverCommands(t), "vllm"), "--port="+port)
}

func TestAWorkerAndItsServerEndTogether(t *testing.T) {
	nats := unusedAddress(t)
	t.Setenv("BATON_CLUSTER_SECRET", "no server may see this")
	_, s := startGateway(t, "--nats-listen", nats)
	for _, ending := range []string{"the worker stops", "the server is killed", "the worker is killed"} {
		w := startVLLMWorker(t, nats)
		child := testkit.Must(strconv.Atoi(w.await(`process is (\d+)\.`)))
		probes := server{t: t, url: "http://" + w.await(`metrics=(\S+)\n`)}
		testkit.Eventually(t, "it is ready", func() bool { return probes.text("/readyz") == "ready\n" && len(s.workers()) == 1 })
		got := fetch[completion](s, "POST", "/v1/chat/completions", `{"model": "org/served", "messages": [{"role": "user", "content": "Hi"}]}`)
		if got.Baton.Route != "local" {
			t.Errorf("got %+v", got)
		}
		switch ending {
		case "the worker stops":
			check(t, w.Process.Signal(syscall.SIGTERM))
			w.wantExit(0)
		case "the server is killed":
			check(t, syscall.Kill(child, syscall.SIGKILL))
			testkit.WantText(t, w.wantExit(1), "vllm ended (signal: killed)")
		case "the worker is killed":
			check(t, w.Process.Kill())
			testkit.Eventually(t, "the server has ended", func() bool { return !alive(t, child) })
		}
		if alive(t, child) {
			t.Errorf("%s, and the server is still there", ending)
		}
		testkit.Eventually(t, "it has left", func() bool { return len(s.workers()) == 0 })
	}
}

func TestFlagsThatDoNotSuitAnEngineAreNamed(t *testing.T) {
	for want, args := range map[string][]string{
		"baton worker --engine vllm": {"up", "--engine=vllm", "--http", freePort, "--grpc", freePort},
		"--engine-url must be":       {"worker", "--role=decode", "--engine=sglang"},
		"need --engine vllm":         {"worker", "--role=decode", "--engine-url=http://127.0.0.1:1"},
		"--kv-disk is not for":       {"worker", "--role=decode", "--engine=vllm", "--engine-url=http://127.0.0.1:1", "--kv-disk=1GiB"},
		"start no-such-server: exec:": {
			"worker", "--role=decode", "--engine=vllm", "--engine-url=http://" + unusedAddress(t), "--nats=nats://" + unusedAddress(t),
			"--", "no-such-server",
		},
	} {
		testkit.WantText(t, start(t, args...).wantExit(1), want)
	}
}
