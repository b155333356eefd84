package llamalib

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"time"

	"github.com/shirou/gopsutil/v4/mem"

	"github.com/baton/baton/services/host/cache"
)

const (
	configureTimeout = 10 * time.Minute
	// compileTimeout allows for compiling CUDA's kernels on a small machine.
	compileTimeout = 4 * time.Hour
	// bytesPerJob is the memory to allow for each compiler process.
	bytesPerJob = 2 << 30
)

// sourceBuild compiles llama.cpp for this machine's CPU and one backend.
type sourceBuild struct {
	Options
	backend Backend
	pip     string
}

func sourceCandidates(o Options, backends []Backend) ([]candidate, error) {
	pip := findTool("pip3", "pip")
	if missing := missingTools(o.SourceDir == "" && pip == ""); len(missing) > 0 {
		return nil, fmt.Errorf("this machine lacks %s", strings.Join(missing, ", "))
	}
	origin := ""
	if o.SourceDir != "" {
		o.SourceDir = realPath(o.SourceDir)
		// The stamp is part of the candidate's name, so that a checkout which moves to a version with another API is built again.
		stamp, err := cache.Stamp([]string{filepath.Join(o.SourceDir, "CMakeLists.txt"), filepath.Join(o.SourceDir, "include", "llama.h")})
		if err != nil {
			return nil, fmt.Errorf("--llama-source must be a checkout of llama.cpp: %w", err)
		}
		origin = fmt.Sprintf("-%08x", crc32.ChecksumIEEE([]byte(stamp)))
	}
	var candidates []candidate
	for _, backend := range backends {
		b := sourceBuild{Options: o, backend: backend, pip: pip}
		flags, missing := b.backendFlags()
		candidates = append(candidates, candidate{
			installation: installation{
				Name: fmt.Sprintf("%s-%s-%s%s", SourceBuild, backend, o.Host.CPUKind, origin),
				From: SourceBuild, CPU: o.Host.CPUKind, SourceDir: o.SourceDir,
			},
			label:    "a build for " + backend.name(),
			needsGPU: backend != CPU && backend != Metal,
			unusable: missing,
			fill:     func(ctx context.Context, folder string) error { return b.run(ctx, folder, flags) },
		})
	}
	return candidates, nil
}

// realPath resolves symbolic links, because llama.cpp's CMake files loop for ever in a submodule that is reached through a link.
func realPath(path string) string {
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		path = resolved
	}
	absolute, _ := filepath.Abs(path)
	return cmp.Or(absolute, path)
}

// missingTools lists all missing tools that any build needs, so that the user can install them in one go.
func missingTools(lacksPip bool) (missing []string) {
	for _, tool := range []struct {
		description string
		programs    []string
	}{
		{"cmake", []string{"cmake"}},
		{"ninja or make", []string{"ninja", "make"}},
		{"a C compiler (gcc or clang)", []string{firstWord(os.Getenv("CC")), "cc", "gcc", "clang"}},
		{"a C++ compiler (g++ or clang++)", []string{firstWord(os.Getenv("CXX")), "c++", "g++", "clang++"}},
	} {
		if findTool(tool.programs...) == "" {
			missing = append(missing, tool.description)
		}
	}
	if lacksPip {
		missing = append(missing, "pip (or a checkout of llama.cpp, named by --llama-source)")
	}
	return missing
}

func firstWord(text string) string {
	word, _, _ := strings.Cut(text, " ")
	return word
}

// backendFlags returns CMake's flags for the backend, or an error that names a tool which the backend needs and the machine lacks.
func (b sourceBuild) backendFlags() ([]string, error) {
	enable := "-DGGML_" + strings.ToUpper(b.backend.ggmlName()) + "=ON"
	switch b.backend {
	case CUDA:
		nvcc := findTool(os.Getenv("CUDACXX"), "nvcc", filepath.Join(cmp.Or(os.Getenv("CUDA_HOME"), "/usr/local/cuda"), "bin", "nvcc"))
		if nvcc == "" {
			return nil, errors.New("nvcc, of the CUDA toolkit, is missing")
		}
		return []string{enable, "-DCMAKE_CUDA_COMPILER=" + nvcc}, nil
	case ROCm:
		if findTool("hipconfig", "/opt/rocm/bin/hipconfig") == "" {
			return nil, errors.New("hipconfig, of ROCm, is missing")
		}
	case Vulkan:
		if findTool("glslc") == "" {
			return nil, errors.New("glslc, of the Vulkan SDK, is missing")
		}
	case CPU:
		return []string{"-DGGML_METAL=OFF"}, nil
	}
	return []string{enable}, nil
}

