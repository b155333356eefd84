//go:build netns && deploy

package e2e

import (
	"os/exec"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/baton/baton/services/testkit"
)

func TestDeployAReleaseRunsOutsideTheCheckout(t *testing.T) {
	connectMachines(t)
	out := t.TempDir()
	t.Setenv("PLATFORMS", "linux/"+runtime.GOARCH)
	t.Setenv("HF_HUB_OFFLINE", "1")
	testkit.WantText(t, tool(t, "../deploy/release.sh", "1.2").wantExit(2), "usage")
	// A cold build can take longer than a test waits for anything else.
	if said, err := exec.CommandContext(t.Context(), "../deploy/release.sh", "v1.2.3", out).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, said)
	}
	unpacked := filepath.Join(out, "baton-1.2.3-linux-"+runtime.GOARCH)
	const script = `cd "$1"; sha256sum --check SHA256SUMS; tar xf *.tar.gz
		cd "$2"; ./baton version; ./baton demo; helm template deploy/helm/baton`
	said := outputOf(t, "sh", "-ec", script, "sh", out, unpacked)
	testkit.WantText(t, said, ".tar.gz: OK", "baton 1.2.3\n", "NVML:      built in", "Route: split", `"baton:1.2.3"`)
}
