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

// llama.cpp publishes the archives of a version under a nightly tag, and not under the version's own tag.
// yzma's builder repository publishes a manifest with that nightly tag and each archive's digest, and some archives of its own.
const (
	versionTag   = "v" + Version
	upstreamRepo = "ggml-org/llama.cpp"
	builderRepo  = "hybridgroup/llama-cpp-builder"
	manifestName = versionTag + ".json"
	// manifestSHA256 is the digest that yzma pins. The manifest holds each archive's digest, so this authenticates them all.
	manifestSHA256 = "7a0e37e1955c33346ada1885beda2cebe419f7e34ebc37aa5861c789b4e36b6b"

	maxManifestBytes = 8 << 20
	manifestTimeout  = 10 * time.Second
)

type manifest struct {
	// Sources are keyed by repository, because two repositories can publish different archives under the same name.
	Sources map[string]release `json:"sources"`
}

type release struct {
	Tag    string `json:"tag"`
	Assets map[string]struct {
		SHA256 string `json:"sha256"`
	} `json:"assets"`
}

// assetURL returns a file's address on GitHub, or on a mirror that has all files in one folder.
func assetURL(mirror, repo, tag, name string) string {
	if mirror != "" {
		return strings.TrimRight(mirror, "/") + "/" + name
	}
	return fmt.Sprintf("https://github.com/%s/releases/download/%s/%s", repo, tag, name)
}

// readManifest downloads and verifies the manifest, from GitHub or the mirror. The manifest is published elsewhere too,
// but the archives are not, so another copy would be of no use.
func readManifest(ctx context.Context, o Options) (m manifest, err error) {
	url := assetURL(o.ReleaseURL, builderRepo, versionTag, manifestName)
	document := download.Document{URL: url, MaxBytes: maxManifestBytes, Timeout: manifestTimeout}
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
