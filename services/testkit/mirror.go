package testkit

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
)

// Entry is a file in an archive, or a symbolic link if Link is set.
type Entry struct {
	Name, Link string
	Content    []byte
}

// Archive packs entries as a .tar.gz file. Unless folder is empty, the entries are placed inside it.
func Archive(t testing.TB, folder string, entries []Entry) []byte {
	var packed bytes.Buffer
	zipped := Must(gzip.NewWriterLevel(&packed, gzip.NoCompression))
	out := tar.NewWriter(zipped)
	if folder != "" {
		folder += "/"
		Check(t, out.WriteHeader(&tar.Header{Name: folder, Typeflag: tar.TypeDir, Mode: 0o755}))
	}
	for _, entry := range entries {
		header := &tar.Header{Name: folder + entry.Name, Mode: 0o755, Size: int64(len(entry.Content))}
		if entry.Link != "" {
			header.Typeflag = tar.TypeSymlink
			header.Linkname = entry.Link
		}
		Check(t, out.WriteHeader(header))
		Must(out.Write(entry.Content))
	}
	Check(t, errors.Join(out.Close(), zipped.Close()))
	return packed.Bytes()
}

// Mirror is a fake release server. It serves a manifest and archives with the real names and layout of llama.cpp 1.0.0's.
type Mirror struct {
	URL string

	mu        sync.Mutex
	files     map[string][]byte
	digests   map[string]string
	downloads []string
}

const nightlyTag, versionTag = "b12359", "v1.0.0"

// NewMirror starts a mirror. Each archive holds what libraries returns for the archive's backend, which is named
// as in ggml's file names. If libraries returns nothing, the archive is left out.
func NewMirror(t testing.TB, libraries func(backend string) []Entry) *Mirror {
	m := &Mirror{files: map[string][]byte{}, digests: map[string]string{}}
	for variant, backend := range map[string]string{
		"ubuntu-x64": "cpu", "ubuntu-arm64": "cpu", "macos-x64": "cpu", "macos-arm64": "metal",
		"ubuntu-vulkan-x64": "vulkan", "ubuntu-rocm-10.0-x64": "hip",
		"ubuntu-cuda-12.8-x64": "cuda", "ubuntu-cuda-13.5-x64": "cuda", "ubuntu-cuda-13.5-arm64": "cuda",
	} {
		entries := libraries(backend)
		if len(entries) == 0 {
			continue
		}
		name := "llama-" + nightlyTag + "-bin-" + variant
		m.Replace(name+".tar.gz", Archive(t, "llama-"+nightlyTag, entries), true)
		if backend == "cuda" {
			m.Replace("cudart-"+name+".tar.gz", Archive(t, "cudart-"+name, []Entry{{Name: "libcudart.so"}}), true)
		}
	}
	m.Replace("llama-"+versionTag+"-bin-ubuntu-cpu-arm64.tar.gz", Archive(t, "llama-"+versionTag, libraries("cpu")), true)
	server := httptest.NewServer(m)
	t.Cleanup(server.Close)
	m.URL = server.URL
	return m
}

// Replace sets an archive's content. Unless updateManifest is set, the manifest keeps the old digest.
func (m *Mirror) Replace(name string, content []byte, updateManifest bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.files[name] = content
	if updateManifest {
		m.digests[name] = fmt.Sprintf("%x", sha256.Sum256(content))
	}
}

func (m *Mirror) manifest() []byte {
	type asset struct {
		SHA256 string `json:"sha256"`
	}
	upstream, builder := map[string]asset{}, map[string]asset{}
	for name, digest := range m.digests {
		if strings.Contains(name, versionTag) {
			builder[name] = asset{digest}
		} else {
			upstream[name] = asset{digest}
		}
	}
	return fmt.Appendf(nil, `{"version": 1, "tag": %[1]q, "upstream_tag": %[2]q, "sources": {
		"ggml-org/llama.cpp": {"tag": %[2]q, "assets": %[3]s}, "hybridgroup/llama-cpp-builder": {"tag": %[1]q, "assets": %[4]s}}}`,
		versionTag, nightlyTag, Must(json.Marshal(upstream)), Must(json.Marshal(builder)))
}

// ManifestSHA256 returns the digest of the mirror's manifest, for use in place of the pinned one.
func (m *Mirror) ManifestSHA256() string {
	m.mu.Lock()
	defer m.mu.Unlock()
	return fmt.Sprintf("%x", sha256.Sum256(m.manifest()))
}

// Downloads lists the archives that have been requested, in order.
func (m *Mirror) Downloads() []string {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Clone(m.downloads)
}

func (m *Mirror) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	m.mu.Lock()
	defer m.mu.Unlock()
	name := strings.TrimPrefix(r.URL.Path, "/")
	content, found := m.files[name]
	switch {
	case name == versionTag+".json":
		_, _ = w.Write(m.manifest())
	case found:
		m.downloads = append(m.downloads, name)
		_, _ = w.Write(content)
	default:
		http.NotFound(w, r)
	}
}
