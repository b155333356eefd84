// Package hub fetches files of Hugging Face repositories into the cache that
// Hugging Face's own tools use, so that neither downloads what the other has.
package hub

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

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

// Repo is one commit of a repository.
type Repo struct {
	environment
	id      string
	commit  string
	entries map[string]entry // nil when only the cache is consulted
	cached  []string
	// retries is set if a failed request for the listing is tried again.
	retries bool
	display progress.Display
}

type entry struct {
	Type string `json:"type"`
	Path string `json:"path"`
	Size int64  `json:"size"`
	OID  string `json:"oid"`
	LFS  struct {
		OID string `json:"oid"`
	} `json:"lfs"`
}

// hash is a SHA-256 for a large file, and otherwise git's SHA-1.
func (e entry) hash() string { return cmp.Or(e.LFS.OID, e.OID) }

// Open lists the main branch of a repository, by the HF_* settings in the environment.
func Open(ctx context.Context, id string, display progress.Display) (*Repo, error) {
	env, err := readEnvironment()
	if err != nil {
		return nil, err
	}
	r := &Repo{id: id, environment: env, display: display}
	if env.offline {
		if !r.listCache() {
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
		return nil, fmt.Errorf("look up %s: %w", id, explain(err))
	}
}

// explain adds what to do. The hub gives one answer for missing and private repositories.
func explain(err error) error {
	refusal, ok := errors.AsType[*download.StatusError](err)
	if ok && slices.Contains([]int{http.StatusUnauthorized, http.StatusForbidden, http.StatusNotFound}, refusal.Code) {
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
	// Some mirrors list files only by branch. Should that have moved on, the checksums tell.
	if refusal, ok := errors.AsType[*download.StatusError](err); ok && refusal.Code == http.StatusNotFound {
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
		// Only the query is followed: a mirror may name the hub it copies, and the token must stay here.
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
