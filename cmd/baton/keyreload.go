package main

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/baton/baton/gateway"
)

// keyFilePoll is how often the key files are looked at. Polling also sees Kubernetes replace a link further up a file's path.
const keyFilePoll = 500 * time.Millisecond

// keyReloader gives a gateway new keys when its key files change, and on SIGHUP.
type keyReloader struct {
	flags   keyFlags
	log     *slog.Logger
	hangups chan os.Signal
	// loaded is the files' state when they were last read.
	loaded string
}

// newKeyReloader has to be called before the files are first read, so that no change is missed.
// From then on SIGHUP no longer ends the process.
func newKeyReloader(flags keyFlags, log *slog.Logger) *keyReloader {
	r := &keyReloader{flags: flags, log: log, hangups: make(chan os.Signal, 1)}
	r.loaded = r.fileState()
	signal.Notify(r.hangups, syscall.SIGHUP)
	return r
}

// fileState returns a text that changes whenever a key file does. It leaves out a pipe, which can be read only once.
func (r *keyReloader) fileState() (state string) {
	for _, path := range r.flags.APIKeyFile {
		if info, err := os.Stat(path); err == nil && info.Mode().IsRegular() {
			system, _ := info.Sys().(*syscall.Stat_t)
			state += fmt.Sprintln(path, system.Ino, system.Gid, info.Size(), info.Mode(), info.ModTime().UnixNano())
		}
	}
	return state
}

// run reloads until ctx is done.
func (r *keyReloader) run(ctx context.Context, g *gateway.Gateway) {
	ticker := time.NewTicker(keyFilePoll)
	defer ticker.Stop()
	previous := r.loaded
	for {
		select {
		case <-ctx.Done():
			return
		case <-r.hangups:
			r.reload(g)
		case <-ticker.C:
			// A file that is still being written would revoke the keys that it lacks so far, so it has to stay the same for one interval.
			state := r.fileState()
			if state == previous && state != r.loaded {
				r.reload(g)
			}
			previous = state
		}
	}
}

func (r *keyReloader) reload(g *gateway.Gateway) {
	if !slices.ContainsFunc(r.flags.APIKeyFile, func(path string) bool { return !isUnset(path) }) {
		r.log.Warn("SIGHUP reloads the keys, but there is no --api-key-file; send SIGTERM to stop")
		return
	}
	r.loaded = r.fileState()
	added, revoked, err := r.replaceKeys(g)
	if err != nil {
		r.log.Error("the keys were not reloaded, so the old ones stay", "error", err)
		return
	}
	r.log.Info("reloaded the keys", "added", added, "revoked", revoked)
}

func (r *keyReloader) replaceKeys(g *gateway.Gateway) (added, revoked int, err error) {
	for _, path := range r.flags.APIKeyFile {
		// To read a pipe again could block for ever.
		if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
			return 0, 0, fmt.Errorf("--api-key-file %s is no ordinary file, so it can be read only once", path)
		}
	}
	keys, err := r.flags.readKeys()
	if err != nil {
		return 0, 0, err
	}
	return g.SetKeys(keys)
}

// onHangup calls a function for each SIGHUP, which would otherwise end the process, until stop is called.
func onHangup(call func()) (stop func()) {
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)
	var listening sync.WaitGroup
	listening.Go(func() {
		for range hangups {
			call()
		}
	})
	return func() {
		signal.Stop(hangups)
		close(hangups)
		listening.Wait()
	}
}
