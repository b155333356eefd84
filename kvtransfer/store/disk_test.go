package store

import (
	"bytes"
	"context"
	"encoding/hex"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/testkit"
)

var (
	f16       = kvtransfer.Format{Type: "f16"}
	rotatedQ8 = kvtransfer.Format{Type: "q8_0", Rotated: true}
)

// onDisk returns a store with a disk tier, and a function that flushes and closes the tier.
func onDisk(t *testing.T, root string, capacity int64, format kvtransfer.Format) (*Store, func()) {
	return onDiskFor(t, root, capacity, &batonv1.Fingerprint{KvType: format.Type, KvRotation: format.Rotated})
}

func onDiskFor(t *testing.T, root string, capacity int64, model *batonv1.Fingerprint) (*Store, func()) {
	s := storeOf(100)
	d := testkit.Must(OpenDisk(s, root, "w", capacity, model))
	return s, func() {
		stopped, stop := context.WithCancel(t.Context())
		stop()
		d.Run(stopped, func(err error) { t.Error(err) })
	}
}

// cacheOnDisk runs a worker that caches a prompt, and returns the file of its second block.
func cacheOnDisk(t *testing.T, root string, c kvtransfer.Chain) string {
	s, stop := onDisk(t, root, 1<<20, f16)
	put(s, nil, c).Close()
	stop()
	return s.disk.path(c.Block(kvtransfer.BlockTokens, c.Len()))
}

func load(t *testing.T, s *Store, c kvtransfer.Chain) (blocks int, err error) {
	queue := s.NewRefs(nil).NewQueue()
	defer queue.Close()
	blocks, err = queue.Load(t.Context(), c.Blocks(0, c.Len()))
	for _, b := range queue.blocks {
		if !bytes.Equal(b.Data, dataOf(b.Extent)) || b.Checksum != kvtransfer.Checksum(b.Data) || b.Origin != kvtransfer.Disk {
			t.Errorf("the block at %d came back as another", b.Start)
		}
	}
	return blocks, err
}

func TestTheDiskIsWarmAfterARestart(t *testing.T) {
	root, c := t.TempDir(), chainOf(testkit.Prompt(1, 200))
	cacheOnDisk(t, root, c)
	s, stop := onDisk(t, root, 1<<20, f16)
	defer stop()
	index := new(kvtransfer.Index)
	report, _ := s.Report(100)
	index.Apply(report)
	if index.Match(c, 0) != 200 || s.Match(InMemory, c, 0, 200) != 0 ||
		testkit.Must(load(t, s, c)) != 4 || s.Match(InMemory, c, 0, 200) != 200 {
		t.Errorf("reported %v", report)
	}
	second, stop := onDisk(t, root, 1<<20, f16)
	defer stop()
	wantBlocks(t, second, []kvtransfer.Chain{c}, 0)
}

// Later releases must read this, or compute the block anew.
func TestVersion1OfTheFileFormat(t *testing.T) {
	const name = "a3d1d4f7f688558e70bcb1f695978a317ec36bad2306603483c952894ac472d5-0-64-q8_0_rotated.kv"
	root := t.TempDir()
	testkit.Check(t, os.MkdirAll(filepath.Join(root, "kv-v1", "w-0"), 0o700))
	content := "baton kv file 1 " + name + "\n\x83\x92\x06\xe3123456789"
	testkit.Check(t, os.WriteFile(filepath.Join(root, "kv-v1", "w-0", name), []byte(content), 0o600))
	s, stop := onDisk(t, root, 1<<20, rotatedQ8)
	defer stop()
	key := kvtransfer.Key(testkit.Must(hex.DecodeString(name[:64])))
	if b := testkit.Must(s.Find(key)); string(b.Data) != "123456789" || b.End != 64 {
		t.Errorf("read %+v", b)
	}
}

func TestBlocksOfAnotherStateFormatAreDropped(t *testing.T) {
	root, c := t.TempDir(), prompt(1, 3)
	// The first release's folders name no state format.
	cacheOnDisk(t, root, c)
	for _, step := range []struct {
		stateFormat string
		kept        int
	}{
		{"sim/1", 3},
		{"llama.cpp/1.0/unified", 0},
		{"llama.cpp/1.0/unified", 3},
		{"llama.cpp/1.1/unified", 0},
		{"", 0},
		{"llama.cpp/1.0/unified", 0},
	} {
		s, stop := onDiskFor(t, root, 1<<20, &batonv1.Fingerprint{KvType: "f16", StateFormat: step.stateFormat})
		if files := testkit.Must(
			filepath.Glob(filepath.Join(s.disk.folder.path, "*.kv")),
		); len(files) != step.kept ||
			(s.Usage().Disk > 0) != (step.kept > 0) {
			t.Errorf("%+v: the folder holds %q", step, files)
		}
		put(s, nil, c).Close()
		stop()
		if step.stateFormat == "" {
			testkit.Check(t, os.Remove(filepath.Join(s.disk.folder.path, "state-format")))
		}
	}
}

