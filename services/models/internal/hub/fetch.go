package hub

import (
	"context"
	"crypto/sha1"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"

	"github.com/baton/baton/services/host/cache"
	"github.com/baton/baton/services/models/download"
)

// Fetch makes the files appear in Dir.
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
		if err := r.fetch(ctx, e, link); err != nil {
			return explain(err)
		}
	}
	// Last, so that an update that breaks off leaves the older copy usable offline.
	if commit, _ := os.ReadFile(r.local("refs", "main")); string(commit) == r.commit {
		return nil
	}
	return cache.WriteBytes(r.local("refs", "main"), []byte(r.commit))
}

func (r *Repo) fetch(ctx context.Context, e entry, link string) error {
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
