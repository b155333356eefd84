package kvtransfer

import (
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/testkit"
)

func TestFetchBringsWhatAPeerStillHas(t *testing.T) {
	l, c := newLink(t, smallBlock, 1<<20, time.Hour), prompt(1, 5)
	hold(l.from, nil, chainOf(c.tokens[:3*BlockTokens])).Close()
	queue := l.to.NewHold(nil).NewQueue()
	fetch := func(incarnation string) (int, error) {
		return Puller{Model: l.model}.Fetch(t.Context(), l.conn, &batonv1.CacheSource{Incarnation: incarnation}, c.Blocks(BlockTokens, len(c.tokens)), queue)
	}
	if count := testkit.Must(fetch("here")); count != 2 || queue.blocks[0].Start != BlockTokens || queue.blocks[1].Origin != Peer {
		t.Errorf("fetched %d blocks: %+v", count, queue.blocks)
	}
	if l.from.spare.Len() != 2 || l.from.kept.Len() != 1 {
		t.Errorf("the peer has %d spare blocks", l.from.spare.Len())
	}
	_, err := fetch("earlier")
	testkit.WantError(t, err, "another worker process")
}

func TestAPullLeavesOutWhatThePullerHolds(t *testing.T) {
	l, tokens := newLink(t, smallBlock, 1<<20, time.Hour), counting(200)
	lease, queue := l.grant("job", tokens), l.to.NewHold(nil).NewQueue()
	for more := true; more; {
		more = l.offer(lease)
	}
	testkit.Check(t, Puller{Model: l.model}.Pull(t.Context(), l.conn, &batonv1.Lease{Job: jobID("job")}, chainOf(tokens), 128, queue))
	if len(queue.blocks) != 2 || queue.blocks[0].Start != 128 {
		t.Errorf("pulled %+v", queue.blocks)
	}
}

func TestAJobsPatienceLengthensItsLease(t *testing.T) {
	l := newLink(t, smallBlock, 1<<20, time.Second)
	job := &batonv1.PrefillJob{Id: jobID("job"), Fingerprint: testPrint, TokenCount: 1, Patience: durationpb.New(time.Hour)}
	if lease := testkit.Must(l.server.Grant(t.Context(), job, acceptAll)); lease.timeToLive != time.Hour+time.Second {
		t.Errorf("the lease lasts %s", lease.timeToLive)
	}
}

func TestTheWireHasTheSmallerFormat(t *testing.T) {
	model := func(kvType string) Model {
		f := proto.CloneOf(testPrint)
		f.KvType, f.KvRotation, f.KvConvertible = kvType, kvType != "f16", true
		return Model{Fingerprint: f, BlockBytes: smallBlock, Convert: func(state []byte, _, to Format) ([]byte, error) {
			return append(append([]byte{}, state...), " "+to.Type...), nil
		}}
	}
	for _, c := range []struct {
		from, to   string
		quantized  bool
		wire, path string
	}{
		{"f16", "f16", false, "f16", "kv"},
		{"f16", "f16", true, "q8_0", "kv q8_0 f16"},
		{"f16", "q8_0", false, "q8_0", "kv q8_0"},
		{"q8_0", "f16", false, "q8_0", "kv f16"},
		{"q8_0", "q8_0", true, "q8_0", "kv"},
	} {
		from, blocks, queue := storeOf(10), blocksOf(testPrint, "", counting(64)), storeOf(10).NewHold(nil).NewQueue()
		from.NewHold(nil).Put(blocks[0], []byte("kv"))
		peer := dial(t, NewServer(from, model(c.from), "", time.Hour))
		testkit.Must(Puller{Model: model(c.to), Quantized: c.quantized}.Fetch(t.Context(), peer, nil, blocks, queue))
		if b, _ := queue.Peek(); b.Wire.Type != c.wire || string(b.Data) != c.path || b.checksum != checksum(b.Data) {
			t.Errorf("%+v: %q came as %s", c, b.Data, b.Wire.Type)
		}
	}
}
