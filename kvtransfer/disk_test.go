package kvtransfer

import (
	"bytes"
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/testkit"
)

var f16 = Format{Type: "f16"}

// onDisk returns a store, and what ends its worker.
func onDisk(t *testing.T, root string, capacity int64, format Format) (*Store, func()) {
	return onDiskFor(t, root, capacity, &batonv1.Fingerprint{KvType: format.Type, KvRotation: format.Rotated})
}

func onDiskFor(t *testing.T, root string, capacity int64, model *batonv1.Fingerprint) (*Store, func()) {
	s := storeOf(100)
	d := testkit.Must(s.OpenDisk(root, "w", capacity, model))
	return s, func() {
		stopped, stop := context.WithCancel(t.Context())
		stop()
		d.Run(stopped, func(err error) { t.Error(err) })
	}
}

// leave runs a worker that caches a prompt, and returns the file of its second block.
func leave(t *testing.T, root string, c Chain) string {
	s, stop := onDisk(t, root, 1<<20, f16)
	hold(s, nil, c).Close()
	stop()
	return s.disk.path(c.Block(BlockTokens, len(c.tokens)))
}

func load(t *testing.T, s *Store, c Chain) (blocks int, err error) {
	queue := s.NewHold(nil).NewQueue()
	defer queue.Close()
	blocks, err = queue.Load(t.Context(), c.Blocks(0, len(c.tokens)))
	for _, b := range queue.blocks {
		if !bytes.Equal(b.Data, dataOf(b.Extent)) || b.checksum != checksum(b.Data) || b.Origin != Disk {
			t.Errorf("the block at %d came back as another", b.Start)
		}
	}
	return blocks, err
}

func TestTheDiskIsWarmAfterARestart(t *testing.T) {
	root, c := t.TempDir(), chainOf(counting(200))
	leave(t, root, c)
	s, stop := onDisk(t, root, 1<<20, f16)
	defer stop()
	index := new(Index)
	report, _ := s.Report(100)
	index.Apply(report)
	if index.Reach(c, 0) != 200 || s.Reach(c, 0, 200) != 0 || testkit.Must(load(t, s, c)) != 4 || s.Reach(c, 0, 200) != 200 {
		t.Errorf("reported %v", report)
	}
	beside, stop := onDisk(t, root, 1<<20, f16)
	defer stop()
	wantBlocks(t, beside, []Chain{c}, 0)
}

// Later releases must read this, or compute the block anew.
func TestVersion1OfTheFileFormat(t *testing.T) {
	const name = "a3d1d4f7f688558e70bcb1f695978a317ec36bad2306603483c952894ac472d5-0-64-q8_0_rotated.kv"
	root := t.TempDir()
	testkit.Check(t, os.MkdirAll(filepath.Join(root, "kv-v1", "w-0"), 0o700))
	testkit.Check(t, os.WriteFile(filepath.Join(root, "kv-v1", "w-0", name), []byte("baton kv file 1 "+name+"\n\x83\x92\x06\xe3123456789"), 0o600))
	s, stop := onDisk(t, root, 1<<20, Format{"q8_0", true})
	defer stop()
	if b := testkit.Must(s.find(blocksOf(testPrint, "tenant", counting(64))[0].Key)); string(b.Data) != "123456789" || b.End != 64 {
		t.Errorf("read %+v", b)
	}
}

