package kvtransfer

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/gofrs/flock"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/host/cache"
)

const (
	// maxSharers is how many workers of one name can have a folder under one root.
	maxSharers = 256
	maxChores  = 1 << 15
	// flushLimit is how long a stopping worker goes on writing.
	flushLimit = 3 * time.Second
	// A file's time is not updated for less.
	touchStep = time.Minute
)

// DiskTier keeps a copy of a store's blocks in files. Writing lags behind, and skips
// blocks that leave memory before their turn.
type DiskTier struct {
	store    *Store
	dir      string
	lock     *flock.Flock
	format   Format
	capacity int64

	// These are under the store's lock.
	shelf  shelf
	due    map[Key]bool // to be written or touched
	chores chan Extent
}

// OpenDisk gives an empty store a disk tier, with the blocks that an earlier worker of this name
// left there. Each worker has a folder to itself, until Run ends.
func (s *Store) OpenDisk(root, name string, capacity int64, model *batonv1.Fingerprint) (*DiskTier, error) {
	d := &DiskTier{store: s, format: FormatOf(model), capacity: capacity, due: map[Key]bool{}, chores: make(chan Extent, maxChores)}
	if err := d.claimFolder(filepath.Join(root, "kv-v"+fileVersion), name); err != nil {
		return nil, err
	}
	err := d.dropOtherStateFormat(model.GetStateFormat())
	var files []os.DirEntry
	if err == nil {
		files, err = os.ReadDir(d.dir)
	}
	if err != nil {
		_ = d.lock.Unlock()
		return nil, err
	}
	s.update(func() {
		s.disk = d
		for _, file := range files {
			d.adopt(file)
		}
	})
	d.makeRoom(0)
	return d, nil
}

// dropOtherStateFormat deletes the blocks that another version of the engine wrote. Their keys differ,
// so they could never be read, but they would hold their disk space until they were evicted.
func (d *DiskTier) dropOtherStateFormat(stateFormat string) error {
	marker := filepath.Join(d.dir, "state-format")
	written, err := os.ReadFile(marker)
	if string(written) == stateFormat {
		return nil
	}
	// The first release wrote no marker. Of its engines, only llama.cpp has changed its format since.
	if err != nil && !strings.HasPrefix(stateFormat, "llama.cpp/") {
		return cache.WriteBytes(marker, []byte(stateFormat))
	}
	files, err := os.ReadDir(d.dir)
	if err != nil {
		return err
	}
	for _, file := range files {
		if _, ours := parseName(file.Name()); ours {
			_ = os.Remove(filepath.Join(d.dir, file.Name()))
		}
	}
	return cache.WriteBytes(marker, []byte(stateFormat))
}

// adopt deletes a file of Baton's that is of no use, and leaves others' alone.
func (d *DiskTier) adopt(file os.DirEntry) {
	extent, ours := parseName(file.Name())
	if !ours {
		return
	}
	path := filepath.Join(d.dir, file.Name())
	info, err := file.Info()
	if err == nil {
		extent, err = readHead(path, extent)
	}
	if err != nil || path != d.path(extent) || info.Size() > d.capacity {
		_ = os.Remove(path)
		return
	}
	d.enter(&entry{Extent: extent, size: info.Size(), rank: info.ModTime()})
}

func (d *DiskTier) claimFolder(root, name string) error {
	for i := range maxSharers {
		d.dir = filepath.Join(root, fmt.Sprintf("%s-%d", name, i))
		// KV gives away the prompts that it was made from.
		if err := os.MkdirAll(d.dir, 0o700); err != nil {
			return err
		}
		d.lock = flock.New(filepath.Join(d.dir, "lock"))
		if locked, err := d.lock.TryLock(); locked || err != nil {
			return err
		}
	}
	return fmt.Errorf("%d workers already use %s", maxSharers, root)
}

func (d *DiskTier) path(e Extent) string { return filepath.Join(d.dir, nameOf(e, d.format)) }

