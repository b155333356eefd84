// Package cache locates the per-user cache folder that holds models and the engine, and has the tools to fill
// that folder safely from several processes at once: file locks and atomic writes. It has nothing to do with the KV cache.
package cache

import (
	"bufio"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/gofrs/flock"
)

// lockTimeout is long because the lock's holder may be downloading a large model over a slow network.
const lockTimeout = 6 * time.Hour

// Dir returns the cache folder: chosen as an absolute path, or the user's default if chosen is empty.
func Dir(chosen string) (string, error) {
	if chosen != "" {
		return filepath.Abs(chosen)
	}
	base, err := os.UserCacheDir()
	if err != nil {
		return "", fmt.Errorf("no cache folder: %w; set --cache-dir", err)
	}
	return filepath.Join(base, "baton"), nil
}

// Lock takes the file lock at path. If another process holds the lock, Lock calls waiting once and then blocks.
func Lock(ctx context.Context, path string, waiting func()) (unlock func(), err error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return nil, fmt.Errorf("create the cache folder: %w", err)
	}
	lock := flock.New(path)
	locked, err := lock.TryLock()
	if err == nil && !locked {
		waiting()
		ctx, cancel := context.WithTimeout(ctx, lockTimeout)
		defer cancel()
		_, err = lock.TryLockContext(ctx, 50*time.Millisecond)
	}
	if err != nil {
		return nil, fmt.Errorf("lock %s: %w", path, err)
	}
	return func() { _ = lock.Unlock() }, nil
}

// Write creates the file at path atomically: fill writes a temporary file beside it, which is renamed on success.
func Write(path string, fill func(io.Writer) error) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	file, err := os.CreateTemp(filepath.Dir(path), filepath.Base(path)+".partial-*")
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(file.Name()) }()
	buffered := bufio.NewWriterSize(file, 1<<20)
	err = fill(buffered)
	if err == nil {
		err = errors.Join(buffered.Flush(), file.Chmod(0o644), file.Sync())
	}
	err = errors.Join(err, file.Close())
	if err != nil {
		return err
	}
	return os.Rename(file.Name(), path)
}

// WriteBytes is Write for content already in memory.
func WriteBytes(path string, content []byte) error {
	return Write(path, func(w io.Writer) error {
		_, err := w.Write(content)
		return err
	})
}

// Stamp returns a digest of the files' real paths, sizes and modification times.
// It serves as the cache key of anything derived from the files, without reading them.
func Stamp(paths []string) (string, error) {
	digest := sha256.New()
	for _, path := range paths {
		target, err := filepath.EvalSymlinks(path)
		if err != nil {
			return "", err
		}
		info, err := os.Stat(target)
		if err != nil {
			return "", err
		}
		_, _ = fmt.Fprintf(digest, "%q %d %d\n", target, info.Size(), info.ModTime().UnixNano())
	}
	return hex.EncodeToString(digest.Sum(nil)[:8]), nil
}
