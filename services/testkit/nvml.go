package testkit

import (
	_ "embed"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

//go:embed standin/nvml.c
var nvmlSource string

// NVML is the folder of a fake libnvidia-ml, which is compiled from standin/nvml.c.
type NVML string

// BuildNVML compiles the fake library against the header that go-nvml binds.
func BuildNVML(t testing.TB) NVML {
	n := NVML(t.TempDir())
	list := exec.CommandContext(t.Context(), "go", "list", "-m", "-f", "{{.Dir}}", "github.com/NVIDIA/go-nvml")
	module := strings.TrimSpace(string(Must(list.Output())))
	compile := exec.CommandContext(t.Context(), "cc", "-shared", "-fPIC", "-Wall", "-Werror", "-I", filepath.Join(module, "pkg", "nvml"),
		fmt.Sprintf("-DSTEERING=%q", n), "-o", n.Library(), "-x", "c", "-")
	compile.Stdin = strings.NewReader(nvmlSource)
	if output, err := compile.CombinedOutput(); err != nil {
		t.Fatalf("compile the stand-in for NVML: %v\n%s", err, output)
	}
	return n
}

// Library returns the path of the shared object.
func (n NVML) Library() string { return filepath.Join(string(n), "libnvidia-ml.so.1") }

// Steer controls a fake GPU. The kind "throttle" sets its mask of throttle reasons, and "xid" raises an XID error.
func (n NVML) Steer(t testing.TB, kind string, gpu, value int) {
	path := filepath.Join(string(n), fmt.Sprintf("%s-%d", kind, gpu))
	Check(t, os.WriteFile(path+".new", fmt.Append(nil, value), 0o600))
	Check(t, os.Rename(path+".new", path))
}
