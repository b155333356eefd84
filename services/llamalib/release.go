package llamalib

import (
	"archive/tar"
	"cmp"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/baton/baton/services/download"
)

const (
	upstreamReleases = "https://github.com/ggml-org/llama.cpp/releases/download/b" + Build
	maxUnpackedBytes = 8 << 30
)

func archiveName(goos, goarch string, gpu bool) (string, error) {
	system := map[string]string{"linux": "ubuntu", "darwin": "macos"}[goos]
	arch := map[string]string{"amd64": "x64", "arm64": "arm64"}[goarch]
	if system == "" || arch == "" {
		return "", fmt.Errorf("there is no release archive for %s/%s; build llama.cpp and pass --llama-lib", goos, goarch)
	}
	if gpu && goos == "linux" {
		system += "-vulkan"
	}
	return fmt.Sprintf("llama-b%s-bin-%s-%s.tar.gz", Build, system, arch), nil
}

func installRelease(ctx context.Context, o Options, root, folder string) (string, error) {
	name, err := archiveName(runtime.GOOS, runtime.GOARCH, ThisHost().GPUVendor != "")
	if err != nil {
		return "", err
	}
	archive, unpacked := filepath.Join(root, name), filepath.Join(folder, "files")
	err = download.Fetch(ctx, download.File{
		URL:    strings.TrimRight(cmp.Or(o.ReleaseURL, upstreamReleases), "/") + "/" + name,
		Label:  name,
		Path:   archive,
		Verify: func(path string) error { return unpack(path, unpacked) },
	}, o.Progress)
	if err != nil {
		return "", fmt.Errorf("%w; use a mirror with --release-url, put micromamba on PATH, or pass --llama-lib", err)
	}
	if err := os.Remove(archive); err != nil {
		return "", err
	}
	return locate(unpacked)
}

// unpack replaces dir with the archive's content, and writes nothing outside it.
func unpack(archive, dir string) error {
	if err := errors.Join(os.RemoveAll(dir), os.Mkdir(dir, 0o755)); err != nil {
		return err
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer func() { _ = root.Close() }()
	file, err := os.Open(archive)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	unzipped, err := gzip.NewReader(file)
	if err != nil {
		return fmt.Errorf("damaged archive: %w", err)
	}
	content := io.LimitReader(unzipped, maxUnpackedBytes)
	entries := tar.NewReader(content)
	for {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			// gzip checks its CRC only at the very end.
			if _, err = io.Copy(io.Discard, content); err == nil {
				return nil
			}
		} else if err == nil {
			err = unpackEntry(root, header, entries)
		}
		if err != nil {
			return fmt.Errorf("damaged archive: %w", err)
		}
	}
}

func unpackEntry(root *os.Root, header *tar.Header, content io.Reader) error {
	name := filepath.Clean(header.Name)
	if err := root.MkdirAll(filepath.Dir(name), 0o755); err != nil {
		return err
	}
	switch header.Typeflag {
	case tar.TypeSymlink:
		if !filepath.IsLocal(header.Linkname) {
			return fmt.Errorf("%s links out of its folder", name)
		}
		return root.Symlink(header.Linkname, name)
	case tar.TypeLink:
		return root.Link(header.Linkname, name)
	case tar.TypeReg:
		file, err := root.OpenFile(name, os.O_CREATE|os.O_WRONLY|os.O_TRUNC, header.FileInfo().Mode().Perm()&0o755)
		if err != nil {
			return err
		}
		_, err = io.Copy(file, content)
		return errors.Join(err, file.Close())
	}
	return nil
}
