//go:build netns && deploy

package e2e

import (
	"cmp"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/services/testkit/servers"
)

// sandbox stands in for a container: a process with its own network, mounts and environment.
type sandbox struct {
	names        []string
	command, env []string
	// mounts gives the source of each path, which lies under /run, /var/cache or /dev/shm.
	mounts map[string]string
	// ready is a URL that must come to answer, with %s for the sandbox's address.
	ready string
}

// runSandboxes gives sandbox i the address 10.9.0.(i+2), and returns once all are ready.
func runSandboxes(t *testing.T, sandboxes []sandbox) (address map[string]string) {
	connectMachines(t)
	address = map[string]string{}
	hosts := "127.0.0.1 localhost\n"
	for i, b := range sandboxes {
		hosts += fmt.Sprintf("10.9.0.%d %s\n", i+2, strings.Join(b.names, " "))
		address[b.names[0]] = fmt.Sprint("10.9.0.", i+2)
	}
	// These variables stand for the content of the images. They also lead to the model, since a sandbox can download nothing.
	image := []string{
		"PATH=" + strings.Join([]string{filepath.Dir(binary()), serverCommands(t), os.Getenv("PATH")}, ":"),
		"BATON_LLAMA_LIB=" + testkit.Library(t), "BATON_CACHE_DIR=/var/cache/baton", "HOME=/var/cache/baton",
		"HF_HUB_OFFLINE=1", "HF_HUB_CACHE=" + hubCache(),
	}
	for i, b := range sandboxes {
		script := "for own in /run /var/cache /dev/shm; do mount -t tmpfs none $own; done"
		script += "\nmount --bind " + writeFile(t, "hosts", hosts) + " /etc/hosts"
		for path, source := range b.mounts {
			script += fmt.Sprintf("\nif [ -d %[1]q ]; then mkdir -p %[2]s; else install -D /dev/null %[2]s; fi", source, path)
			script += fmt.Sprintf("\nmount --bind %q %s", source, path)
		}
		m := newMachine(t, i+2)
		script += "\n" + `exec "$@"`
		enter := []string{"--net", "--target", m.pid, "unshare", "--mount", "--pid", "--kill-child", "sh", "-ec", script, "sh"}
		command := exec.CommandContext(t.Context(), "nsenter", append(enter, b.command...)...)
		command.Env = slices.Concat(image, b.env)
		command.Dir = t.TempDir()
		launch(t, command)
	}
	for _, b := range sandboxes {
		testkit.Eventually(t, b.names[0]+" is ready", func() bool {
			if b.ready == "" {
				return true
			}
			request := testkit.Must(http.NewRequestWithContext(t.Context(), http.MethodGet, fmt.Sprintf(b.ready, address[b.names[0]]), nil))
			response, err := http.DefaultClient.Do(request)
			return err == nil && response.Body.Close() == nil && response.StatusCode == http.StatusOK
		})
	}
	t.Cleanup(http.DefaultClient.CloseIdleConnections)
	return address
}

func hubCache() string {
	home := cmp.Or(os.Getenv("HF_HOME"), filepath.Join(testkit.Must(os.UserCacheDir()), "huggingface"))
	return cmp.Or(os.Getenv("HF_HUB_CACHE"), filepath.Join(home, "hub"))
}

func wantWorkingFleet(t *testing.T, host, key, answer string) {
	s := server{t: t, url: "http://" + host + ":8000", header: http.Header{"Authorization": {"Bearer " + key}}}
	testkit.Eventually(t, "both workers have joined", func() bool { return len(s.workers()) == 2 })
	testkit.WantText(t, start(t, "status", "--check", "--grpc", host+":9000", "--api-key", key).wantExit(0), "handed over")
	_, reply := s.send(http.MethodPost, "/v1/chat/completions", `{"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "temperature": 0,
		"messages": [{"role": "user", "content": "What is the capital of Japan?"}]}`)
	testkit.WantText(t, string(reply), answer)
}

