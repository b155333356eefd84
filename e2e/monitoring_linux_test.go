//go:build netns && deploy

package e2e

import (
	"encoding/json"
	"net/http"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/baton/baton/services/testkit"
)

func dashboardQueries(t *testing.T) (queries []string) {
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	check(t, json.Unmarshal(testkit.Must(os.ReadFile(chart+"/files/dashboard.json")), &dashboard))
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries = append(queries, strings.NewReplacer("$job", ".*", "$model", ".*", "$__rate_interval", "1m").Replace(target.Expr))
		}
	}
	if len(queries) < 20 {
		t.Fatalf("the dashboard has only %q", queries)
	}
	return queries
}

func TestDeployTheAlertsFire(t *testing.T) {
	testkit.WantText(t, outputOf(t, "promtool", "test", "rules", "testdata/alerts_test.yaml"), "SUCCESS")
	tested := string(testkit.Must(os.ReadFile("testdata/alerts_test.yaml")))
	for _, alert := range regexp.MustCompile(`alert: (\w+)`).FindAllSubmatch(testkit.Must(os.ReadFile(chart+"/files/alerts.yaml")), -1) {
		testkit.WantText(t, tested, string(alert[1]))
	}
}

func TestDeployEveryMetricThatIsNamedIsInAScrape(t *testing.T) {
	connectMachines(t)
	f := newGPUFleet(t, map[string]string{"prefill": "GPU-l40s", "decode": "GPU-h200"})
	f.ask(1, 4)
	startVLLMWorker(t, f.nats)
	testkit.Eventually(t, "it has joined", func() bool { return len(f.workers()) == 3 })
	// The vLLM model has no prefill worker, so this request counts as a fallback.
	fetch[completion](f.server, http.MethodPost, "/v1/completions", `{"model": "org/served", "prompt": "Hello"}`)
	f.awaitMetric("baton_gpu_sm_ratio{")
	f.awaitMetric("baton_engine_waiting{")
	scrape := f.text("/metrics")

	rendered := outputOf(t, "helm", "template", chart, "--values=../deploy/helm/examples/vllm-nixl.yaml")
	named := strings.Join(dashboardQueries(t), "\n") + rendered
	for _, selector := range regexp.MustCompile(`(baton_[a-z_]+)(\{[^}]*\})?`).FindAllStringSubmatch(named, -1) {
		series := strings.Join(regexp.MustCompile(`(?m)^`+selector[1]+`[{ ].*`).FindAllString(scrape, -1), "\n")
		if series == "" {
			t.Errorf("no scrape has %s", selector[1])
		}
		for _, label := range regexp.MustCompile(`(\w+)!?=`).FindAllStringSubmatch(selector[2], -1) {
			// Prometheus adds job and namespace when it scrapes.
			if name := label[1]; name != "job" && name != "namespace" && !strings.Contains(series, name+`="`) {
				t.Errorf("%s has no label %s", selector[1], name)
			}
		}
	}
}
