//go:build netns && deploy

package e2e

import (
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/baton/baton/services/testkit"
)

const chart = "../deploy/helm/baton"

func tool(t *testing.T, command ...string) *baton {
	return launch(t, exec.CommandContext(t.Context(), command[0], command[1:]...))
}

func outputOf(t *testing.T, command ...string) string {
	t.Helper()
	b := tool(t, command...)
	b.wantExit(0)
	return b.stdout.String()
}

func writeFile(t *testing.T, name, content string) string {
	return filepath.Join(testkit.Files{name: []byte(content)}.Write(t, t.TempDir()), name)
}

// manifest is what these tests read of a rendered object.
type manifest struct {
	Kind     string
	Metadata struct{ Name string }
	Data     map[string]string
	Spec     struct {
		Replicas    int
		ServiceName string `yaml:"serviceName"`
		Template    struct {
			Spec struct {
				Init       []container `yaml:"initContainers"`
				Containers []container
			}
		}
	}
}

type container struct {
	Command, Args []string
	Env           []struct {
		Name, Value string
		From        struct {
			Field struct {
				Path string `yaml:"fieldPath"`
			} `yaml:"fieldRef"`
			Secret struct {
				Key      string
				Optional bool
			} `yaml:"secretKeyRef"`
		} `yaml:"valueFrom"`
	}
	Ports []struct {
		Name string
		Port int `yaml:"containerPort"`
	}
	Readiness struct {
		Get struct{ Path, Port string } `yaml:"httpGet"`
	} `yaml:"readinessProbe"`
	Mounts []struct {
		Name string
		Path string `yaml:"mountPath"`
	} `yaml:"volumeMounts"`
}

func render(t *testing.T, values ...string) (all []manifest) {
	documents := yaml.NewDecoder(strings.NewReader(outputOf(t, append([]string{"helm", "template", "fleet", chart}, values...)...)))
	for {
		var m manifest
		err := documents.Decode(&m)
		if errors.Is(err, io.EOF) {
			return all
		}
		check(t, err)
		all = append(all, m)
	}
}

// startKubernetes returns the flag by which helm and kubectl reach an API server with no nodes.
func startKubernetes(t *testing.T) (kubeconfig string) {
	connectMachines(t)
	dir := t.TempDir()
	der := x509.MarshalPKCS1PrivateKey(testkit.Must(rsa.GenerateKey(nil, 2048)))
	key := pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: der})
	keyFile := writeFile(t, "key.pem", string(key))
	tool(t, "etcd", "--data-dir", filepath.Join(dir, "etcd"))
	tool(t, "kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", "--bind-address=127.0.0.1", "--advertise-address=10.9.0.1",
		"--cert-dir="+dir, "--service-account-issuer=https://127.0.0.1",
		"--service-account-key-file="+keyFile, "--service-account-signing-key-file="+keyFile,
		"--service-cluster-ip-range=10.96.0.0/16", "--token-auth-file="+writeFile(t, "tokens.csv", "token,admin,admin,system:masters\n"))
	config := writeFile(t, "config", `{apiVersion: v1, kind: Config, current-context: c,
  contexts: [{name: c, context: {cluster: c, user: u}}], users: [{name: u, user: {token: token}}],
  clusters: [{name: c, cluster: {server: "https://127.0.0.1:6443", insecure-skip-tls-verify: true}}]}`)
	t.Setenv("KUBECACHEDIR", t.TempDir())
	testkit.Eventually(t, "Kubernetes is ready", func() bool {
		return exec.CommandContext(t.Context(), "kubectl", "--kubeconfig="+config, "get", "namespace", "default").Run() == nil
	})
	definitions := []string{"kubectl", "--kubeconfig=" + config, "create"}
	for _, file := range filepath.SplitList(os.Getenv("CHART_CRDS")) {
		definitions = append(definitions, "--filename", file)
	}
	outputOf(t, definitions...)
	outputOf(t, "kubectl", "--kubeconfig="+config, "wait", "--for=condition=Established", "crd", "--all")
	return "--kubeconfig=" + config
}

// everythingElse sets the values that no example sets.
const everythingElse = `
image: {tag: "1.0", pullSecrets: [{name: registry}]}
gateway:
  keysSecret: keys
  tlsSecret: tls
  settings: {key-tokens-per-minute: 20000000, cors-origin: ["https://a.example", "https://b.example"]}
  service: {type: LoadBalancer, annotations: {a: b}}
  env: [{name: A, value: b}]
prefill: {replicas: 0}
decode: {chunk: off, gpu: {count: 1, resource: amd.com/gpu}, nodeSelector: {a: b}, resources: {limits: {memory: 1Gi}}}
nats: {urlFromSecret: true}
secrets: {existing: own}
modelCache: {hostPath: /models}
networkPolicy: {clients: [{namespaceSelector: {}}]}
monitoring: {serviceMonitor: true, alerts: true, labels: {release: prometheus}, otlpEndpoint: "http://collector:4318"}
`

func TestDeployEveryObjectIsAcceptedByKubernetes(t *testing.T) {
	kubeconfig := startKubernetes(t)
	planned := t.TempDir()
	start(t, "plan", "--gpu-type=h100", "--rate=4", "--requests=200", "--fleet=1:1", "--out", planned).wantExit(0)
	examples := testkit.Must(filepath.Glob("../deploy/helm/examples/*.yaml"))
	others := []string{writeFile(t, "none.yaml", ""), writeFile(t, "all.yaml", everythingElse), filepath.Join(planned, "values.yaml")}
	for i, values := range append(examples, others...) {
		outputOf(t, "helm", "lint", "--strict", chart, "--values", values)
		rendered := writeFile(t, "rendered.yaml", outputOf(t, "helm", "template", fmt.Sprint("fleet-", i), chart, "--values", values))
		// The API server decodes each object into its type, and refuses a field that is unknown or comes twice.
		said := tool(t, "kubectl", kubeconfig, "create", "--validate=strict", "--warnings-as-errors", "--filename", rendered).wantExit(0)
		testkit.WantText(t, said, "deployment.apps/", "poddisruptionbudget.policy/", "networkpolicy.networking.k8s.io/")
	}

	outputOf(t, "kubectl", kubeconfig, "label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted")
	var secrets []string
	for _, replicas := range []string{"1", "2"} {
		said := tool(t, "helm", kubeconfig, "upgrade", "--install", "kept", chart, "--set=decode.replicas="+replicas).wantExit(0)
		if strings.Contains(said, "PodSecurity") {
			t.Error(said)
		}
		secrets = append(secrets, outputOf(t, "kubectl", kubeconfig, "get", "secret", "kept-baton-secrets", "--output=jsonpath={.data}"))
	}
	if secrets[0] != secrets[1] || !strings.Contains(secrets[0], "cluster-secret") {
		t.Errorf("an upgrade made %s of %s", secrets[1], secrets[0])
	}
}

func TestDeployBadValuesAreNamed(t *testing.T) {
	for value, want := range map[string]string{
		"decode.replica=2":                "replica",
		"engine=vllm,decode.chunk=128":    "server.slots",
		"engine=tgi":                      "engine",
		"gateway.ttft=1000":               "ttft",
		"decode.urls={http://a}":          "needs the engine vllm or sglang",
		"engine=vllm,kvType=q8_0":         "--kv-cache-dtype",
		"decode.autoscaling.enabled=true": "serviceMonitor",
	} {
		testkit.WantText(t, tool(t, "helm", "template", chart, "--set", value).wantExit(1), want)
	}
}
