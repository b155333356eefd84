package llamalib

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"

	"github.com/baton/baton/services/host/cache"
)

const (
	indexVersion = 2
	indexFile    = "installed.json"
)

// rootOf returns the folder that holds the index and all installations.
func rootOf(cacheDir string) string { return filepath.Join(cacheDir, "engines", "llama.cpp-"+Version) }

// index is the file that lists finished installations, with the one in use first.
type index struct {
	Version       int            `json:"version"`
	Installations []installation `json:"installations"`
}

type installation struct {
	// Name is the name of the candidate that was installed.
	Name string `json:"name"`
	From Source `json:"from"`
	// Folder holds the libraries, and is relative to the index.
	Folder string `json:"folder"`
	// CPU is the Host.CPUKind of a build that runs only on that kind of CPU. It matters when machines share a cache.
	CPU string `json:"cpu,omitempty"`
	// SourceDir is set for a build of the user's own checkout.
	SourceDir string `json:"source_dir,omitempty"`
}

// readIndex leaves out installations whose files are gone. An unreadable index counts as empty, so that the cache is rebuilt.
func readIndex(root string) index {
	var found index
	content, err := os.ReadFile(filepath.Join(root, indexFile))
	if err == nil {
		err = json.Unmarshal(content, &found)
	}
	if err != nil || found.Version != indexVersion {
		return index{Version: indexVersion}
	}
	found.Installations = slices.DeleteFunc(found.Installations, func(i installation) bool {
		_, err := os.Stat(File(i.library(root).Dir, "llama"))
		return err != nil
	})
	return found
}

// record puts an installation first in the index, which makes it the one in use. The caller holds the installation lock.
func record(root string, latest installation) error {
	all := readIndex(root)
	others := slices.DeleteFunc(all.Installations, func(i installation) bool { return i.Name == latest.Name })
	all.Installations = append([]installation{latest}, others...)
	content, err := json.Marshal(all)
	if err != nil {
		return err
	}
	return cache.WriteBytes(filepath.Join(root, indexFile), content)
}

func (i installation) library(root string) Library {
	return Library{Dir: filepath.Join(root, i.Folder), From: i.From}
}

func (i installation) runsOn(host Host) bool { return i.CPU == "" || i.CPU == host.CPUKind }

// Installed returns the installation in use, if there is one. It neither checks nor installs anything.
func Installed(cacheDir string) (Library, bool) {
	root := rootOf(cacheDir)
	host := ThisHost()
	for _, i := range readIndex(root).Installations {
		if i.runsOn(host) {
			return i.library(root), true
		}
	}
	return Library{}, false
}
