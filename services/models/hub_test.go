package models_test

import (
	"bytes"
	"cmp"
	"crypto/sha1"
	"crypto/sha256"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/baton/baton/services/models"
	"github.com/baton/baton/services/term/progress"
	"github.com/baton/baton/services/testkit"
)

const repo = "owner/name"

// fakeHub serves one repository as Hugging Face does, with two entries on each page of a listing.
type fakeHub struct {
	// tree, if set, is the only revision whose files are listed.
	tree string
	*httptest.Server
	home string

	mu        sync.Mutex
	files     testkit.Files
	token     string
	downloads []string // each file's name and range
	// rateLimits is how many more API requests are answered with 429.
	rateLimits int
	// interfere, if set, sees each download first, and may answer it in place of the hub.
	interfere func(w http.ResponseWriter, content []byte) (answered bool)
}

func newFakeHub(t *testing.T, files testkit.Files) *fakeHub {
	h := &fakeHub{files: files, home: t.TempDir()}
	h.Server = httptest.NewServer(h)
	t.Cleanup(h.Close)
	for name, value := range map[string]string{
		"HF_ENDPOINT": h.URL + "/", "HF_HOME": h.home, "HF_HUB_CACHE": "", "HF_TOKEN": "", "HF_TOKEN_PATH": "", "HF_HUB_OFFLINE": "",
	} {
		t.Setenv(name, value)
	}
	return h
}

func (h *fakeHub) change(apply func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	apply()
}

func (h *fakeHub) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	h.mu.Lock()
	defer h.mu.Unlock()
	names := slices.Sorted(maps.Keys(h.files))
	commit := fmt.Sprintf("%x", sha1.Sum(fmt.Append(nil, names, len(h.files[names[0]]))))
	name, isFile := strings.CutPrefix(r.URL.Path, "/"+repo+"/resolve/"+commit+"/")
	switch {
	case h.token != "" && r.Header.Get("Authorization") != "Bearer "+h.token:
		w.WriteHeader(http.StatusUnauthorized)
	case h.rateLimits > 0 && !isFile:
		h.rateLimits--
		w.Header().Set("RateLimit", `"api";r=0;t=1`)
		w.WriteHeader(http.StatusTooManyRequests)
	case r.URL.Path == "/api/models/"+repo+"/revision/main":
		_, _ = fmt.Fprintf(w, `{"sha": %q}`, commit)
	case r.URL.Path == "/api/models/"+repo+"/tree/"+cmp.Or(h.tree, commit):
		first, _ := strconv.Atoi(r.URL.Query().Get("cursor"))
		if first+2 < len(names) {
			w.Header().Set("Link", fmt.Sprintf(`<%s%s?cursor=%d>; rel="next"`, h.URL, r.URL.Path, first+2))
		}
		var entries []string
		for _, name := range names[first:min(len(names), first+2)] {
			entries = append(entries, entry(name, h.files[name]))
		}
		_, _ = fmt.Fprintf(w, "[%s]", strings.Join(entries, ","))
	case isFile:
		h.downloads = append(h.downloads, strings.TrimSpace(name+" "+r.Header.Get("Range")))
		if h.interfere == nil || !h.interfere(w, h.files[name]) {
			http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(h.files[name]))
		}
	default:
		w.WriteHeader(http.StatusNotFound)
	}
}

func entry(name string, content []byte) string {
	hash := fmt.Sprintf(`"lfs": {"oid": "%x"}`, sha256.Sum256(content))
	if strings.HasSuffix(name, ".json") {
		hash = fmt.Sprintf(`"oid": "%x"`, sha1.Sum(fmt.Appendf(nil, "blob %d\x00%s", len(content), content)))
	}
	return fmt.Sprintf(`{"type": "file", "path": %q, "size": %d, %s}`, name, len(content), hash)
}

func (h *fakeHub) wantDownloads(t *testing.T, want ...string) {
	t.Helper()
	h.change(func() {
		if !slices.Equal(h.downloads, want) {
			t.Errorf("the downloads were %q, want %q", h.downloads, want)
		}
		h.downloads = nil
	})
}

func resolve(t *testing.T, spec string) (models.Model, error) {
	return models.Resolve(t.Context(), spec, t.TempDir(), progress.Display{})
}

func tinyGGUF(t *testing.T, seed uint64) []byte {
	return testkit.Must(os.ReadFile(testkit.Tiny{Seed: seed}.Write(t)))
}

func wantModel(t *testing.T, spec string, content []byte) models.Model {
	t.Helper()
	model, err := resolve(t, spec)
	testkit.Check(t, err)
	if !bytes.Equal(testkit.Must(os.ReadFile(model.Path)), content) {
		t.Errorf("%s gave another file: %s", spec, model.Path)
	}
	return model
}

