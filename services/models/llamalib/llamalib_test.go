package llamalib_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/baton/baton/services/models/llamalib"
	"github.com/baton/baton/services/term/progress"
	"github.com/baton/baton/services/testkit"
)

var (
	check = testkit.Check
	linux = llamalib.Host{OS: "linux", Arch: "amd64", CPUKind: "a"}
)

// machine is a fake host whose PATH has only the tools that a test gives it. Its libraries are placeholders.
// The end-to-end tests install real ones.
type machine struct {
	*testing.T
	llamalib.Options
	mirror *testkit.Mirror
	tools  string
	output lockedText
}

type lockedText struct {
	sync.Mutex
	bytes.Buffer
}

func (l *lockedText) Write(p []byte) (int, error) {
	l.Lock()
	defer l.Unlock()
	return l.Buffer.Write(p)
}

// placeholders lays a library out as upstream does, with a link to a versioned file.
func placeholders(backend string) []testkit.Entry {
	return []testkit.Entry{
		{Name: "library.1"}, {Name: "llama-server"}, {Name: "libggml-" + backend + ".so"},
		{Name: filepath.Base(llamalib.File("", "llama")), Link: "library.1"},
	}
}

func newMachine(t *testing.T, host llamalib.Host) *machine {
	m := &machine{T: t, tools: t.TempDir(), mirror: testkit.NewMirror(t, placeholders)}
	t.Setenv("PATH", m.tools)
	for _, name := range []string{"CC", "CXX", "CUDACXX"} {
		t.Setenv(name, "")
	}
	t.Setenv("CUDA_HOME", m.tools)
	m.Options = llamalib.Options{
		From: llamalib.Auto, Host: host, CacheDir: t.TempDir(), Progress: progress.To(&m.output),
		ReleaseURL: m.mirror.URL, ManifestSHA256: m.mirror.ManifestSHA256(),
		Check: func(context.Context, string) (int, error) { return 1, nil },
	}
	return m
}

func (m *machine) tool(name, script string) {
	check(m.T, os.WriteFile(filepath.Join(m.tools, name), []byte("#!/bin/sh\nPATH=/usr/bin:/bin\n"+script+"\n"), 0o700))
}

// toolchain installs fake build tools, whose cmake logs its arguments and builds a placeholder.
// It returns the paths of a fake checkout and of the log.
func (m *machine) toolchain() (checkout, log string) {
	log = filepath.Join(m.TempDir(), "log")
	m.tool("make", "")
	m.tool("cc", "")
	m.tool("c++", "")
	m.tool("cmake", fmt.Sprintf(`echo "$*" >>%s; [ "$1" = --build ] || exit 0
		echo '[ 50%%] Building'; mkdir -p "$2/bin"; touch "%s" "$2/bin/$4"`, log, llamalib.File("$2/bin", "llama")))
	return testkit.Files{"CMakeLists.txt": nil, "include/llama.h": nil}.Write(m.T, m.TempDir()), log
}

func (m *machine) ensure() (llamalib.Library, error) { return llamalib.Ensure(m.Context(), m.Options) }

func (m *machine) wantFrom(source llamalib.Source, output ...string) llamalib.Library {
	m.Helper()
	m.output.Reset()
	library, err := m.ensure()
	if err != nil || library.From != source {
		m.Fatalf("got %+v and %v, want one from %q; it said:\n%s", library, err, source, &m.output)
	}
	testkit.WantText(m.T, m.output.String(), output...)
	return library
}

func TestThePinnedManifestIsYzmas(t *testing.T) {
	module := testkit.Must(exec.CommandContext(t.Context(), "go", "list", "-m", "-f", "{{.Dir}}", "github.com/hybridgroup/yzma").Output())
	theirs := testkit.Must(os.ReadFile(filepath.Join(strings.TrimSpace(string(module)), "pkg", "download", "version.go")))
	m := newMachine(t, linux)
	m.ManifestSHA256 = ""
	_, err := m.ensure()
	_, pinned, found := strings.Cut(fmt.Sprint(err), "not the pinned ")
	if !found || !bytes.Contains(theirs, []byte(`"v`+llamalib.Version+"@sha256:"+pinned[:64]+`"`)) || len(m.mirror.Downloads()) > 0 {
		t.Errorf("another manifest gave %v", err)
	}
}

