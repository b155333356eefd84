package store

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/host/cache"
)

const (
	maxQueuedWrites = 1 << 15
	// flushLimit is how long a stopping worker goes on writing.
	flushLimit = 3 * time.Second
	// touchStep is the resolution of a file's modification time, so that a hot block is not touched at every use.
	touchStep = time.Minute
)

// Disk is the tier that keeps a copy of a store's blocks in files. It writes in the background,
// and skips a block that leaves memory before its turn comes.
type Disk struct {
	store    *Store
	folder   folder
	format   kvtransfer.Format
	capacity int64
	// writeQueue has the blocks whose files are to be written or touched.
	writeQueue chan kvtransfer.Extent

	// These are guarded by the store's lock. queued has the keys that are in writeQueue.
	files  evictionHeap
	queued map[kvtransfer.Key]bool
}

// OpenDisk adds a disk tier to an empty store, with the blocks that an earlier worker of this name left under root.
// The worker has its folder to itself until Run returns.
func OpenDisk(s *Store, root, name string, capacity int64, model *batonv1.Fingerprint) (*Disk, error) {
	f, err := lockFolder(filepath.Join(root, "kv-v"+fileVersion), name)
	if err != nil {
		return nil, err
	}
	var files []os.DirEntry
	err = f.dropOtherStateFormat(model.GetStateFormat())
	if err == nil {
		files, err = os.ReadDir(f.path)
	}
	if err != nil {
		f.unlock()
		return nil, err
	}
	d := &Disk{
		store: s, folder: f, format: kvtransfer.FormatOf(model), capacity: capacity,
		writeQueue: make(chan kvtransfer.Extent, maxQueuedWrites), queued: map[kvtransfer.Key]bool{},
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

// Run writes files until ctx is done, and then for up to flushLimit more. It calls failed for the first of each run of failures.
func (d *Disk) Run(ctx context.Context, failed func(error)) {
	defer d.folder.unlock()
	failing := false
	write := func(e kvtransfer.Extent) {
		err := d.write(e)
		if err != nil && !failing {
			failed(err)
		}
		failing = err != nil
	}
	for ctx.Err() == nil {
		select {
		case e := <-d.writeQueue:
			write(e)
		case <-ctx.Done():
		}
	}
	deadline := time.Now().Add(flushLimit)
	for len(d.writeQueue) > 0 && time.Now().Before(deadline) {
		write(<-d.writeQueue)
	}
}

func (d *Disk) path(e kvtransfer.Extent) string {
	return filepath.Join(d.folder.path, fileName(e, d.format))
}

// write stores a block that has no file yet, and sets the file's modification time to the block's last use.
func (d *Disk) write(extent kvtransfer.Extent) error {
	s := d.store
	s.mu.Lock()
	delete(d.queued, extent.Key)
	file := s.catalog.onDisk[extent.Key]
	inMemory := s.catalog.inMemory[extent.Key]
	var block kvtransfer.Block
	var lastUse time.Time
	if file != nil {
		lastUse = file.lastUse
	} else if inMemory != nil {
		block = inMemory.block()
	}
	s.mu.Unlock()

	if file == nil {
		name := fileName(extent, d.format)
		size := max(fileSize(name, block), s.config.MinFileBytes)
		if inMemory == nil || size > d.capacity {
			return nil
		}
		d.makeRoom(size)
		// Someone may have deleted the folder since the last write.
		if err := d.folder.ensurePrivate(); err != nil {
			return err
		}
		if err := cache.Write(d.path(extent), func(w io.Writer) error { return encodeFile(w, name, block) }); err != nil {
			return err
		}
		s.update(func() {
			lastUse = inMemory.lastUse
			d.add(&entry{Extent: extent, size: size, lastUse: lastUse})
		})
	}
	// Rounding gives all blocks of one request the same time, so that after a restart its last blocks are still evicted first.
	return os.Chtimes(d.path(extent), time.Time{}, lastUse.Truncate(touchStep))
}

// makeRoom evicts files until so many more bytes fit.
func (d *Disk) makeRoom(size int64) {
	var paths []string
	d.store.update(func() {
		for d.files.bytes+size > d.capacity {
			file := d.files.first()
			d.store.catalog.remove(d.store.catalog.onDisk, file)
			paths = append(paths, d.path(file.Extent))
		}
	})
	for _, path := range paths {
		_ = os.Remove(path)
	}
}

// read returns a file's block. It deletes a file that it cannot use.
func (d *Disk) read(file *entry) (b kvtransfer.Block, err error) {
	started := time.Now()
	content, err := os.ReadFile(d.path(file.Extent))
	if err == nil {
		b, err = decodeFile(content, fileName(file.Extent, d.format), file.Extent)
	}
	if err != nil {
		d.store.update(func() { d.delete(file) })
		if errors.Is(err, fs.ErrNotExist) {
			return b, kvtransfer.ErrEvicted
		}
		return b, fmt.Errorf("the cached file for position %d was dropped: %w", file.Start, err)
	}
	b.Arrival = kvtransfer.Arrival{Origin: kvtransfer.Disk, Took: time.Since(started)}
	return b, nil
}

// The methods below need the store's lock.

// adopt takes in a file that an earlier worker left. It deletes a block file that is of no use, and leaves other files alone.
func (d *Disk) adopt(file os.DirEntry) {
	extent, isBlock := parseFileName(file.Name())
	if !isBlock {
		return
	}
	path := filepath.Join(d.folder.path, file.Name())
	info, err := file.Info()
	if err == nil {
		extent, err = readHeader(path, extent)
	}
	if err != nil || path != d.path(extent) || info.Size() > d.capacity {
		_ = os.Remove(path)
		return
	}
	d.add(&entry{Extent: extent, size: max(info.Size(), d.store.config.MinFileBytes), lastUse: info.ModTime()})
}

func (d *Disk) add(file *entry) {
	d.store.catalog.add(d.store.catalog.onDisk, file)
	d.files.put(file)
}

func (d *Disk) delete(file *entry) {
	if blocks := d.store.catalog; blocks.onDisk[file.Key] == file {
		blocks.remove(blocks.onDisk, file)
		_ = os.Remove(d.path(file.Extent))
	}
}

// save queues a block in memory to be written, unless it has a file. On a nil Disk it does nothing.
func (d *Disk) save(e *entry) {
	if d != nil && d.store.catalog.onDisk[e.Key] == nil {
		d.enqueue(e.Extent)
	}
}

// touch passes the last use of a block in memory on to its file. On a nil Disk it does nothing.
func (d *Disk) touch(e *entry) {
	if d == nil {
		return
	}
	file := d.store.catalog.onDisk[e.Key]
	if file == nil {
		return
	}
	if !e.lastUse.Truncate(touchStep).Equal(file.lastUse.Truncate(touchStep)) {
		d.enqueue(e.Extent)
	}
	file.touch(e.lastUse)
	d.files.put(file)
}

// enqueue drops the write if the queue is full, since the disk is only a cache.
func (d *Disk) enqueue(e kvtransfer.Extent) {
	if !d.queued[e.Key] && len(d.writeQueue) < cap(d.writeQueue) {
		d.queued[e.Key] = true
		d.writeQueue <- e
	}
}
