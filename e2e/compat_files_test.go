package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/baton/baton/e2e/compat"
	"github.com/baton/baton/services/testkit"
)

// userFolder is a temporary copy of compat/inputs. Commands run in it, so that no result holds a path of this machine.
type userFolder struct {
	t   *testing.T
	dir string
}

func newUserFolder(t *testing.T) userFolder {
	f := userFolder{t: t, dir: t.TempDir()}
	check(t, os.CopyFS(f.dir, os.DirFS("compat/inputs")))
	return f
}

func (f userFolder) start(args ...string) *baton {
	command := exec.CommandContext(f.t.Context(), binary(), args...)
	command.Dir = f.dir
	command.Env = append(os.Environ(), "SERVER="+binary())
	return launch(f.t, command)
}

func (f userFolder) up(args ...string) server {
	return server{t: f.t, url: f.start(append([]string{"up"}, args...)...).await(`Ready: OpenAI at (\S+)/v1, `)}
}

// run returns the standard output of a command that must succeed.
func (f userFolder) run(args ...string) []byte {
	b := f.start(args...)
	b.wantExit(0)
	return []byte(b.stdout.String())
}

func (f userFolder) read(name string) []byte {
	return testkit.Must(os.ReadFile(filepath.Join(f.dir, name)))
}

// jsonField returns the JSON of one field of a JSON object.
func jsonField(t *testing.T, object []byte, field string) []byte {
	t.Helper()
	var fields map[string]json.RawMessage
	check(t, json.Unmarshal(object, &fields))
	if fields[field] == nil {
		t.Fatalf("%s is missing from %s", field, object)
	}
	return fields[field]
}

// TestCompatSettingsKeysAndSimProfile checks that these files have the same effects as they had on each release.
func TestCompatSettingsKeysAndSimProfile(t *testing.T) {
	f := newUserFolder(t)
	s := f.up("--config=settings.yaml")
	effects := compat.Inventory{}
	const question = `{"model": "other", "prompt": "Hi", "max_tokens": 6, "temperature": 0}`
	for _, key := range []string{"plain", "0123", "one-request", "few-tokens", "operator", "unknown"} {
		s.header = http.Header{"Authorization": {"Bearer " + key}}
		for _, attempt := range []string{"first", "second"} {
			status, content := s.send(http.MethodPost, "/v1/completions", question)
			effects.Add("key "+key, fmt.Sprintf("%s=%d", attempt, status))
			if status == http.StatusOK {
				effects.Add("key "+key, "class="+string(jsonField(t, jsonField(t, content, "baton"), "class")))
				effects.AddValues(t, "answer", jsonField(t, content, "choices"))
			}
		}
		status, _ := s.send(http.MethodGet, "/baton/v1/activity", "")
		effects.Add("key "+key, fmt.Sprintf("activity=%d", status))
	}

	s.header = http.Header{"Authorization": {"Bearer operator"}}
	for _, w := range fetch[struct{ Workers []json.RawMessage }](s, http.MethodGet, "/baton/v1/workers", "").Workers {
		for _, field := range []string{"model", "capacity", "fingerprint", "vocabulary_size"} {
			effects.AddValues(t, "worker "+string(jsonField(t, w, "id")), fmt.Appendf(nil, "{%q: %s}", field, jsonField(t, w, field)))
		}
	}
	effects.Add("objectives", regexp.MustCompile(`(?m)^baton_objective_seconds.*`).FindAllString(s.text("/metrics"), -1)...)

	s = f.up("--config=settings.yaml", "--api-key-file=keys.txt", "--prefill=0", "--decode=1", "--split=never")
	for _, key := range []string{"plain", "0123", "operator"} {
		s.header = http.Header{"Authorization": {"Bearer " + key}}
		status, _ := s.send(http.MethodGet, "/v1/models", "")
		effects.Add("keys.txt", fmt.Sprintf("%s=%d", key, status))
	}
	for _, release := range compat.Releases(t, "compat") {
		release.Check(t, "settings-effects", effects)
	}
}

// The fields of a result that say when and where it was made. They are absent on some machines, and differ on every run.
var originFields = []string{"time", "build", "os", "cpu", "cores"}

