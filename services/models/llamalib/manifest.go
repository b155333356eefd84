package llamalib

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"github.com/baton/baton/services/models/download"
)

// A version of llama.cpp has no archives of its own: upstream publishes them under a nightly tag.
// yzma's builder publishes a manifest with that tag and each archive's digest, and some archives of its own.
const (
	versionTag   = "v" + Version
	upstreamRepo = "ggml-org/llama.cpp"
	builderRepo  = "hybridgroup/llama-cpp-builder"
	manifestName = versionTag + ".json"
	// manifestSHA256 is the one that yzma pins. It vouches for every archive.
	manifestSHA256 = "7a0e37e1955c33346ada1885beda2cebe419f7e34ebc37aa5861c789b4e36b6b"

	maxManifestBytes = 8 << 20
	manifestTimeout  = 10 * time.Second
)

type manifest struct {
	// Sources are by repository, since one name can stand for different bytes in each.
	Sources map[string]release `json:"sources"`
}

type release struct {
	Tag    string `json:"tag"`
	Assets map[string]struct {
		SHA256 string `json:"sha256"`
	} `json:"assets"`
}

// assetURL is the file's place on GitHub, or on a mirror that has all files in one folder.
func assetURL(mirror, repo, tag, name string) string {
	if mirror != "" {
		return strings.TrimRight(mirror, "/") + "/" + name
	}
	return fmt.Sprintf("https://github.com/%s/releases/download/%s/%s", repo, tag, name)
}

// readManifest asks only GitHub, or the mirror. The manifest has a second home, but the archives have none.
func readManifest(ctx context.Context, o Options) (m manifest, err error) {
	document := download.Document{URL: assetURL(o.ReleaseURL, builderRepo, versionTag, manifestName), MaxBytes: maxManifestBytes, Timeout: manifestTimeout}
	var content []byte
	err = download.Retry(ctx, o.Progress, func() (err error) {
		content, _, err = document.Read(ctx)
		return err
	})
	if err != nil {
		return m, fmt.Errorf("cannot get their list (%w); --release-url names a mirror", err)
	}
	want := cmp.Or(o.ManifestSHA256, manifestSHA256)
	if got := fmt.Sprintf("%x", sha256.Sum256(content)); !strings.EqualFold(got, want) {
		return m, fmt.Errorf("the SHA-256 checksum of %s is %s, not the pinned %s", manifestName, got, want)
	}
	if err := json.Unmarshal(content, &m); err != nil {
		return m, fmt.Errorf("read %s: %w", manifestName, err)
	}
	return m, nil
}