// sandboxOf turns one replica of a workload into a sandbox, as a kubelet would. The sandbox's address ends in number.
func sandboxOf(t *testing.T, m manifest, replica, number int, secret map[string]string) sandbox {
	pod := m.Spec.Template.Spec
	name := fmt.Sprint(m.Metadata.Name, "-", replica)
	c := pod.Containers[0]
	b := sandbox{names: []string{name, name + "." + cmp.Or(m.Spec.ServiceName, "pod")}, mounts: map[string]string{}}
	var variables []string
	expand := func(text string) string { return strings.NewReplacer(variables...).Replace(text) }
	for _, v := range c.Env {
		value := expand(v.Value)
		found := true
		if key := v.From.Secret.Key; key != "" {
			value, found = secret[key]
			if !found && !v.From.Secret.Optional {
				t.Fatalf("the Secret has no %s", key)
			}
		}
		value = cmp.Or(map[string]string{"metadata.name": name, "status.podIP": fmt.Sprint("10.9.0.", number)}[v.From.Field.Path], value)
		if found {
			b.env = append(b.env, v.Name+"="+value)
			variables = append(variables, "$("+v.Name+")", value)
		}
	}
	for _, arg := range slices.Concat(c.Command, c.Args) {
		b.command = append(b.command, expand(arg))
	}
	for _, mount := range c.Mounts {
		b.mounts[mount.Path] = cmp.Or(map[string]string{"cache": testkit.CacheDir()}[mount.Name], t.TempDir())
	}
	for _, init := range pod.Init {
		mount := init.Mounts[0].Path
		hostPaths := strings.NewReplacer("/usr/local/bin/baton", binary(), mount, b.mounts[mount])
		outputOf(t, "sh", "-c", hostPaths.Replace(strings.Join(init.Command, " ")))
	}
	for _, port := range c.Ports {
		if port.Name == c.Readiness.Get.Port {
			b.ready = fmt.Sprintf("http://%%s:%d%s", port.Port, c.Readiness.Get.Path)
		}
	}
	return b
}

func TestDeployTheChartsArgumentsStartACluster(t *testing.T) {
	for engine, answer := range map[string]string{"llamacpp": "Tokyo", "vllm": servers.Script, "sglang": servers.Script} {
		t.Run(engine, func(t *testing.T) {
			all := render(t, "--set=gateway.split=always,decode.settings.slots=4,decode.chunk=512,engine="+engine)
			secret := map[string]string{}
			for key, value := range all[slices.IndexFunc(all, func(m manifest) bool { return m.Kind == "Secret" })].Data {
				secret[key] = string(testkit.Must(base64.StdEncoding.DecodeString(value)))
			}
			var sandboxes []sandbox
			for _, m := range all {
				for replica := range m.Spec.Replicas {
					sandboxes = append(sandboxes, sandboxOf(t, m, replica, len(sandboxes)+2, secret))
				}
			}
			address := runSandboxes(t, sandboxes)
			wantWorkingFleet(t, address["fleet-baton-gateway-0"], secret["operator-key"], answer)
			other := server{t: t, url: "http://" + address["fleet-baton-gateway-1"] + ":8000"}
			if status, _ := other.send(http.MethodGet, "/v1/models", ""); status != http.StatusUnauthorized || len(sandboxes) != 7 {
				t.Errorf("of %d pods, a gateway answers %d without a key", len(sandboxes), status)
			}
			other.header = http.Header{"Authorization": {"Bearer " + secret["api-key"]}}
			reply := fetch[json.RawMessage](other, http.MethodPost, "/v1/completions", `{"prompt": "One, two,"}`)
			testkit.WantText(t, string(reply), `"route":"split"`)
		})
	}
}

