package e2e

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"errors"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/baton/baton/services/fixtures"
	"github.com/baton/baton/services/llamalib"
)

// releaseArchive packs the library in use in the layout of upstream's archive.
func releaseArchive(t *testing.T) []byte {
	var packed bytes.Buffer
	zipped := fixtures.Must(gzip.NewWriterLevel(&packed, gzip.NoCompression))
	entries := tar.NewWriter(zipped)
	matching := func(pattern string) []string {
		return fixtures.Must(filepath.Glob(filepath.Join(fixtures.Library(t), pattern)))
	}
	for _, path := range slices.Concat(matching("libllama.*"), matching("libggml*")) {
		link, _ := os.Readlink(path)
		header := fixtures.Must(tar.FileInfoHeader(fixtures.Must(os.Lstat(path)), link))
		header.Name = "llama-b" + llamalib.Build + "/" + header.Name
		if check(t, entries.WriteHeader(header)); link == "" {
			fixtures.Must(entries.Write(fixtures.Must(os.ReadFile(path))))
		}
	}
	check(t, errors.Join(entries.Close(), zipped.Close()))
	return packed.Bytes()
}

func TestTwoInstallsAtOnceGiveOneReleaseThatServes(t *testing.T) {
	archive := releaseArchive(t)
	var downloads atomic.Int32
	mirror := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if downloads.Add(1); strings.HasPrefix(r.URL.Path, "/llama-b9222-bin-") {
			_, _ = w.Write(archive)
		}
	}))
	defer mirror.Close()
	binary()
	cacheDir := t.TempDir()
	// For what a conda build links to.
	t.Setenv("LD_LIBRARY_PATH", fixtures.Library(t))
	t.Setenv("BATON_LLAMA_LIB", "")
	t.Setenv("BATON_CACHE_DIR", cacheDir)
	t.Setenv("BATON_RELEASE_URL", mirror.URL)

	first, second := start(t, "engine", "install", "--from=release"), start(t, "engine", "install", "--from=release")
	first.wantExit(0)
	second.wantExit(0)
	dir := strings.TrimSuffix(first.stdout.String(), "\n")
	if _, err := os.Stat(llamalib.File(dir, "llama")); err != nil || !strings.HasPrefix(dir, cacheDir) || second.stdout.String() != dir+"\n" {
		t.Errorf("they printed %q and %q", &first.stdout, &second.stdout)
	}
	fixtures.WantText(t, start(t, "engine", "info").wantExit(0), dir, "0.12.")
	_, s := up(t, "--model", fixtures.Tiny{}.Write(t), "--split=always")
	if s.wantRoute("split"); downloads.Load() != 1 {
		t.Errorf("there were %d downloads", downloads.Load())
	}
}

func TestAnotherLibraryIsRefusedWithoutACrash(t *testing.T) {
	model := fixtures.Tiny{}.Write(t)
	for want, source := range map[string]string{
		"its ggml version is 0.9.4, not 0.12.x": `const char *ggml_version(void) { return "0.9.4"; }`,
		"too old to tell its version":           `int ggml_other;`,
		"Baton needs build b9222":               `const char *ggml_version(void) { return "0.12.0"; }`,
		"crashes when loaded":                   `__attribute__((constructor)) static void start(void) { __builtin_trap(); }`,
	} {
		dir := t.TempDir()
		for _, name := range []string{"llama", "ggml", "ggml-base"} {
			compiler := exec.CommandContext(t.Context(), "cc", "-shared", "-fPIC", "-x", "c", "-o", llamalib.File(dir, name), "-")
			compiler.Stdin, compiler.Stderr = strings.NewReader(source), t.Output()
			check(t, compiler.Run())
		}
		for _, command := range [][]string{{"engine", "install"}, {"worker", "--role=decode", "--model", model}, {"demo", "--model", model}} {
			said := start(t, append(command, "--llama-lib", dir)...).wantExit(1)
			if fixtures.WantText(t, said, want, dir); strings.Count(said, "\n") != 1 {
				t.Errorf("the refusal is not one line:\n%s", said)
			}
		}
	}
}
