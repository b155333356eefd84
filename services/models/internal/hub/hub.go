// Package hub fetches files of Hugging Face repositories into the cache that
// Hugging Face's own tools use, so that neither downloads what the other has.
package hub

import (
	"cmp"
	"context"
	"crypto/sha1"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/baton/baton/services/host/cache"
	"github.com/baton/baton/services/models/download"
	"github.com/baton/baton/services/term/progress"
)

const (
	pageTimeout  = 30 * time.Second
	maxPages     = 100
	maxPageBytes = 32 << 20
)

var (
	repoPattern = regexp.MustCompile(`^\w[\w.-]*/\w[\w.-]*$`)
	hashPattern = regexp.MustCompile(`^([0-9a-f]{40}|[0-9a-f]{64})$`)
	nextPattern = regexp.MustCompile(`<([^>]+)>;\s*rel="next"`)
)

// IsRepo reports whether id has the form owner/name.
func IsRepo(id string) bool { return repoPattern.MatchString(id) }

// Repo is one commit of a repository, and its place in the cache. As in Hugging Face's tools, the cache keeps content
// in blobs/HASH, links to it from snapshots/COMMIT/PATH, and names the commit in refs/main.
type Repo struct {
	environment
	id      string
	commit  string
	entries map[string]entry // nil when only the cache is consulted
	cached  []string         // the files in the cache, when only the cache is consulted
	// retries is set if failed API requests are retried.
	retries bool
	display progress.Display
}

// entry is one item of the hub's listing of a repository.
type entry struct {
	Type string `json:"type"`
	Path string `json:"path"`
	Size int64  `json:"size"`
	OID  string `json:"oid"`
	LFS  struct {
		OID string `json:"oid"`
	} `json:"lfs"`
}

// hash returns the file's checksum: a SHA-256 for a file in Git LFS, and otherwise git's SHA-1 of the blob.
func (e entry) hash() string { return cmp.Or(e.LFS.OID, e.OID) }

// verify checks a downloaded file against the entry's checksum.
func (e entry) verify(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	digest := sha256.New()
	if e.LFS.OID == "" {
		digest = sha1.New()
		_, _ = fmt.Fprintf(digest, "blob %d\x00", e.Size)
	}
	if _, err := io.Copy(digest, file); err != nil {
		return err
	}
	if got := hex.EncodeToString(digest.Sum(nil)); got != e.hash() {
		return fmt.Errorf("its checksum is %s, not %s; try again, or check HF_ENDPOINT", got, e.hash())
	}
	return nil
}

// Open lists the main branch of a repository, using the HF_* environment variables.
// If the hub cannot be reached, Open falls back to the cached copy.
func Open(ctx context.Context, id string, display progress.Display) (*Repo, error) {
	env, err := readEnvironment()
	if err != nil {
		return nil, err
	}
	r := &Repo{id: id, environment: env, display: display}
	if env.offline {
		isCached := r.listCache()
		if !isCached {
			return nil, fmt.Errorf("%s is not in %s, and HF_HUB_OFFLINE forbids downloading it", id, r.cacheDir)
		}
		return r, nil
	}
	// With a cached copy at hand, the hub gets one try: a server should not wait minutes to start.
	cachedCopy := *r
	isCached := cachedCopy.listCache()
	r.retries = !isCached
	err = r.list(ctx)
	switch {
	case err == nil:
		return r, nil
	case ctx.Err() == nil && isCached:
		display.Say(fmt.Sprintf("Using the cached copy of %s: %v", id, err))
		return &cachedCopy, nil
	default:
		return nil, fmt.Errorf("look up %s: %w", id, withAdvice(err))
	}
}

// withAdvice adds what the user can do about an error. The hub gives the same status for missing and for private repositories.
func withAdvice(err error) error {
	statusErr, ok := errors.AsType[*download.StatusError](err)
	if ok && slices.Contains([]int{http.StatusUnauthorized, http.StatusForbidden, http.StatusNotFound}, statusErr.Code) {
		return fmt.Errorf("%w; check the name, and for a private or gated model accept its terms and set HF_TOKEN", err)
	}
	return err
}

func (r *Repo) folder() string { return "models--" + strings.ReplaceAll(r.id, "/", "--") }

func (r *Repo) local(parts ...string) string {
	return filepath.Join(r.cacheDir, r.folder(), filepath.Join(parts...))
}

// Dir returns the folder in which fetched files appear.
func (r *Repo) Dir() string { return r.local("snapshots", r.commit) }

// Files returns the paths of the repository's files.
func (r *Repo) Files() []string {
	files := slices.Clone(r.cached)
	for path := range r.entries {
		files = append(files, path)
	}
	slices.Sort(files)
	return files
}

// Fetch makes the named files appear in Dir, and downloads those that the cache lacks.
func (r *Repo) Fetch(ctx context.Context, files []string) error {
	for _, name := range files {
		e, listed := r.entries[name]
		link := filepath.Join(r.Dir(), name)
		if info, err := os.Stat(link); err == nil && (!listed || info.Size() == e.Size) {
			continue
		}
		if !listed {
			return fmt.Errorf("%s of %s is neither in the cache nor on offer", name, r.id)
		}
		if err := r.fetchFile(ctx, e, link); err != nil {
			return withAdvice(err)
		}
	}
	// The ref is written last, so that an interrupted update leaves the older snapshot usable offline.
	if commit, _ := os.ReadFile(r.local("refs", "main")); string(commit) == r.commit {
		return nil
	}
	return cache.WriteBytes(r.local("refs", "main"), []byte(r.commit))
}

