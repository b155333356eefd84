// Package localup lets a `baton worker` find a `baton up` that the same user runs on the same machine.
//
// `up` picks a free port and makes up a secret, so it leaves both in a file in the cache folder that only its user can read. It holds
// a lock on that file, by which a file that a killed process left behind is recognized.
package localup

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/gofrs/flock"
)

// folder has the format's version in its name.
const folder = "up-v1"

// Cluster says how to join one `baton up`.
type Cluster struct {
	NATS   string `json:"nats"`
	Secret string `json:"secret"`
	// Args are the worker's arguments for the model and for any certificates.
	Args []string `json:"args"`
	// Host tells apart the machines that share a cache folder.
	Host string `json:"host"`
}

// Announce writes the file, which withdraw removes.
func Announce(cacheDir string, c Cluster) (withdraw func(), err error) {
	c.Host, err = os.Hostname()
	if err != nil {
		return nil, err
	}
	// This removes the files of processes that were killed.
	Running(cacheDir)
	dir := filepath.Join(cacheDir, folder)
	if err := errors.Join(os.MkdirAll(cacheDir, 0o755), os.MkdirAll(dir, 0o700)); err != nil {
		return nil, err
	}
	path := filepath.Join(dir, rand.Text()+".json")
	lock := flock.New(path, flock.SetPermissions(0o600))
	if err := lock.Lock(); err != nil {
		return nil, fmt.Errorf("lock %s: %w", path, err)
	}
	withdraw = func() {
		_ = os.Remove(path)
		_ = lock.Unlock()
	}
	data, err := json.Marshal(c) //nolint:gosec // The file is there to pass the secret on, and only its user can read it.
	if err == nil {
		err = os.WriteFile(path, data, 0o600)
	}
	if err != nil {
		withdraw()
		return nil, err
	}
	return withdraw, nil
}

// Running returns the clusters that this user runs on this machine.
func Running(cacheDir string) (clusters []Cluster) {
	// Without a folder that this user can read, there is none.
	entries, _ := os.ReadDir(filepath.Join(cacheDir, folder))
	host, _ := os.Hostname()
	for _, entry := range entries {
		path := filepath.Join(cacheDir, folder, entry.Name())
		var c Cluster
		data, err := os.ReadFile(path)
		// A file is still empty while its process takes the lock.
		if err != nil || json.Unmarshal(data, &c) != nil || c.Host != host {
			continue
		}
		lock := flock.New(path, flock.SetFlag(os.O_RDONLY))
		abandoned, err := lock.TryRLock()
		if abandoned {
			_ = os.Remove(path)
			_ = lock.Unlock()
		} else if err == nil {
			clusters = append(clusters, c)
		}
	}
	return clusters
}