func TestEachMachineGetsItsArchive(t *testing.T) {
	with := func(vendor string) llamalib.Host { return llamalib.Host{OS: "linux", Arch: "amd64", GPUVendor: vendor} }
	cuda := func(variant string) []string {
		return []string{"llama-b12359-bin-ubuntu-cuda-" + variant + ".tar.gz", "cudart-llama-b12359-bin-ubuntu-cuda-" + variant + ".tar.gz"}
	}
	arm := llamalib.Host{OS: "linux", Arch: "arm64"}
	vulkan := []string{"llama-b12359-bin-ubuntu-vulkan-x64.tar.gz"}
	for name, c := range map[string]struct {
		host                 llamalib.Host
		driver, gpus, output string
		want                 []string
	}{
		"a CPU":                      {linux, "", "", "", []string{"llama-b12359-bin-ubuntu-x64.tar.gz"}},
		"an Arm CPU":                 {arm, "", "", "", []string{"llama-v1.0.0-bin-ubuntu-cpu-arm64.tar.gz"}},
		"a Mac":                      {llamalib.Host{OS: "darwin", Arch: "arm64"}, "", "", "", []string{"llama-b12359-bin-macos-arm64.tar.gz"}},
		"an Intel GPU":               {with("Intel"), "", "", "", vulkan},
		"AMD without ROCm":           {with("AMD"), "", "", "rocminfo is missing", vulkan},
		"AMD with ROCm":              {with("AMD"), "rocm", "", "", []string{"llama-b12359-bin-ubuntu-rocm-10.0-x64.tar.gz"}},
		"an H100":                    {with("NVIDIA"), "13.5", "9.0", "", cuda("13.5-x64")},
		"an H100 on an older driver": {with("NVIDIA"), "13.0", "9.0", "supports only CUDA 13.0", cuda("12.8-x64")},
		"an L40S on that driver":     {with("NVIDIA"), "13.0", "8.9", "", cuda("13.5-x64")},
		"an L40S beside a V100":      {with("NVIDIA"), "13.5", "8.9 7.0", "a GPU of this age", cuda("12.8-x64")},
		"an L40S on CUDA 12":         {with("NVIDIA"), "12.4", "8.9", "supports only CUDA 12.4", cuda("12.8-x64")},
		"an A100 on CUDA 12.4":       {with("NVIDIA"), "12.4", "8.0", "cuda-12.8-x64: the driver supports only", vulkan},
		"no nvidia-smi":              {with("NVIDIA"), "", "", "does not say", cuda("12.8-x64")},
		"a GH200": {
			llamalib.Host{OS: "linux", Arch: "arm64", GPUVendor: "NVIDIA"}, "13.5", "9.0", "", cuda("13.5-arm64"),
		},
	} {
		t.Run(name, func(t *testing.T) {
			m := newMachine(t, c.host)
			if c.driver == "rocm" {
				m.tool("rocminfo", "")
			} else if c.driver != "" {
				const script = `[ $# = 0 ] && echo '| Driver Version: 1.2   CUDA Version: %s |' || printf '%%s\n' %s`
				m.tool("nvidia-smi", fmt.Sprintf(script, c.driver, c.gpus))
			}
			library := m.wantFrom(llamalib.Release, c.output)
			if !slices.Equal(m.mirror.Downloads(), c.want) {
				t.Errorf("it downloaded %q", m.mirror.Downloads())
			}
			if _, err := os.Stat(filepath.Join(library.Dir, "libcudart.so")); (err == nil) != (len(c.want) == 2) {
				t.Errorf("looking for the CUDA runtime beside the libraries gave %v", err)
			}
		})
	}
}

func TestAnArchiveThatSeesNoGPUIsSkipped(t *testing.T) {
	m := newMachine(t, llamalib.Host{OS: "linux", Arch: "amd64", GPUVendor: "NVIDIA"})
	m.Check = func(context.Context, string) (int, error) { return 0, nil }
	library := m.wantFrom(llamalib.Release, "cuda-12.8-x64: it sees no GPU", "vulkan-x64: it sees no GPU")
	testkit.WantText(t, library.Describe(), "for the CPU")

	m.Backend = llamalib.CUDA
	testkit.WantText(t, m.wantFrom(llamalib.Release).Describe(), "for CUDA")
}

func TestConcurrentCallersInstallOnce(t *testing.T) {
	m := newMachine(t, linux)
	var libraries [6]llamalib.Library
	var errs [6]error
	var all sync.WaitGroup
	for i := range libraries {
		all.Go(func() { libraries[i], errs[i] = m.ensure() })
	}
	all.Wait()
	check(t, errors.Join(errs[:]...))
	for _, library := range libraries {
		if _, err := os.Stat(llamalib.File(library.Dir, "llama")); err != nil || library != libraries[0] || len(m.mirror.Downloads()) != 1 {
			t.Fatalf("the downloads %q gave %v: %v", m.mirror.Downloads(), libraries, err)
		}
	}
}