// enter, discard, save, touch and assign are called under the store's lock. A nil tier saves and touches nothing.
func (d *DiskTier) enter(file *entry) {
	d.store.enter(d.store.files, file)
	d.shelf.put(file)
}

func (d *DiskTier) discard(file *entry) {
	if d.store.files[file.Key] == file {
		d.store.leave(d.store.files, file)
		_ = os.Remove(d.path(file.Extent))
	}
}

func (d *DiskTier) save(e *entry) {
	if d != nil && d.store.files[e.Key] == nil {
		d.assign(e.Extent)
	}
}

func (d *DiskTier) touch(e *entry) {
	if d == nil {
		return
	}
	if file := d.store.files[e.Key]; file != nil {
		if !e.rank.Truncate(touchStep).Equal(file.rank.Truncate(touchStep)) {
			d.assign(e.Extent)
		}
		file.takeDown()
		file.rank = later(file.rank, e.rank)
		d.shelf.put(file)
	}
}

func (d *DiskTier) assign(e Extent) {
	if !d.due[e.Key] && len(d.chores) < cap(d.chores) {
		d.due[e.Key] = true
		d.chores <- e
	}
}

// Run writes until ctx is done, and then for a little longer. It tells failed of the first of each run of failures.
func (d *DiskTier) Run(ctx context.Context, failed func(error)) {
	defer func() { _ = d.lock.Unlock() }()
	failing := false
	do := func(e Extent) {
		err := d.write(e)
		if err != nil && !failing {
			failed(err)
		}
		failing = err != nil
	}
	for ctx.Err() == nil {
		select {
		case e := <-d.chores:
			do(e)
		case <-ctx.Done():
		}
	}
	for end := time.Now().Add(flushLimit); len(d.chores) > 0 && time.Now().Before(end); {
		do(<-d.chores)
	}
}

func (d *DiskTier) write(extent Extent) error {
	s, name, path := d.store, nameOf(extent, d.format), d.path(extent)
	var b Block
	var rank time.Time
	s.mu.Lock()
	delete(d.due, extent.Key)
	file, e := s.files[extent.Key], s.entries[extent.Key]
	if file != nil {
		rank = file.rank
	} else if e != nil {
		b, rank = e.block(), e.rank
	}
	s.mu.Unlock()

	if size := fileSize(name, b); file == nil {
		if e == nil || size > d.capacity {
			return nil
		}
		d.makeRoom(size)
		if err := cache.Write(path, func(w io.Writer) error { return encodeFile(w, name, b) }); err != nil {
			return err
		}
		s.update(func() {
			rank = e.rank
			d.enter(&entry{Extent: extent, size: size, rank: rank})
		})
	}
	// In whole steps, so that the blocks of one request stay in one rank.
	return os.Chtimes(path, time.Time{}, rank.Truncate(touchStep))
}

func (d *DiskTier) makeRoom(size int64) {
	var paths []string
	d.store.update(func() {
		for d.shelf.bytes+size > d.capacity {
			file := d.shelf.first()
			d.store.leave(d.store.files, file)
			paths = append(paths, d.path(file.Extent))
		}
	})
	for _, path := range paths {
		_ = os.Remove(path)
	}
}

// read drops a file that it cannot use.
func (d *DiskTier) read(file *entry) (b Block, err error) {
	started := time.Now()
	content, err := os.ReadFile(d.path(file.Extent))
	if err == nil {
		b, err = decodeFile(content, nameOf(file.Extent, d.format), file.Extent)
	}
	if err != nil {
		d.store.update(func() { d.discard(file) })
		if os.IsNotExist(err) {
			return b, errEvicted
		}
		return b, fmt.Errorf("the cached file for position %d was dropped: %w", file.Start, err)
	}
	b.Arrival = Arrival{Origin: Disk, Took: time.Since(started)}
	return b, nil
}