func TestBlocksOfAnotherStateFormatAreDropped(t *testing.T) {
	root, c := t.TempDir(), prompt(1, 3)
	// The first release's folders name no state format.
	leave(t, root, c)
	for _, step := range []struct {
		stateFormat string
		kept        int
	}{{"sim/1", 3}, {"llama.cpp/1.0/unified", 0}, {"llama.cpp/1.0/unified", 3}, {"llama.cpp/1.1/unified", 0}, {"", 0}, {"llama.cpp/1.0/unified", 0}} {
		s, stop := onDiskFor(t, root, 1<<20, &batonv1.Fingerprint{KvType: "f16", StateFormat: step.stateFormat})
		if files := testkit.Must(filepath.Glob(filepath.Join(s.disk.dir, "*.kv"))); len(files) != step.kept || (s.Usage().Disk > 0) != (step.kept > 0) {
			t.Errorf("%+v: the folder holds %q", step, files)
		}
		hold(s, nil, c).Close()
		stop()
		if step.stateFormat == "" {
			testkit.Check(t, os.Remove(filepath.Join(s.disk.dir, "state-format")))
		}
	}
}

func TestNoDamagedFileIsEverRead(t *testing.T) {
	root, c := t.TempDir(), prompt(1, 3)
	path := leave(t, root, c)
	sound := testkit.Must(os.ReadFile(path))
	damaged := [][]byte{
		append(bytes.Clone(sound), 0), bytes.Replace(sound, []byte("file 1"), []byte("file 2"), 1),
		testkit.Must(os.ReadFile(filepath.Join(filepath.Dir(path), nameOf(c.Block(0, 64), f16)))),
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
		// A damaged head is found at once, and damaged data when it is read.
		if err != nil {
			testkit.WantError(t, err, "position 64 was dropped")
		}
		if _, err := os.Stat(path); blocks != 1 || err == nil {
			t.Fatalf("loaded %d blocks from %q", blocks, content)
		}
		wantBlocks(t, s, []Chain{c}, 1)
		stop()
	}
}

func TestOpeningClearsOnlyWhatIsOursAndOfNoUse(t *testing.T) {
	root, c := t.TempDir(), prompt(1, 3)
	path := leave(t, root, c)
	foreign := filepath.Join(filepath.Dir(path), "notes.txt")
	for _, name := range []string{path + ".partial-1", foreign} {
		testkit.Check(t, os.WriteFile(name, nil, 0o600))
	}
	s, stop := onDisk(t, root, 1<<20, Format{"q8_0", true})
	stop()
	left := testkit.Must(filepath.Glob(filepath.Join(filepath.Dir(path), "*")))
	if len(left) != 2 || left[1] != foreign || s.Usage().Disk != 0 {
		t.Errorf("left %q", left)
	}
}

func TestTheDiskStaysWithinItsSizeAndKeepsHeads(t *testing.T) {
	const capacity = 2000
	root, c := t.TempDir(), prompt(1, 20)
	first, stop := onDisk(t, root, capacity, f16)
	hold(first, nil, c).Close()
	stop()
	for size, blocks := range []int{3, 2} {
		s, stop := onDisk(t, root, capacity/int64(size+1), f16)
		stop()
		var used int64
		for _, file := range testkit.Must(os.ReadDir(s.disk.dir)) {
			used += testkit.Must(file.Info()).Size()
		}
		if used != s.Usage().Disk || used > capacity/int64(size+1) || s.ReachWithDisk(c, 0, len(c.tokens)) < blocks*BlockTokens {
			t.Errorf("%d bytes are on disk, and reach %d", used, s.ReachWithDisk(c, 0, len(c.tokens)))
		}
	}
}

func TestAFailingDiskIsToldOnceAndHarmsNothing(t *testing.T) {
	s, c := storeOf(100), prompt(1, 5)
	d := testkit.Must(s.OpenDisk(t.TempDir(), "w", 1<<20, testPrint))
	testkit.Check(t, os.RemoveAll(d.dir))
	testkit.Check(t, os.WriteFile(d.dir, nil, 0o600))
	hold(s, nil, c).Close()
	stopped, stop := context.WithCancel(t.Context())
	stop()
	var told []string
	d.Run(stopped, func(err error) { told = append(told, err.Error()) })
	if len(told) != 1 || !strings.Contains(told[0], d.dir) {
		t.Errorf("told %q", told)
	}
	wantBlocks(t, s, []Chain{c}, 5)
}