func TestNoDamagedFileIsEverRead(t *testing.T) {
	root, c := t.TempDir(), prompt(1, 3)
	path := cacheOnDisk(t, root, c)
	sound := testkit.Must(os.ReadFile(path))
	damaged := [][]byte{
		append(bytes.Clone(sound), 0), bytes.Replace(sound, []byte("file 1"), []byte("file 2"), 1),
		testkit.Must(os.ReadFile(filepath.Join(filepath.Dir(path), fileName(c.Block(0, 64), f16)))),
	}
	for i := range sound {
		flipped := bytes.Clone(sound)
		flipped[i] ^= 1
		damaged = append(damaged, flipped, sound[:i])
	}
	for _, content := range damaged {
		testkit.Check(t, os.WriteFile(path, content, 0o600))
		s, stop := onDisk(t, root, 1<<20, f16)
		blocks, err := load(t, s, c)
		// A damaged header is found at once, and damaged data when it is read.
		if err != nil {
			testkit.WantError(t, err, "position 64 was dropped")
		}
		if _, err := os.Stat(path); blocks != 1 || err == nil {
			t.Fatalf("loaded %d blocks from %q", blocks, content)
		}
		wantBlocks(t, s, []kvtransfer.Chain{c}, 1)
		stop()
	}
}

func TestOpeningClearsOnlyWhatIsOursAndOfNoUse(t *testing.T) {
	root, c := t.TempDir(), prompt(1, 3)
	path := cacheOnDisk(t, root, c)
	foreign := filepath.Join(filepath.Dir(path), "notes.txt")
	for _, name := range []string{path + ".partial-1", foreign} {
		testkit.Check(t, os.WriteFile(name, nil, 0o600))
	}
	s, stop := onDisk(t, root, 1<<20, rotatedQ8)
	stop()
	left := testkit.Must(filepath.Glob(filepath.Join(filepath.Dir(path), "*")))
	if len(left) != 2 || left[1] != foreign || s.Usage().Disk != 0 {
		t.Errorf("left %q", left)
	}
}

func TestTheDiskStaysWithinItsSizeAndKeepsFirstBlocks(t *testing.T) {
	const capacity = 2000
	root, c := t.TempDir(), prompt(1, 20)
	first, stop := onDisk(t, root, capacity, f16)
	put(first, nil, c).Close()
	stop()
	for size, blocks := range []int{3, 2} {
		s, stop := onDisk(t, root, capacity/int64(size+1), f16)
		stop()
		var used int64
		for _, file := range testkit.Must(os.ReadDir(s.disk.folder.path)) {
			used += testkit.Must(file.Info()).Size()
		}
		if used != s.Usage().Disk || used > capacity/int64(size+1) || s.Match(InMemoryOrOnDisk, c, 0, c.Len()) < blocks*kvtransfer.BlockTokens {
			t.Errorf("%d bytes are on disk, and match %d", used, s.Match(InMemoryOrOnDisk, c, 0, c.Len()))
		}
	}
}

func TestAFailingDiskIsReportedOnceAndHarmsNothing(t *testing.T) {
	s, c := storeOf(100), prompt(1, 5)
	d := testkit.Must(OpenDisk(s, t.TempDir(), "w", 1<<20, testModel))
	testkit.Check(t, os.RemoveAll(d.folder.path))
	testkit.Check(t, os.WriteFile(d.folder.path, nil, 0o600))
	put(s, nil, c).Close()
	stopped, stop := context.WithCancel(t.Context())
	stop()
	var told []string
	d.Run(stopped, func(err error) { told = append(told, err.Error()) })
	if len(told) != 1 || !strings.Contains(told[0], d.folder.path) {
		t.Errorf("told %q", told)
	}
	wantBlocks(t, s, []kvtransfer.Chain{c}, 5)
}

func TestTheDiskTierStaysPrivateWhenItsFolderIsDeleted(t *testing.T) {
	root := filepath.Join(t.TempDir(), "cache")
	s, stop := onDisk(t, root, 1<<20, f16)
	testkit.Check(t, os.RemoveAll(root))
	put(s, nil, prompt(1, 2)).Close()
	stop()
	files := testkit.Must(filepath.Glob(filepath.Join(s.disk.folder.path, "*.kv")))
	if len(files) != 2 {
		t.Fatalf("the folder holds %q", files)
	}
	if mode := testkit.Must(os.Stat(s.disk.folder.path)).Mode().Perm(); mode != 0o700 {
		t.Errorf("the folder has the mode %o", mode)
	}
}
