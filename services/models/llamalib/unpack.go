package llamalib

import (
	"archive/tar"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"strings"
)

const maxUnpackedBytes = 8 << 30

// pathMapper returns an archive entry's path in the target folder, or false to leave the entry out.
type pathMapper func(entry string) (target string, wanted bool)

// flatten drops the top folder that a release archive may wrap its files in. The libraries find each other,
// and the CUDA runtime from the second archive, only if all are in the same folder.
func flatten(entry string) (string, bool) {
	first, rest, _ := strings.Cut(path.Clean(entry), "/")
	if strings.Contains(first, "llama-") && rest != "" {
		return rest, true
	}
	return entry, true
}

// unpack adds a .tar.gz file's content to dir, and writes nothing outside it.
func unpack(archive, dir string, mapPath pathMapper) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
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
	if err := unpackAll(root, file, mapPath); err != nil {
		return fmt.Errorf("unpack %s: %w", filepath.Base(archive), err)
	}
	return nil
}

func unpackAll(root *os.Root, archive io.Reader, mapPath pathMapper) error {
	unzipped, err := gzip.NewReader(archive)
	if err != nil {
		return err
	}
	entries := tar.NewReader(io.LimitReader(unzipped, maxUnpackedBytes))
	for {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		if err := unpackEntry(root, header, entries, mapPath); err != nil {
			return err
		}
	}
}

func unpackEntry(root *os.Root, header *tar.Header, content io.Reader, mapPath pathMapper) error {
	name, wanted := mapPath(header.Name)
	if !wanted || header.Typeflag == tar.TypeDir {
		return nil
	}
	name = filepath.Clean(name)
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
		original, _ := mapPath(header.Linkname)
		return root.Link(original, name)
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
