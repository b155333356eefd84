package kvtransfer_test

import (
	"bytes"
	"errors"
	"slices"
	"testing"

	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/kvtransfer/store"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/testkit"
)

var testModel = &batonv1.Fingerprint{Weights: "w", Tokenizer: "t", Rope: "r", StateFormat: "s", KvType: "f16"}

func chainOf(tokens []int32) kvtransfer.Chain { return kvtransfer.NewChain(testModel, "", tokens) }

func blocksOf(tokens []int32) []kvtransfer.Extent { return chainOf(tokens).Blocks(0, len(tokens)) }

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func newStore() *store.Store { return store.New(store.Config{Capacity: 1 << 20}) }

func dial(t *testing.T, service batonv1.KVServiceServer) *grpc.ClientConn {
	return testkit.Serve(t, func(server *grpc.Server) { batonv1.RegisterKVServiceServer(server, service) })
}

// watchedCache is a store that lists the blocks which it is told are redundant.
type watchedCache struct {
	*store.Store
	redundant chan kvtransfer.Key
}

func (c watchedCache) MarkRedundant(key kvtransfer.Key) { c.redundant <- key }

func TestFetchBringsWhatAPeerStillHas(t *testing.T) {
	model := kvtransfer.Model{Fingerprint: testModel, BlockBytes: 2}
	blocks := blocksOf(testkit.Prompt(1, 5*kvtransfer.BlockTokens))
	cache := watchedCache{newStore(), make(chan kvtransfer.Key, len(blocks))}
	for _, block := range blocks[:3] {
		cache.NewRefs(nil).Put(block, []byte("kv"))
	}
	peer := dial(t, &kvtransfer.Sender{Model: model, Incarnation: "here", Cache: cache})
	queue := newStore().NewRefs(nil).NewQueue()
	fetch := func(incarnation string) (int, error) {
		return kvtransfer.Puller{Model: model}.Fetch(t.Context(), peer, &batonv1.CacheSource{Incarnation: incarnation}, blocks[1:], queue)
	}

	count := testkit.Must(fetch("here"))
	if first, _ := queue.Peek(); count != 2 || first.Start != kvtransfer.BlockTokens || first.Origin != kvtransfer.Peer {
		t.Errorf("fetched %d blocks, the first of them %+v", count, first)
	}
	if len(cache.redundant) != 2 || <-cache.redundant != blocks[1].Key {
		t.Error("the peer was not told which of its blocks are redundant")
	}
	_, err := fetch("earlier")
	testkit.WantError(t, err, "another worker process")
}

func TestTheWireHasTheSmallerFormat(t *testing.T) {
	model := func(kvType string) kvtransfer.Model {
		f := proto.CloneOf(testModel)
		f.KvType = kvType
		f.KvRotation = kvType != "f16"
		f.KvConvertible = true
		return kvtransfer.Model{Fingerprint: f, BlockBytes: 100, Convert: func(state []byte, _, to kvtransfer.Format) ([]byte, error) {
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
		from := newStore()
		blocks := blocksOf(testkit.Prompt(0, 64))
		queue := newStore().NewRefs(nil).NewQueue()
		from.NewRefs(nil).Put(blocks[0], []byte("kv"))
		peer := dial(t, &kvtransfer.Sender{Model: model(c.from), Cache: from})
		testkit.Must(kvtransfer.Puller{Model: model(c.to), Quantized: c.quantized}.Fetch(t.Context(), peer, nil, blocks, queue))
		if b, _ := queue.Peek(); b.Wire.Type != c.wire || string(b.Data) != c.path || b.Checksum != kvtransfer.Checksum(b.Data) {
			t.Errorf("%+v: %q came as %s", c, b.Data, b.Wire.Type)
		}
	}
}

// scripted answers a pull with plain protobuf messages, as another implementation would.
type scripted struct {
	batonv1.UnimplementedKVServiceServer
	header *batonv1.BlockHeader
	frames [][]byte
}

func (s *scripted) Pull(_ *batonv1.PullRequest, stream grpc.ServerStreamingServer[batonv1.PullResponse]) error {
	err := stream.Send(&batonv1.PullResponse{Kind: &batonv1.PullResponse_Header{Header: s.header}})
	for _, data := range s.frames {
		err = errors.Join(err, stream.Send(&batonv1.PullResponse{Kind: &batonv1.PullResponse_Data{Data: data}}))
	}
	return err
}

func TestOnlyVerifiedBlocksEnterTheQueue(t *testing.T) {
	tokens, model := testkit.Prompt(0, 64), kvtransfer.Model{Fingerprint: testModel, BlockBytes: 6}
	key := blocksOf(tokens)[0].Key
	good := &batonv1.BlockHeader{Key: key[:], End: 64, Size: 6, Checksum: kvtransfer.Checksum([]byte("abcdef")), KvType: "f16"}
	for _, c := range []struct {
		want   string
		damage func(*scripted)
	}{
		{"", func(*scripted) {}},
		{"fails its checksum", func(s *scripted) { s.frames[1] = []byte("dEf") }},
		{"fails its checksum", func(s *scripted) { slices.Reverse(s.frames) }},
		{"ended early", func(s *scripted) { s.frames = s.frames[:1] }},
		{"does not fit", func(s *scripted) { s.frames[1] = []byte("defg") }},
		{"does not fit", func(s *scripted) { s.frames[1] = nil }},
		{"in place of 0 to 64", func(s *scripted) {
			s.header.Start = 64
			s.header.End = 128
		}},
		{"another prompt or model", func(s *scripted) { s.header.Key = make([]byte, len(key)) }},
		{"another kv_type", func(s *scripted) { s.header.KvType = "q8_0" }},
		{"kv_rotation", func(s *scripted) { s.header.KvRotation = true }},
		{"6 at most", func(s *scripted) { s.header.Size = 1 << 50 }},
		{"claims -1 bytes", func(s *scripted) { s.header.Size = -1 }},
	} {
		script := &scripted{header: proto.CloneOf(good), frames: [][]byte{[]byte("abc"), []byte("def")}}
		c.damage(script)
		blocks := newStore()
		queue := blocks.NewRefs(nil).NewQueue()
		err := kvtransfer.Puller{Model: model}.Pull(t.Context(), dial(t, script), nil, chainOf(tokens), 0, queue)
		block, entered := queue.Peek()
		if c.want == "" {
			if err != nil || !bytes.Equal(block.Data, []byte("abcdef")) {
				t.Errorf("a sound block gave %q and %v", block.Data, err)
			}
			continue
		}
		testkit.WantError(t, err, c.want)
		if entered || blocks.Usage().Pinned != 0 {
			t.Errorf("%s: the store still holds %d bytes", c.want, blocks.Usage().Pinned)
		}
	}
}