func TestAFailedInstallationLeavesNothing(t *testing.T) {
	const name = "llama-b12359-bin-ubuntu-x64.tar.gz"
	with := func(entry testkit.Entry) []byte { return testkit.Archive(t, "", append(placeholders("cpu"), entry)) }
	whole := with(testkit.Entry{Name: "more"})
	for want, content := range map[string][]byte{
		"unexpected EOF":   whole[:len(whole)/2],
		"gzip":             []byte("<html>Sign in first</html>"),
		"escapes":          with(testkit.Entry{Name: "../outside"}),
		"links out":        with(testkit.Entry{Name: "link", Link: "../.."}),
		"does not load":    whole,
		"SHA-256 checksum": whole,
	} {
		m := newMachine(t, linux)
		m.mirror.Replace(name, content, want != "SHA-256 checksum")
		m.ManifestSHA256 = m.mirror.ManifestSHA256()
		m.Check = func(context.Context, string) (int, error) { return 0, errors.New("it does not load") }
		_, err := m.ensure()
		testkit.WantError(t, err, want)
		if left, _ := filepath.Glob(filepath.Join(m.CacheDir, "engines", "*", "*")); len(left) != 1 || filepath.Base(left[0]) != "lock" {
			t.Errorf("%s: the cache holds %q", want, left)
		}
	}
}

func TestAnUnusableCacheIsRebuilt(t *testing.T) {
	m := newMachine(t, linux)
	index := filepath.Join(m.CacheDir, "engines", "llama.cpp-"+llamalib.Version, "installed.json")
	library := m.wantFrom(llamalib.Release)
	for i, damage := range []func() error{
		func() error { return os.RemoveAll(library.Dir) },
		func() error { return os.WriteFile(index, []byte("{"), 0o600) },
		func() error {
			return os.WriteFile(index, []byte(`{"version":1,"current":"release","folders":{"release":"release-1/files"}}`), 0o600)
		},
		func() error {
			broken := library.Dir
			m.Check = func(_ context.Context, dir string) (int, error) {
				if dir == broken {
					return 0, errors.New("it crashes")
				}
				return 0, nil
			}
			return nil
		},
	} {
		check(t, damage())
		library = m.wantFrom(llamalib.Release)
		if len(m.mirror.Downloads()) != i+2 {
			t.Errorf("damage %d: the downloads are %q", i, m.mirror.Downloads())
		}
	}
	if folders, _ := filepath.Glob(filepath.Join(filepath.Dir(index), "release*")); len(folders) != 1 {
		t.Errorf("the cache holds %q", folders)
	}
}

