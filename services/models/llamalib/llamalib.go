// Package llamalib finds or installs llama.cpp's shared libraries: from a release archive, from conda-forge,
// or by building the source. It never loads them. Start reading at Ensure.
package llamalib

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/baton/baton/services/term/progress"
)

// Version is the llama.cpp release that Baton installs. Any 1.x library can be used.
const Version = "1.0.0"

// ErrOutdated is wrapped by the error of Options.Check for a library from before llama.cpp 1.0.
var ErrOutdated = errors.New("it is older than llama.cpp 1.0")

// Source is where a build comes from.
type Source string

const (
	// Auto is the build installed last, or else the first of the other sources that works.
	Auto Source = "auto"
	// Release is the prebuilt archive for this machine.
	Release Source = "release"
	// Conda is conda-forge's build.
	Conda Source = "conda"
	// SourceBuild is a build made on this machine.
	SourceBuild Source = "source"
)

// Backend is the kind of device that a build computes on, besides the CPU.
type Backend string

// The backends.
const (
	CUDA   Backend = "cuda"
	ROCm   Backend = "rocm"
	Vulkan Backend = "vulkan"
	Metal  Backend = "metal"
	CPU    Backend = "cpu"
)

// Options say which library is wanted.
type Options struct {
	Dir     string // the folder of the user's own build, if any
	From    Source
	Backend Backend // empty for the best that Host can use
	// ReleaseURL names a mirror, which has the manifest and the archives in one folder.
	ReleaseURL string
	// ManifestSHA256 replaces the pinned digest of the manifest.
	ManifestSHA256 string
	SourceDir      string // a checkout of llama.cpp to build
	// Server asks for an installation that has llama-server too.
	Server bool
	// Upgrade looks for a better build from the source in From, even if a build from there is installed.
	Upgrade  bool
	CacheDir string
	Host     Host
	// Check loads a library and counts the GPUs that it sees. The last call is for the library that Ensure returns.
	Check    func(ctx context.Context, dir string) (gpus int, err error)
	Progress progress.Display
}

// Library is a folder of shared libraries.
type Library struct {
	Dir  string
	From Source // empty for the user's own
}

// Ensure returns a library that has passed o.Check, installing it if need be.
// When a source fails, the reason is shown before the next source is tried.
func Ensure(ctx context.Context, o Options) (Library, error) {
	if o.Dir != "" {
		dir, err := Locate(o.Dir)
		if err == nil {
			_, err = o.Check(ctx, dir)
		}
		if !errors.Is(err, ErrOutdated) {
			return Library{Dir: dir}, err
		}
		o.Progress.Say(fmt.Sprintf("Not using --llama-lib %s: %v. Taking Baton's own installation instead.", o.Dir, ErrOutdated))
	}
	if o.SourceDir != "" && o.From == Auto {
		o.From = SourceBuild
	}
	in := &installer{Options: o, root: rootOf(o.CacheDir)}

	if o.From == Auto || !o.Upgrade {
		if library, ok := in.findInstalled(ctx, o.From); ok {
			return library, nil
		}
	}
	sources := o.From.order()
	var failures []string
	for i, source := range sources {
		library, err := in.installFrom(ctx, source)
		if err == nil || ctx.Err() != nil {
			return library, errors.Join(err, ctx.Err())
		}
		failure := fmt.Sprintf("%s: %v", source.describe(), err)
		failures = append(failures, failure)
		if i < len(sources)-1 {
			o.Progress.Say("Not using " + failure)
		}
		// If the requested source has nothing to offer, any installed build will do, so that a script that names the source still starts.
		if source == o.From && source != SourceBuild {
			if library, ok := in.findInstalled(ctx, Auto); ok {
				return library, nil
			}
		}
	}
	return Library{}, fmt.Errorf("cannot install llama.cpp %s. Mend one of these, or pass your own build with --llama-lib:\n- %s",
		Version, strings.Join(failures, "\n- "))
}

// order lists the sources to try when s was requested.
func (s Source) order() []Source {
	switch s {
	case SourceBuild:
		return []Source{SourceBuild}
	case Conda:
		return []Source{Conda, Release, SourceBuild}
	default:
		return []Source{Release, Conda, SourceBuild}
	}
}

func (s Source) describe() string {
	switch s {
	case Release:
		return "a prebuilt archive"
	case Conda:
		return "conda-forge's build"
	case SourceBuild:
		return "a build from source"
	default:
		return "your own build"
	}
}

// Describe says where the build came from and which backend it has.
func (l Library) Describe() string {
	return fmt.Sprintf("%s, for %s", l.From.describe(), l.backend().name())
}

// alternative tells the user how to get a build for a backend from a source other than this library's.
func (l Library) alternative(backend Backend) string {
	switch {
	case l.From == Release && backend == CPU:
		return "build one with `baton engine install --from source`."
	case l.From == Release:
		return fmt.Sprintf("install the %s toolkit, and build one with `baton engine install --from source`.", backend.name())
	case l.From == "":
		return "leave out --llama-lib, and Baton installs a build for this machine."
	default:
		return "get another with `baton engine install --from release`."
	}
}

// backend infers the backend from the file names, so it also recognises a backend that fails to load.
func (l Library) backend() Backend {
	backends := []Backend{CUDA, ROCm, Vulkan, Metal}
	i := slices.IndexFunc(backends, func(b Backend) bool {
		files, _ := filepath.Glob(filepath.Join(l.Dir, "libggml-"+b.ggmlName()+".*"))
		return len(files) > 0
	})
	if i < 0 {
		return CPU
	}
	return backends[i]
}

// Server returns the path of llama-server, and whether the build has it.
func (l Library) Server() (path string, ok bool) {
	for _, dir := range []string{l.Dir, filepath.Join(l.Dir, "..", "bin")} {
		path = filepath.Join(dir, "llama-server")
		if _, err := os.Stat(path); err == nil {
			return path, true
		}
	}
	return "", false
}

func (b Backend) name() string {
	return map[Backend]string{CUDA: "CUDA", ROCm: "ROCm", Vulkan: "Vulkan", Metal: "Metal", CPU: "the CPU"}[b]
}

// ggmlName is the backend's name in ggml's files and CMake options.
func (b Backend) ggmlName() string {
	if b == ROCm {
		return "hip"
	}
	return string(b)
}

// File returns the path of one of the libraries in dir, such as "ggml-base".
func File(dir, name string) string {
	if runtime.GOOS == "darwin" {
		return filepath.Join(dir, "lib"+name+".dylib")
	}
	return filepath.Join(dir, "lib"+name+".so")
}

// Locate returns the folder that holds the libraries. dir is that folder, or an installation prefix, a build tree
// or an unpacked archive that contains it.
func Locate(dir string) (string, error) {
	places := []string{dir}
	for _, below := range []string{"lib", "lib64", "bin", "build/bin"} {
		places = append(places, filepath.Join(dir, below))
	}
	unpacked, _ := filepath.Glob(filepath.Join(dir, "llama-[bv][0-9]*"))
	for _, place := range append(places, unpacked...) {
		if _, err := os.Stat(File(place, "llama")); err == nil {
			return filepath.Abs(place)
		}
	}
	return "", fmt.Errorf("%s is missing: the folder must hold a shared-library build of llama.cpp 1.x", File(dir, "llama"))
}