// fetchFile downloads a file's blob unless the cache has it, and links to the blob from the snapshot.
func (r *Repo) fetchFile(ctx context.Context, e entry, link string) error {
	if !hashPattern.MatchString(e.hash()) {
		return fmt.Errorf("the hub withholds the checksum of %s; if %s is gated, accept its terms and set HF_TOKEN", e.Path, r.id)
	}
	unlock, err := cache.Lock(ctx, filepath.Join(r.cacheDir, ".locks", r.folder(), e.hash()+".lock"), func() {
		r.display.Say("Waiting for another process that is downloading " + e.Path)
	})
	if err != nil {
		return err
	}
	defer unlock()

	blob := r.local("blobs", e.hash())
	if info, err := os.Stat(blob); err != nil || info.Size() != e.Size {
		path := url.URL{Path: "/" + r.id + "/resolve/" + r.commit + "/" + e.Path}
		file := download.File{URL: r.endpoint + path.EscapedPath(), Token: r.token, Label: e.Path, Path: blob, Size: e.Size, Verify: e.verify}
		if err := download.Fetch(ctx, file, r.display); err != nil {
			return err
		}
	}
	target, err := filepath.Rel(filepath.Dir(link), blob)
	if err != nil {
		return err
	}
	if current, _ := os.Readlink(link); current == target {
		return nil
	}
	if err := os.Remove(link); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(link), 0o755); err != nil {
		return err
	}
	return os.Symlink(target, link)
}

// list asks the hub for the main branch's commit and its files.
func (r *Repo) list(ctx context.Context) error {
	api := r.endpoint + "/api/models/" + r.id
	revision, _, err := getJSON[struct{ SHA string }](ctx, r, api+"/revision/main")
	if err != nil {
		return err
	}
	if !hashPattern.MatchString(revision.SHA) {
		return fmt.Errorf("%s names no commit; check HF_ENDPOINT", r.endpoint)
	}
	r.commit = revision.SHA
	err = r.listTree(ctx, api+"/tree/"+revision.SHA)
	// Some mirrors list files only by branch. If the branch has moved on since, the checksums will not match.
	if statusErr, ok := errors.AsType[*download.StatusError](err); ok && statusErr.Code == http.StatusNotFound {
		return r.listTree(ctx, api+"/tree/main")
	}
	return err
}

func (r *Repo) listTree(ctx context.Context, tree string) error {
	entries := map[string]entry{}
	url := tree + "?recursive=true"
	for range maxPages {
		page, next, err := getJSON[[]entry](ctx, r, url)
		if err != nil {
			return err
		}
		for _, e := range page {
			if e.Type == "file" && filepath.IsLocal(e.Path) {
				entries[e.Path] = e
			}
		}
		if next == "" {
			r.entries = entries
			return nil
		}
		// Only the link's query is used. A mirror's link may point to the hub that it copies, which must not get the token.
		_, query, _ := strings.Cut(next, "?")
		url = tree + "?" + query
	}
	return fmt.Errorf("the list of files runs past %d pages", maxPages)
}

// getJSON returns one page of the hub's API, and the URL of the next if there is one.
func getJSON[T any](ctx context.Context, r *Repo, url string) (value T, next string, err error) {
	var content []byte
	var header http.Header
	read := func() (err error) {
		content, header, err = download.Document{URL: url, Token: r.token, MaxBytes: maxPageBytes, Timeout: pageTimeout}.Read(ctx)
		return err
	}
	if r.retries {
		err = download.Retry(ctx, r.display, read)
	} else {
		err = read()
	}
	if err != nil {
		return value, "", err
	}
	if err := json.Unmarshal(content, &value); err != nil {
		return value, "", fmt.Errorf("the answer is not that of a hub (%w); check HF_ENDPOINT", err)
	}
	if link := nextPattern.FindStringSubmatch(header.Get("Link")); link != nil {
		next = link[1]
	}
	return value, next, nil
}

// listCache lists the cached snapshot of the main branch, and reports whether there is one.
func (r *Repo) listCache() bool {
	commit, _ := os.ReadFile(r.local("refs", "main"))
	r.commit = strings.TrimSpace(string(commit))
	if !hashPattern.MatchString(r.commit) {
		return false
	}
	var err error
	r.cached, err = ListFolder(r.Dir())
	return err == nil && len(r.cached) > 0
}

// ListFolder returns the files of a folder that is laid out as a repository.
func ListFolder(dir string) ([]string, error) {
	const maxDepth = 2
	var files []string
	err := fs.WalkDir(os.DirFS(dir), ".", func(path string, e fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case !e.IsDir():
			files = append(files, path)
		case path != "." && (strings.HasPrefix(e.Name(), ".") || strings.Count(path, "/") >= maxDepth):
			return fs.SkipDir
		}
		return nil
	})
	return files, err
}