func (b sourceBuild) run(ctx context.Context, folder string, backendFlags []string) (err error) {
	scratch := filepath.Join(folder, "scratch")
	if err := os.Mkdir(scratch, 0o755); err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(scratch) }()
	source := b.SourceDir
	if source == "" {
		source, err = fetchSource(ctx, b.pip, scratch, b.Progress)
		if err != nil {
			return err
		}
	}
	tree := filepath.Join(scratch, "build")
	if err := b.configure(ctx, source, tree, backendFlags); err != nil {
		return err
	}
	if err := b.compile(ctx, tree); err != nil {
		return err
	}
	return os.Rename(filepath.Join(tree, "bin"), filepath.Join(folder, librariesFolder))
}

func (b sourceBuild) configure(ctx context.Context, source, tree string, backendFlags []string) error {
	withServer := "OFF"
	if b.Server {
		withServer = "ON"
	}
	args := []string{
		"cmake", "-S", source, "-B", tree, "-DCMAKE_BUILD_TYPE=Release", "-DBUILD_SHARED_LIBS=ON", "-DGGML_NATIVE=ON",
		// The libraries must find each other after they have left the build tree.
		"-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON",
		"-DLLAMA_BUILD_COMMON=" + withServer, "-DLLAMA_BUILD_TOOLS=" + withServer, "-DLLAMA_BUILD_SERVER=" + withServer,
		"-DLLAMA_BUILD_TESTS=OFF", "-DLLAMA_BUILD_EXAMPLES=OFF", "-DLLAMA_BUILD_APP=OFF", "-DLLAMA_USE_PREBUILT_UI=OFF", "-DLLAMA_OPENSSL=OFF",
	}
	if b.Host.OS == "darwin" {
		args = append(args, "-DCMAKE_BUILD_RPATH=@loader_path")
	}
	if findTool("ninja") != "" {
		args = append(args, "-G", "Ninja")
	}
	return command{args: append(args, backendFlags...), timeout: configureTimeout}.run(ctx)
}

func (b sourceBuild) compile(ctx context.Context, tree string) error {
	target := "llama"
	what := "llama.cpp"
	if b.Server {
		target = "llama-server"
		what = "llama.cpp and llama-server"
	}
	task := b.Progress.Percent(fmt.Sprintf("Building %s for %s, once", what, b.backend.name()))
	defer task.End()
	shown := 0
	return command{
		args:    []string{"cmake", "--build", tree, "--target", target, "--parallel", strconv.Itoa(compileJobs())},
		timeout: compileTimeout,
		onLine: func(line string) {
			// A nested build counts its own steps from zero, so only an increase is shown.
			if percent := percentBuilt(line); percent > shown {
				task.Add(percent - shown)
				shown = percent
			}
		},
	}.run(ctx)
}

// compileJobs returns one job for each CPU, or fewer if memory is short.
func compileJobs() int {
	jobs := runtime.GOMAXPROCS(0)
	if memory, err := mem.VirtualMemory(); err == nil {
		jobs = min(jobs, int(memory.Available/bytesPerJob))
	}
	return max(1, jobs)
}

var (
	ninjaStep = regexp.MustCompile(`^\[(\d+)/(\d+)\]`)
	makeStep  = regexp.MustCompile(`^\[\s*(\d+)%\]`)
)

// percentBuilt parses the progress in a line of ninja's or make's output. It returns 0 for a line without progress.
func percentBuilt(line string) int {
	// The Vulkan backend first builds its shader generator in a handful of steps, which must not be shown as 100%.
	const minSteps = 10
	if step := ninjaStep.FindStringSubmatch(line); step != nil {
		done, _ := strconv.Atoi(step[1])
		total, _ := strconv.Atoi(step[2])
		if total >= minSteps {
			return 100 * done / total
		}
	}
	if step := makeStep.FindStringSubmatch(line); step != nil && !strings.Contains(line, "vulkan-shaders-gen") {
		percent, _ := strconv.Atoi(step[1])
		return percent
	}
	return 0
}