func TestOnlyTheChosenQuantizationIsFetchedAndOnlyOnce(t *testing.T) {
	files := testkit.Files{
		"m-BF16.gguf": tinyGGUF(t, 1), "m-F16.gguf": tinyGGUF(t, 2), "m-Q4_K_M.gguf": tinyGGUF(t, 3), "sub dir/m#.Q8_0.gguf": tinyGGUF(t, 4),
		"mmproj-F16.gguf": nil, "README.md": nil,
	}
	h := newFakeHub(t, files)
	for quant, name := range map[string]string{
		"": "m-Q4_K_M.gguf", ":f16": "m-F16.gguf", ":Q8_0": "sub dir/m#.Q8_0.gguf", ":m-BF16.gguf": "m-BF16.gguf",
	} {
		wantModel(t, repo+quant, files[name])
		if model := wantModel(t, repo+quant, files[name]); model.Name != repo || !strings.HasPrefix(model.Path, filepath.Join(h.home, "hub")) {
			t.Errorf("got %+v", model)
		}
		h.wantDownloads(t, name)
	}
	_, err := resolve(t, repo+":Q4_K")
	testkit.WantError(t, err, "picks one of", "m-Q4_K_M.gguf")
}

func TestAMirrorMayListOnlyItsBranch(t *testing.T) {
	h := newFakeHub(t, testkit.Files{"README.md": nil, "a.txt": nil, "m.gguf": tinyGGUF(t, 1)})
	h.change(func() { h.tree = "main" })
	wantModel(t, repo, h.files["m.gguf"])
}

func TestEveryShardIsFetched(t *testing.T) {
	const first, second = "Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"
	h := newFakeHub(t, testkit.Files{first: tinyGGUF(t, 1), second: tinyGGUF(t, 2), "m-Q4_0-00001-of-00002.gguf": nil})
	wantModel(t, repo+":q8_0", h.files[first])
	h.wantDownloads(t, first, second)
	_, err := resolve(t, repo+":q4_0")
	testkit.WantError(t, err, "m-Q4_0-00002-of-00002.gguf is missing")
}

func TestADownloadResumes(t *testing.T) {
	h := newFakeHub(t, testkit.Files{"m.gguf": tinyGGUF(t, 1)})
	h.interfere = func(w http.ResponseWriter, content []byte) bool {
		if len(h.downloads) > 1 {
			w.WriteHeader(http.StatusForbidden)
			return true
		}
		w.Header().Set("Content-Length", strconv.Itoa(len(content)))
		_, _ = w.Write(content[:5000])
		return true
	}
	_, err := resolve(t, repo)
	testkit.WantError(t, err, "403")
	h.change(func() { h.interfere = nil })
	wantModel(t, repo, h.files["m.gguf"])
	// The download is resumed once in the first run, and again in the second.
	h.wantDownloads(t, "m.gguf", "m.gguf bytes=5000-", "m.gguf bytes=5000-")
}

func TestAWrongDownloadIsNeverKept(t *testing.T) {
	for name, files := range map[string]testkit.Files{"m.gguf": {"m.gguf": tinyGGUF(t, 1)}, "config.json": testkit.Checkpoint{}.Files()} {
		h := newFakeHub(t, files)
		h.interfere = func(w http.ResponseWriter, content []byte) bool {
			_, _ = w.Write(append([]byte{' '}, content[1:]...))
			return true
		}
		_, err := resolve(t, repo)
		testkit.WantError(t, err, name, "checksum")
		if kept, _ := filepath.Glob(filepath.Join(h.home, "hub", "*", "blobs", "*")); len(kept) > 0 {
			t.Errorf("the cache holds %q", kept)
		}
		h.change(func() { h.interfere = nil })
		testkit.Must(resolve(t, repo))
	}
}

func TestAPrivateRepositoryNeedsTheToken(t *testing.T) {
	h := newFakeHub(t, testkit.Files{"m.gguf": tinyGGUF(t, 1)})
	h.token = "secret"
	_, err := resolve(t, repo)
	testkit.WantError(t, err, "401", "HF_TOKEN")
	testkit.Files{"token": []byte("secret\n")}.Write(t, h.home)
	wantModel(t, repo, h.files["m.gguf"])

	h = newFakeHub(t, h.files)
	h.token = "other"
	t.Setenv("HF_TOKEN", "other")
	wantModel(t, repo, h.files["m.gguf"])
}

