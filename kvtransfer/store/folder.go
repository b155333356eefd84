package store

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/gofrs/flock"

	"github.com/baton/baton/services/host/cache"
)

// maxFolders is how many workers of one name can each have a folder under one root.
const maxFolders = 256

// folder is a directory of block files that one worker has locked for itself.
type folder struct {
	path string
	lock *flock.Flock
}

// lockFolder takes the first folder of a name that no running worker has locked.
func lockFolder(root, name string) (folder, error) {
	for i := range maxFolders {
		f := folder{path: filepath.Join(root, fmt.Sprintf("%s-%d", name, i))}
		if err := f.ensurePrivate(); err != nil {
			return f, err
		}
		f.lock = flock.New(filepath.Join(f.path, "lock"))
		locked, err := f.lock.TryLock()
		if locked || err != nil {
			return f, err
		}
	}
	return folder{}, fmt.Errorf("%d workers already use %s", maxFolders, root)
}

// ensurePrivate creates the folder if it is missing, and closes it to other users, because block files give away the prompts.
func (f folder) ensurePrivate() error {
	if err := os.MkdirAll(f.path, 0o700); err != nil {
		return err
	}
	return os.Chmod(f.path, 0o700)
}

func (f folder) unlock() { _ = f.lock.Unlock() }

// dropOtherStateFormat deletes the blocks that another version of the engine wrote. Their keys differ,
// so they could never be read, but they would take up disk space until they were evicted.
func (f folder) dropOtherStateFormat(stateFormat string) error {
	marker := filepath.Join(f.path, "state-format")
	written, err := os.ReadFile(marker)
	if string(written) == stateFormat {
		return nil
	}
	// The first release wrote no marker. Of its engines, only llama.cpp has changed its state format since.
	if err != nil && !strings.HasPrefix(stateFormat, "llama.cpp/") {
		return cache.WriteBytes(marker, []byte(stateFormat))
	}
	files, err := os.ReadDir(f.path)
	if err != nil {
		return err
	}
	for _, file := range files {
		if _, isBlock := parseFileName(file.Name()); isBlock {
			_ = os.Remove(filepath.Join(f.path, file.Name()))
		}
	}
	return cache.WriteBytes(marker, []byte(stateFormat))
}
