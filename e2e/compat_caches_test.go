package e2e

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/baton/baton/e2e/compat"
	"github.com/baton/baton/services/models/llamalib"
	"github.com/baton/baton/services/testkit"
)

// A cache that a release left behind must be used or rebuilt, and never misread.

func TestCompatDiskTier(t *testing.T) {
	// sim's answer depends on every byte of KV, so a misread block changes it.
	request := fmt.Sprintf(`{"prompt": %q, "temperature": 0, "ignore_eos": true}`, strings.Repeat("baton ", 25))
	serve := func(cache string) (answer string, diskTokens int) {
		b, s := up(t, "--engine=sim", "--sim-profile=instant", "--sim-token-bytes=4", "--prefill=0", "--kv-disk=8MiB", "--cache-dir", cache)
		got := fetch[struct {
			Choices []struct{ Text string }
			Baton   struct {
				Cache struct {
					DiskTokens int `json:"disk_tokens"`
				}
			}
		}](s, http.MethodPost, "/v1/completions", request)
		testkit.Eventually(t, "both whole blocks are on disk", func() bool { return len(cacheFiles(cache, "kv-v*/*/*.kv")) >= 2 })
		check(t, b.Process.Signal(syscall.SIGTERM))
		b.wantExit(0)
		return got.Choices[0].Text, got.Baton.Cache.DiskTokens
	}
	fresh := t.TempDir()
	want, _ := serve(fresh)
	written := cacheFiles(fresh, "kv-v*/*/*")

	for _, release := range compat.Releases(t, "compat") {
		if compat.Recording() {
			inHex := compat.Inventory{}
			for name, content := range written {
				inHex.Add(name, hex.EncodeToString(content))
			}
			release.Write(t, "disk-tier", inHex)
		}
		left := testkit.Files{}
		sameNames := false
		for name, inHex := range release.Read(t, "disk-tier") {
			left[name] = testkit.Must(hex.DecodeString(inHex[0]))
			sameNames = sameNames || filepath.Ext(name) == ".kv" && written[name] != nil
		}
		answer, diskTokens := serve(left.Write(t, t.TempDir()))
		if answer != want {
			t.Errorf("with the disk tier of %s the answer is %q, and without it %q", release, answer, want)
		}
		if sameNames && diskTokens == 0 {
			t.Errorf("the blocks of %s have the names that this source gives its own, but were not used", release)
		}
	}
}

// cacheFiles reads the files of a cache that match a pattern, except for locks.
func cacheFiles(cache, pattern string) testkit.Files {
	files := testkit.Files{}
	for _, path := range testkit.Must(filepath.Glob(filepath.Join(cache, pattern))) {
		// A running worker may delete a file at any time.
		if content, err := os.ReadFile(path); err == nil && !strings.HasSuffix(path, "lock") {
			files[testkit.Must(filepath.Rel(cache, path))] = content
		}
	}
	return files
}

// Converted models and digests are found by their sources' paths and times, so a release's files cannot be put in their place.
// It is enough that this source writes the same bytes as the release wherever it uses the same versioned folder.
func TestCompatConvertedModelsAndDigests(t *testing.T) {
	checkpoint := testkit.Checkpoint{}.Files()
	cache := t.TempDir()
	model := checkpoint.Write(t, filepath.Join(t.TempDir(), "tiny"))
	up(t, "--model", model, "--prefill=0", "--cache-dir", cache, "--llama-lib", testkit.Library(t))
	current := compat.Inventory{}
	for name, content := range checkpoint {
		current.Add("the checkpoint from testkit", fmt.Sprintf("%s=%.8x", name, sha256.Sum256(content)))
	}
	for _, pattern := range []string{"models-v*/*/*.gguf", "digests-v*/*"} {
		files := cacheFiles(cache, pattern)
		if len(files) != 1 {
			t.Fatalf("the cache holds %d files like %s, want 1", len(files), pattern)
		}
		for name, content := range files {
			folder, _, _ := strings.Cut(name, "/")
			current.Add(folder, fmt.Sprintf("%.8x", sha256.Sum256(content)))
		}
	}
	for _, release := range compat.Releases(t, "compat") {
		if compat.Recording() {
			release.Write(t, "models", current)
		}
		for subject, digests := range release.Read(t, "models") {
			if current[subject] != nil && !slices.Equal(current[subject], digests) {
				t.Errorf("%s holds %q, and held %q in %s; other content needs a new version", subject, current[subject], digests, release)
			}
		}
	}
}

func TestCompatInstalledEngines(t *testing.T) {
	for _, release := range compat.Releases(t, "compat") {
		files := cacheFiles(release.Path("cache"), "engines/*/installed.json")
		if len(files) != 1 {
			t.Fatalf("%s has %d indexes, want 1", release, len(files))
		}
		for name, index := range files {
			cache := files.Write(t, t.TempDir())
			// Put a library in the folder that the index names.
			folder := filepath.Join(cache, filepath.Dir(name), installedFolder.FindStringSubmatch(string(index))[1])
			testkit.Files{filepath.Base(llamalib.File(folder, "llama")): nil}.Write(t, folder)
			sameEngine := filepath.Base(filepath.Dir(name)) == "llama.cpp-"+llamalib.Version
			if library, used := llamalib.Installed(cache); used && (!sameEngine || library.Dir != folder) {
				t.Errorf("%s of %s is taken for an installation of llama.cpp %s in %s", name, release, llamalib.Version, library.Dir)
			}
		}
	}
}

// installedFolder finds the only path in an index of any version.
var installedFolder = regexp.MustCompile(`"([^"]+/[^"]+)"`)
