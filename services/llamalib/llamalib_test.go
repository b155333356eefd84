package llamalib

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/fstest"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// archive holds a placeholder for the library. The binary's tests install the real one.
func archive(t *testing.T, more ...tar.Header) []byte {
	var packed bytes.Buffer
	zipped := gzip.NewWriter(&packed)
	entries := tar.NewWriter(zipped)
	for _, header := range append([]tar.Header{
		{Name: "llama-b9222/library.0", Mode: 0o755},
		{Name: File("llama-b9222", "llama"), Typeflag: tar.TypeSymlink, Linkname: "library.0"},
	}, more...) {
		check(t, entries.WriteHeader(&header))
	}
	check(t, errors.Join(entries.Close(), zipped.Close()))
	return packed.Bytes()
}

// mirror returns options for a machine without conda, and counts the downloads.
func mirror(t *testing.T, content []byte) (Options, *atomic.Int32) {
	downloads := new(atomic.Int32)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		downloads.Add(1)
		_, _ = w.Write(content)
	}))
	t.Cleanup(server.Close)
	t.Setenv("PATH", t.TempDir())
	return Options{From: Auto, ReleaseURL: server.URL, CacheDir: t.TempDir(), Check: func(context.Context, string) error { return nil }}, downloads
}

func TestManyAtOnceInstallOnce(t *testing.T) {
	o, downloads := mirror(t, archive(t))
	var dirs [6]string
	var errs [6]error
	var all sync.WaitGroup
	for i := range dirs {
		all.Go(func() { dirs[i], errs[i] = Ensure(t.Context(), o) })
	}
	all.Wait()
	check(t, errors.Join(errs[:]...))
	for _, dir := range dirs {
		if _, err := os.Stat(File(dir, "llama")); err != nil || dir != dirs[0] || downloads.Load() != 1 {
			t.Fatalf("%d downloads gave %q: %v", downloads.Load(), dirs, err)
		}
	}
}

func TestAFailedInstallationLeavesNothing(t *testing.T) {
	whole := archive(t)
	for want, content := range map[string][]byte{
		"damaged archive: unexpected EOF": whole[:len(whole)-4],
		"damaged archive: gzip":           []byte("<html>Sign in first</html>"),
		"escapes":                         archive(t, tar.Header{Name: "../outside"}),
		"links out":                       archive(t, tar.Header{Name: "link", Typeflag: tar.TypeSymlink, Linkname: "../.."}),
		"does not load":                   whole,
	} {
		o, _ := mirror(t, content)
		o.Check = func(context.Context, string) error { return errors.New("it does not load") }
		if _, err := Ensure(t.Context(), o); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
		if left, _ := filepath.Glob(filepath.Join(o.CacheDir, "engines", "*", "*")); len(left) != 1 || filepath.Base(left[0]) != "lock" {
			t.Errorf("%s: the cache holds %q", want, left)
		}
	}
}

func TestAnUnusableCacheIsRebuilt(t *testing.T) {
	o, downloads := mirror(t, archive(t))
	index := filepath.Join(o.CacheDir, "engines", "llama.cpp-b"+Build, "installed.json")
	dir, err := Ensure(t.Context(), o)
	check(t, err)
	for i, damage := range []func() error{
		func() error { return os.RemoveAll(dir) },
		func() error { return os.WriteFile(index, []byte("{"), 0o600) },
		func() error {
			content, _ := os.ReadFile(index)
			return os.WriteFile(index, bytes.Replace(content, []byte(`"version":1`), []byte(`"version":2`), 1), 0o600)
		},
	} {
		check(t, damage())
		if _, err := Ensure(t.Context(), o); err != nil || int(downloads.Load()) != i+2 {
			t.Errorf("damage %d: %d downloads, and %v", i, downloads.Load(), err)
		}
	}
}

func TestOrderOfSources(t *testing.T) {
	o, downloads := mirror(t, archive(t))
	tools := t.TempDir()
	check(t, os.WriteFile(filepath.Join(tools, "mamba"), []byte("#!/bin/sh\necho \"cannot $*\"\nexit 1\n"), 0o700))
	t.Setenv("PATH", tools)
	if _, err := Ensure(t.Context(), o); err == nil || !strings.Contains(err.Error(), "--channel conda-forge llama.cpp=9222") || downloads.Load() > 0 {
		t.Errorf("conda comes before the release, and its failure is shown; got %v", err)
	}
	o.From = Release
	released, err := Ensure(t.Context(), o)
	check(t, err)
	o.From = Auto
	if dir, err := Ensure(t.Context(), o); dir != released {
		t.Errorf("the build installed last must stay in use; got %q, %v", dir, err)
	}
	o.Dir = tools
	if _, err := Ensure(t.Context(), o); err == nil || !strings.Contains(err.Error(), File(tools, "llama")+" is missing") {
		t.Errorf("the user's folder comes first, even if it is wrong; got %v", err)
	}
}

func TestArchiveNames(t *testing.T) {
	for _, c := range []struct {
		goos, goarch string
		gpu          bool
		want         string
	}{
		{"linux", "amd64", false, "llama-b9222-bin-ubuntu-x64.tar.gz"},
		{"linux", "amd64", true, "llama-b9222-bin-ubuntu-vulkan-x64.tar.gz"},
		{"darwin", "arm64", true, "llama-b9222-bin-macos-arm64.tar.gz"},
		{"linux", "riscv64", false, ""},
	} {
		if got, err := archiveName(c.goos, c.goarch, c.gpu); got != c.want || (err != nil) != (c.want == "") {
			t.Errorf("%+v gave %q, %v", c, got, err)
		}
	}
}

func TestAdvice(t *testing.T) {
	amd := fstest.MapFS{"dev/dri/renderD128": {}, "sys/class/drm/renderD128/device/vendor": {Data: []byte("0x1002\n")}}
	nvidia := fstest.MapFS{"dev/nvidia0": {}}
	for _, c := range []struct {
		root     fstest.MapFS
		features []string
		gpus     int
		want     string
	}{
		{nil, []string{"AVX2", "AVX512"}, 0, ""},
		{nil, []string{"AVX2"}, 0, "lacks this CPU's AVX512,"},
		{amd, nil, 0, "cannot use the AMD GPU"},
		{nvidia, nil, 0, "cannot use the NVIDIA GPU"},
		{nvidia, nil, 1, ""},
	} {
		got := Host{CPUFeatures: []string{"AVX2", "AVX512"}, GPUVendor: gpuVendor(c.root)}.Advice(c.features, c.gpus)
		if !strings.Contains(got, c.want) || strings.Contains(got, "\n") || strings.Contains(got, "baton engine install") != (c.want != "") {
			t.Errorf("got %q, want %q", got, c.want)
		}
	}
}