func TestEachSourceSaysWhyItFailed(t *testing.T) {
	m := newMachine(t, linux)
	closed := testkit.Must(new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0"))
	check(t, closed.Close())
	m.ReleaseURL = "http://" + closed.Addr().String()
	_, err := m.ensure()
	testkit.WantError(t, err, "--llama-lib", "- a prebuilt archive: cannot get their list", "- conda-forge's build: none of micromamba",
		"lacks cmake, ninja or make, a C compiler (gcc or clang), a C++ compiler (g++ or clang++), pip")

	m.toolchain()
	m.tool("mamba", "exit 1")
	m.tool("pip", `echo "no index for $*"; exit 1`)
	_, err = m.ensure()
	testkit.WantError(t, err, "mamba finds no llama.cpp 1.x", "no index for download", "--llama-source")

	m.tool("pip", `while [ "$1" != --dest ]; do shift; done; echo other >"$2/llama_cpp_python-0.3.38.tar.gz"`)
	_, err = m.ensure()
	testkit.WantError(t, err, "check what pip downloaded", "SHA-256")

	m.tool("mamba", fmt.Sprintf(`case "$*" in *--dry-run) exit;; esac; mkdir -p "$5/lib"; touch "%s"`, llamalib.File("$5/lib", "llama")))
	conda := m.wantFrom(llamalib.Conda, "Not using a prebuilt archive")
	if m.wantFrom(llamalib.Conda) != conda || m.output.Len() > 0 {
		t.Errorf("a finished installation must come first, without a word; it said %q", &m.output)
	}
}

func TestAnEmptySourceOrAnOutdatedLibraryFallsBack(t *testing.T) {
	m := newMachine(t, linux)
	m.tool("micromamba", "exit 1")
	m.From = llamalib.Conda
	released := m.wantFrom(llamalib.Release, "Not using conda-forge's build: micromamba finds no llama.cpp 1.x")
	wantOneLine := func() {
		t.Helper()
		if strings.Count(m.output.String(), "\n") != 1 || len(m.mirror.Downloads()) != 1 {
			t.Errorf("it downloaded %q, and said:\n%s", m.mirror.Downloads(), &m.output)
		}
	}
	m.wantFrom(llamalib.Release)
	wantOneLine()

	m.From = llamalib.Auto
	m.Dir = testkit.Files{llamalib.File("llama-b9222", "llama"): nil}.Write(t, t.TempDir())
	m.Check = func(_ context.Context, dir string) (int, error) {
		if dir != released.Dir {
			return 0, llamalib.ErrOutdated
		}
		return 0, nil
	}
	m.wantFrom(llamalib.Release, "Not using --llama-lib "+m.Dir, "older than llama.cpp 1.0")
	wantOneLine()

	m.Dir = m.tools
	_, err := m.ensure()
	testkit.WantError(t, err, llamalib.File(m.tools, "llama")+" is missing")
}

func TestTheSourceIsBuiltOnceWithTheBestBackendFound(t *testing.T) {
	m := newMachine(t, llamalib.Host{OS: "linux", Arch: "amd64", GPUVendor: "NVIDIA", CPUKind: "a"})
	checkout, log := m.toolchain()
	m.SourceDir = filepath.Join(t.TempDir(), "link")
	check(t, os.Symlink(checkout, m.SourceDir))
	wantBuilds := func(count int, parts ...string) {
		t.Helper()
		calls := string(testkit.Must(os.ReadFile(log)))
		testkit.WantText(t, calls, parts...)
		if strings.Count(calls, "--build") != count {
			t.Errorf("want %d builds, got:\n%s", count, calls)
		}
	}
	m.wantFrom(llamalib.SourceBuild, "CUDA: nvcc, of the CUDA toolkit, is missing", "Vulkan: glslc", "Building llama.cpp for the CPU")
	m.wantFrom(llamalib.SourceBuild)
	wantBuilds(1, "-S "+testkit.Must(filepath.EvalSymlinks(checkout)), "-DGGML_NATIVE=ON", "--target llama ")

	m.tool("nvcc", "")
	m.Upgrade = true
	m.wantFrom(llamalib.SourceBuild, "Building llama.cpp for CUDA")
	m.wantFrom(llamalib.SourceBuild)
	wantBuilds(2, "-DGGML_CUDA=ON")

	m.Server = true
	if _, ok := m.wantFrom(llamalib.SourceBuild).Server(); !ok {
		t.Error("there is no llama-server")
	}
	wantBuilds(3, "--target llama-server")

	// Another kind of CPU shares the cache.
	m.Upgrade = false
	m.Host.CPUKind = "b"
	m.wantFrom(llamalib.SourceBuild)
	m.Host.CPUKind = "a"
	m.wantFrom(llamalib.SourceBuild)
	wantBuilds(4)

	m.SourceDir = t.TempDir()
	_, err := m.ensure()
	testkit.WantError(t, err, "--llama-source must be a checkout")
}

func TestAdviceNeverNamesTheInstalledBuild(t *testing.T) {
	both := []string{"AVX2", "AVX512"}
	for _, c := range []struct {
		vendor, backend string
		features        []string
		gpus            int
		want            string
	}{
		{"", "cpu", both, 0, ""},
		{"", "cpu", []string{"AVX2"}, 0, "lacks this CPU's AVX512,"},
		{"AMD", "cpu", both, 0, "cannot use the AMD GPU"},
		{"NVIDIA", "cpu", both, 0, "cannot use the NVIDIA GPU"},
		{"NVIDIA", "cuda", both, 0, "is for CUDA but cannot use the NVIDIA GPU here: check the driver"},
		{"NVIDIA", "vulkan", both, 1, "CUDA is usually faster"},
		{"NVIDIA", "cuda", nil, 1, ""},
	} {
		dir := testkit.Files{"libggml-" + c.backend + ".so": nil}.Write(t, t.TempDir())
		for _, from := range []llamalib.Source{"", llamalib.Release, llamalib.Conda, llamalib.SourceBuild} {
			got := llamalib.Host{CPUFeatures: both, GPUVendor: c.vendor}.Advice(llamalib.Library{Dir: dir, From: from}, c.features, c.gpus)
			namesItself := from != "" && strings.Contains(got, "--from "+string(from))
			if !strings.Contains(got, c.want) || (got == "") != (c.want == "") || strings.Contains(got, "\n") || namesItself {
				t.Errorf("%+v from %q gave %q", c, from, got)
			}
		}
	}
}