func TestDeployComposesArgumentsStartACluster(t *testing.T) {
	var project struct {
		Services map[string]struct {
			Command     []string
			Environment map[string]string
			Volumes     []struct{ Source, Target string }
		}
	}
	config := outputOf(t, "docker-compose", "--file=../deploy/compose/compose.yaml", "config", "--format=json")
	check(t, json.Unmarshal([]byte(config), &project))
	// Under Compose the gateway writes the secret, and the workers wait for its health check. Here all start at once.
	secret := writeFile(t, "cluster-secret", "as the gateway writes it\n")
	volumes := map[string]string{"cache": testkit.CacheDir(), "secret": filepath.Dir(secret)}
	entrypoints := map[string]string{
		"nats": "nats-server", "gateway": "baton", "prefill": "baton", "decode": "baton", "prometheus": "prometheus",
	}
	var sandboxes []sandbox
	for name, service := range project.Services {
		b := sandbox{names: []string{name}, command: append([]string{entrypoints[name]}, service.Command...), mounts: map[string]string{}}
		for variable, value := range service.Environment {
			b.env = append(b.env, variable+"="+value)
		}
		for _, v := range service.Volumes {
			b.mounts[v.Target] = cmp.Or(volumes[v.Source], v.Source)
			_, err := os.Stat(b.mounts[v.Target])
			check(t, err)
		}
		b.ready = map[string]string{"gateway": "http://%s:8000/readyz", "prometheus": "http://%s:9090/-/ready"}[name]
		if entrypoints[name] != "" {
			sandboxes = append(sandboxes, b)
		}
	}
	address := runSandboxes(t, sandboxes)
	wantWorkingFleet(t, address["gateway"], "", "Tokyo")
	prometheus := server{t: t, url: "http://" + address["prometheus"] + ":9090/api/v1/"}
	testkit.Eventually(t, "Prometheus has the request", func() bool {
		return strings.Contains(prometheus.text("query?query=baton_ttft_seconds_count"), "SmolLM2")
	})
	testkit.WantText(t, prometheus.text("rules"), "BatonObjectiveMissed")
	for _, query := range dashboardQueries(t) {
		testkit.WantText(t, prometheus.text("query?query="+url.QueryEscape(query)), `"status":"success"`)
	}
}

func TestDeployTheUnitsArgumentsStartTwoMachines(t *testing.T) {
	settings := testkit.Must(filepath.Abs("../deploy/systemd"))
	credentials := filepath.Dir(writeFile(t, "secret", "the same on both machines\n"))
	keys := writeFile(t, "keys", "the-first-key\n")
	command := func(unit, instance string) string {
		joined := strings.ReplaceAll(string(testkit.Must(os.ReadFile(filepath.Join(settings, unit)))), "\\\n", " ")
		line := regexp.MustCompile(`(?m)^ExecStart=(.*)$`).FindStringSubmatch(joined)[1]
		return strings.NewReplacer("/usr/local/bin/", "", "/etc/baton/keys", keys, "/etc/baton", settings, "%i", instance).Replace(line)
	}
	env := []string{"CREDENTIALS_DIRECTORY=" + credentials, "CACHE_DIRECTORY=" + testkit.CacheDir()}
	gatewayAndDecode := command("baton-gateway.service", "") + " & " + command("baton-worker@.service", "decode")
	address := runSandboxes(t, []sandbox{
		{names: []string{"baton-gateway"}, env: env, ready: "http://%s:8000/readyz", command: []string{"sh", "-c", gatewayAndDecode}},
		{names: []string{"second"}, env: env, command: []string{"sh", "-c", command("baton-worker@.service", "prefill")}},
	})
	check(t, os.WriteFile(keys, []byte("keys:\n  - {key: the-key, operator: true}\n"), 0o600))
	awaitKey(t, "http://"+address["baton-gateway"]+":8000", "the-key", http.StatusOK)
	wantWorkingFleet(t, address["baton-gateway"], "the-key", "Tokyo")
}