// TestCompatResults checks that results which a release wrote are read with the same values, and that new results have the same fields.
func TestCompatResults(t *testing.T) {
	for _, release := range compat.Releases(t, "compat") {
		f := newUserFolder(t)
		s := f.up("--engine=sim", "--sim-token-bytes=16", "--split=always", "--speculate=off", "--http", freePort, "--grpc", freePort)
		load := []string{"--input-tokens=130", "--output-tokens=3", "--ttft=1h", "--tpot=1h"}
		bench := append([]string{"bench", "--url", s.url, "--requests=5"}, load...)
		compare := append([]string{"compare", "--arms=none", "--requests=2", "--repeats=1", "--out=compare",
			"--command=split=./serve.sh {port} always", "--command=colocated=./serve.sh {port} never"}, load...)
		if compat.Recording() {
			f.run(append(bench, "--out=bench")...)
			f.run(compare...)
			f.keep(release, "bench/result.json", "bench/profile.json", "compare/runs/*")
			check(t, os.WriteFile(release.Path("files/printed-catalogue.yaml"), f.run("plan", "--print-catalogue"), 0o644))
			check(t, os.RemoveAll(filepath.Join(f.dir, "bench")))
			check(t, os.RemoveAll(filepath.Join(f.dir, "compare")))
		}
		check(t, os.CopyFS(f.dir, os.DirFS(release.Path("files"))))
		values := compat.Inventory{}

		// On a busy machine this run may be slower than its baseline, which gives the exit status 2 and a whole result.
		rerun := f.start(append(bench, "--baseline=bench", "--out=bench-again")...)
		testkit.Receive(t, "bench to end", rerun.ended)
		if rerun.ProcessState.ExitCode() != 2 {
			rerun.wantExit(0)
		}
		values.AddValues(t, "baseline", jsonField(t, f.read("bench-again/result.json"), "changes"), "after", "difference", "verdict")
		if strings.Contains(rerun.all.String(), "another workload") {
			t.Error("the baseline's workload is not recognised")
		}

		// Both runs are stored, so compare measures nothing, and must come to the release's figures and profile.
		f.run(compare...)
		values.AddValues(t, "compare", jsonField(t, f.read("compare/result.json"), "settings"), "text", "question")
		values.AddValues(t, "compare/profile.json", f.read("compare/profile.json"), originFields...)

		for name, source := range map[string][]string{
			"profile":           {"--profile=bench"},
			"catalogue":         {"--catalogue=catalogue.yaml", "--model=own", "--gpu-type=own"},
			"printed-catalogue": {"--catalogue=printed-catalogue.yaml", "--model=llama-3.1-8b", "--gpu-type=h100"},
		} {
			f.run(append([]string{"plan", "--rate=5", "--requests=20", "--fleet=1:1", "--out=plan-" + name}, source...)...)
			values.AddValues(t, "plan from "+name, jsonField(t, f.read("plan-"+name+"/plan.json"), "setup"), originFields...)
		}
		release.Check(t, "values-read", values)

		check(t, os.WriteFile(filepath.Join(f.dir, "probe.json"), f.run("probe", "--url", s.url, "--ttft=1h", "--itl=1h", "--json"), 0o600))
		release.Check(t, "fields-written", f.fieldsOf(
			"bench-again/result.json", "bench-again/profile.json", "bench-again/requests.csv",
			"compare/result.json", "compare/requests.csv", "compare/runs.csv", "compare/summary.csv",
			"plan-catalogue/plan.json", "plan-catalogue/values.yaml", "probe.json"))
	}
}

// keep copies the files that match some patterns into a release's record.
func (f userFolder) keep(release compat.Release, patterns ...string) {
	files := testkit.Files{}
	for _, pattern := range patterns {
		for _, path := range testkit.Must(filepath.Glob(filepath.Join(f.dir, pattern))) {
			name := testkit.Must(filepath.Rel(f.dir, path))
			files[name] = f.read(name)
		}
	}
	files.Write(f.t, release.Path("files"))
}

// fieldsOf notes the fields of JSON and YAML files, and the columns of CSV files.
func (f userFolder) fieldsOf(names ...string) compat.Inventory {
	// Workers are protos, whose fields `buf breaking` holds in place, and which leave out whatever happens to be 0.
	except := []string{"workers", "cpu"}
	fields := compat.Inventory{}
	for _, name := range names {
		content := f.read(name)
		switch filepath.Ext(name) {
		case ".csv":
			header, _, _ := strings.Cut(string(content), "\n")
			fields.Add(name, strings.Split(header, ",")...)
		case ".yaml":
			var document any
			check(f.t, yaml.Unmarshal(content, &document))
			fields.AddFields(f.t, name, testkit.Must(json.Marshal(document)))
		default:
			fields.AddFields(f.t, name, content, except...)
			fields.Add(name, "version="+string(jsonField(f.t, content, "version")))
		}
	}
	return fields
}
