package e2e

import (
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"syscall"
	"testing"

	"github.com/baton/baton/services/testkit"
)

func TestSimNeedsNoEngineAndSaysThatItIsSimulated(t *testing.T) {
	flags := []string{
		"--engine=sim", "--sim-token-bytes=64", "--cache-dir=" + t.TempDir(),
		"--kv-disk=8MiB", "--decode-kv-type=q8_0", "--draft-model=h100-1b",
	}
	for _, want := range []string{" sim, simulated", " cached, simulated"} {
		b, _ := up(t, flags...)
		address := "--grpc=" + regexp.MustCompile(`gRPC at (\S+)`).FindStringSubmatch(b.all.String())[1]
		testkit.WantText(t, start(t, "chat", address, "--max-tokens=5", passageOf(600)).wantExit(0), want)
		testkit.WantText(t, start(t, "status", address).wantExit(0),
			"simulated h100-8b", "f16", "q8_0", "of 8.0 MiB", "DESIRED", "and a draft model")
		var status struct{ Replicas []struct{ Ready int } }
		check(t, json.Unmarshal([]byte(start(t, "status", address, "--json").wantExit(0)), &status))
		if len(status.Replicas) != 2 || status.Replicas[1].Ready != 1 {
			t.Errorf("the status is %+v", status)
		}
		check(t, b.Process.Signal(syscall.SIGTERM))
		testkit.WantText(t, b.wantExit(0), "This is a simulation")
	}
}

func TestSimSimulatesTheModelThatIsNamedAndMovesFewBytes(t *testing.T) {
	out := t.TempDir()
	said := start(t, "compare", "--engine=sim", "--model=llama-3.1-70b", "--arms=split,unchunked", "--repeats=1", "--requests=1",
		"--input-tokens=129", "--output-tokens=2", "--out", out).wantExit(0)
	page := string(testkit.Must(os.ReadFile(filepath.Join(out, "report.html"))))
	for _, report := range []string{said, page} {
		testkit.WantText(t, report, "1 prefill worker: simulated h100×4 (llama-3.1-70b)", "2 decode workers: simulated h100×4 (llama-3.1-70b)")
	}
	testkit.WantText(t, string(testkit.Must(os.ReadFile(filepath.Join(out, "profile.json")))), "sim/1/16-bytes")

	b, _ := up(t, "--engine=sim", "--sim-profile=instant", "--model=llama-3.1-70b", "--prefill=0")
	testkit.WantText(t, b.all.String(), "simulates instant, so --model llama-3.1-70b is not used")
}

func passageOf(length int) string {
	text := make([]byte, length)
	for i, token := range testkit.Prompt(1, length) {
		text[i] = byte('a' + token%26)
	}
	return string(text)
}

func TestADraftModelOfAnotherFamilyIsRefused(t *testing.T) {
	said := start(t, "up", "--http=127.0.0.1:0", "--grpc=127.0.0.1:0",
		"--model", testkit.Tiny{}.Write(t), "--draft-model", testkit.DefaultModel(t, "q8_0")).wantExit(1)
	testkit.WantText(t, said, "--draft-model", "vocabularies differ")
}