func TestTheCacheServesWithoutTheHub(t *testing.T) {
	h := newFakeHub(t, testkit.Files{"m.gguf": tinyGGUF(t, 1)})
	t.Setenv("HF_HUB_OFFLINE", "1")
	_, err := resolve(t, repo)
	testkit.WantError(t, err, "HF_HUB_OFFLINE forbids")
	h.wantDownloads(t)

	t.Setenv("HF_HUB_OFFLINE", "0")
	cached := h.files["m.gguf"]
	wantModel(t, repo, cached)
	h.change(func() { h.files = testkit.Files{"newer.gguf": tinyGGUF(t, 2)} })
	t.Setenv("HF_HUB_OFFLINE", "true")
	wantModel(t, repo, cached)

	t.Setenv("HF_HUB_OFFLINE", "")
	h.Close()
	var output bytes.Buffer
	testkit.Must(models.Resolve(t.Context(), repo, t.TempDir(), progress.To(&output)))
	testkit.WantText(t, output.String(), "Using the cached copy")
}

func TestConcurrentCallersDownloadAndConvertOnce(t *testing.T) {
	h := newFakeHub(t, testkit.Checkpoint{}.Files())
	cacheDir := t.TempDir()
	var output [4]bytes.Buffer
	var all sync.WaitGroup
	for i := range output {
		all.Go(func() {
			if _, err := models.Resolve(t.Context(), repo, cacheDir, progress.To(&output[i])); err != nil {
				t.Error(err)
			}
		})
	}
	all.Wait()
	h.wantDownloads(t, "config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
	text := output[0].String() + output[1].String() + output[2].String() + output[3].String()
	if strings.Count(text, "Converting to GGUF") != 1 {
		t.Errorf("they said:\n%s", text)
	}
}

func TestAnUnsupportedModelIsRefusedBeforeItsWeightsAreFetched(t *testing.T) {
	h := newFakeHub(t, testkit.Files{"config.json": []byte(`{"model_type": "gemma3", "hidden_size": [1]}`), "model.safetensors": nil})
	_, err := resolve(t, repo)
	testkit.WantError(t, err, `"gemma3"`, "convert_hf_to_gguf.py")
	h.wantDownloads(t, "config.json")
}

func TestAuxiliaryFilesAreNeverTakenForTheModel(t *testing.T) {
	model := tinyGGUF(t, 1)
	files := testkit.Files{"m-MXFP4.gguf": model}
	for _, helper := range []string{
		"eagle3-m-Q8_0.gguf", "mtp-m-Q4_K_M.gguf", "dflash-m-Q8_0.gguf", "dspark-m-Q8_0.gguf", "m-mtp-Q8_0.gguf", "MTP/m-Q8_0.gguf",
		"drafts/eagle3-m-Q4_K_M.gguf", "imatrix.gguf", "m.imatrix.gguf", "imatrix/data.gguf", "extra/imatrix_Q8_0.gguf", "mmproj-Q8_0.gguf",
	} {
		files[helper] = tinyGGUF(t, 2)
	}
	h := newFakeHub(t, files)
	wantModel(t, repo, model)
	h.wantDownloads(t, "m-MXFP4.gguf")
	_, err := resolve(t, repo+":Q8_0")
	testkit.WantError(t, err, "picks one of: m-MXFP4.gguf")
	wantModel(t, repo+":eagle3-m-Q8_0.gguf", files["eagle3-m-Q8_0.gguf"])

	for _, name := range []string{"m-MTP-Q4_K_M.gguf", "m-IQ2_XXS-imatrix.gguf", "smtp-expert-Q8_0.gguf"} {
		newFakeHub(t, testkit.Files{name: model})
		wantModel(t, repo, model)
	}
	newFakeHub(t, testkit.Files{"mtp-m-Q8_0.gguf": model})
	_, err = resolve(t, repo)
	testkit.WantError(t, err, "draft heads", "mtp-m-Q8_0.gguf")
}

func TestAListingWaitsOutARateLimitUnlessThereIsACachedCopy(t *testing.T) {
	h := newFakeHub(t, testkit.Files{"m.gguf": tinyGGUF(t, 1)})
	for _, want := range []string{"Waiting 1s as the server asks", "Using the cached copy"} {
		h.change(func() { h.rateLimits = 1 })
		var output bytes.Buffer
		testkit.Must(models.Resolve(t.Context(), repo, t.TempDir(), progress.To(&output)))
		testkit.WantText(t, output.String(), want, "429")
	}
}

func TestPathsInTheEnvironmentAreExpanded(t *testing.T) {
	h := newFakeHub(t, testkit.Files{"m.gguf": tinyGGUF(t, 1)})
	h.token = "secret"
	testkit.Files{"my-token": []byte("\ufeffsecret\r\n")}.Write(t, h.home)
	t.Setenv("HOME", h.home)
	t.Setenv("HF_HOME", "~/models")
	t.Setenv("HF_TOKEN_PATH", "$HOME/my-token")
	if model := wantModel(t, repo, h.files["m.gguf"]); !strings.HasPrefix(model.Path, filepath.Join(h.home, "models", "hub")) {
		t.Errorf("the model is at %s", model.Path)
	}
}
