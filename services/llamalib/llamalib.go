// Package llamalib finds or installs the llama.cpp shared libraries. It never loads them.
package llamalib

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"

	"github.com/baton/baton/services/cache"
	"github.com/baton/baton/services/progress"
)

// Build is the llama.cpp build that Baton installs.
const Build = "9222"

// Source is where a build comes from.
type Source string

const (
	// Auto is the build installed last; without one, Conda if possible, else Release.
	Auto Source = "auto"
	// Conda is conda-forge's build.
	Conda Source = "conda"
	// Release is upstream's release archive.
	Release Source = "release"
)

// Options say which library is wanted.
type Options struct {
	Dir        string // the user's own library; nothing is installed
	From       Source
	ReleaseURL string // the folder that holds upstream's archives
	CacheDir   string
	// Check tries a new installation before it is recorded.
	Check    func(ctx context.Context, dir string) error
	Progress progress.Display
}

// Ensure returns the folder of the library, installing it if need be.
func Ensure(ctx context.Context, o Options) (string, error) {
	if o.Dir != "" {
		return locate(o.Dir)
	}
	root := filepath.Join(o.CacheDir, "engines", "llama.cpp-b"+Build)
	// Without the lock, so that a read-only cache serves too.
	if dir, ok := readIndex(root).find(root, o.From); ok && o.From == Auto {
		return dir, nil
	}
	unlock, err := cache.Lock(ctx, filepath.Join(root, "lock"), func() {
		o.Progress.Say("Waiting for another process that is installing llama.cpp")
	})
	if err != nil {
		return "", err
	}
	defer unlock()

	installed, source := readIndex(root), o.From
	dir, ok := installed.find(root, source)
	switch {
	case source != Auto:
	case ok:
		return dir, nil
	case condaTool() != "":
		source = Conda
	default:
		source = Release
	}
	if !ok {
		if dir, err = install(ctx, o, root, source); err != nil {
			return "", fmt.Errorf("install llama.cpp b%s from %s: %w", Build, source, err)
		}
		if installed.Folders[source], err = filepath.Rel(root, dir); err != nil {
			return "", err
		}
	}
	installed.Current = source
	return dir, installed.write(root)
}

// install fills a folder of its own. A conda environment cannot be moved, so
// what makes this atomic is that only the index points to it.
func install(ctx context.Context, o Options, root string, source Source) (dir string, err error) {
	abandoned, _ := filepath.Glob(filepath.Join(root, string(source)+"-*"))
	for _, folder := range abandoned {
		_ = os.RemoveAll(folder)
	}
	folder, err := os.MkdirTemp(root, string(source)+"-")
	if err != nil {
		return "", err
	}
	defer func() {
		if err != nil {
			_ = os.RemoveAll(folder)
		}
	}()
	if err := os.Chmod(folder, 0o755); err != nil {
		return "", err
	}
	if source == Conda {
		dir, err = installConda(ctx, folder, o.Progress)
	} else {
		dir, err = installRelease(ctx, o, root, folder)
	}
	if err != nil {
		return "", err
	}
	return dir, o.Check(ctx, dir)
}

// File returns the path of one of the libraries in dir, such as "ggml-base".
func File(dir, name string) string {
	if runtime.GOOS == "darwin" {
		return filepath.Join(dir, "lib"+name+".dylib")
	}
	return filepath.Join(dir, "lib"+name+".so")
}

// locate accepts the libraries' folder, or an installation or build tree above it.
func locate(dir string) (string, error) {
	for _, below := range []string{".", "lib", "lib64", "bin", "build/bin", "llama-b" + Build} {
		if _, err := os.Stat(File(filepath.Join(dir, below), "llama")); err == nil {
			return filepath.Abs(filepath.Join(dir, below))
		}
	}
	return "", fmt.Errorf("%s is missing: the folder must hold a shared-library build of llama.cpp b%s", File(dir, "llama"), Build)
}

const indexVersion = 1

// index records finished installations.
type index struct {
	Version int               `json:"version"`
	Current Source            `json:"current"`
	Folders map[Source]string `json:"folders"`
}

// readIndex treats an unreadable index as empty, which rebuilds the cache.
func readIndex(root string) index {
	var found index
	content, err := os.ReadFile(filepath.Join(root, "installed.json"))
	if errors.Join(err, json.Unmarshal(content, &found)) != nil || found.Version != indexVersion || found.Folders == nil {
		return index{Version: indexVersion, Folders: map[Source]string{}}
	}
	return found
}

func (i index) write(root string) error {
	content, err := json.Marshal(i)
	if err != nil {
		return err
	}
	return cache.WriteBytes(filepath.Join(root, "installed.json"), content)
}

func (i index) find(root string, source Source) (string, bool) {
	if source == Auto {
		source = i.Current
	}
	folder, ok := i.Folders[source]
	dir, err := locate(filepath.Join(root, folder))
	return dir, ok && err == nil
}
