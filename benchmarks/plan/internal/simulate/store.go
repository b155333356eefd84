package simulate

import (
	"container/list"
	"encoding/binary"
	"math/rand/v2"
	"slices"

	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// outline names a prompt's blocks by its parts, which is far quicker than hashing tokens.
type outline struct{ kvtransfer.Chain }

func outlineOf(r workload.Request, blank []int32) outline {
	mix := func(a, b uint64) uint64 { return rand.NewPCG(a, b).Uint64() }
	keyOf := func(n uint64) (key kvtransfer.Key) {
		binary.BigEndian.PutUint64(key[:], n)
		return key
	}
	needs := r.Input - 1
	keys := make([]kvtransfer.Key, 0, needs/kvtransfer.BlockTokens)
	path, end := uint64(0), 0
	for _, part := range r.Parts {
		path, end = mix(mix(path, uint64(end)), part.ID), min(needs, end+part.Tokens)
		for len(keys) < end/kvtransfer.BlockTokens {
			keys = append(keys, keyOf(mix(path, uint64(len(keys)))))
		}
	}
	return outline{kvtransfer.Outline(keyOf(path), keys, blank[:needs])}
}

func (o outline) chainFor(*batonv1.Fingerprint) kvtransfer.Chain { return o.Chain }

// store is a worker's cache of full blocks. It evicts spare ones first, and then the least recently used.
type store struct {
	index  kvtransfer.Index
	room   int
	byUse  list.List
	places map[uint64]*list.Element
}

func newStore(c *batonv1.Capacity) *store {
	return &store{room: int(c.GetStoreBytes() / int64(c.GetKvTokenBytes()) / kvtransfer.BlockTokens), places: map[uint64]*list.Element{}}
}

// keep takes in the blocks between two positions, so that the deepest goes first.
func (s *store) keep(o outline, from, end int, spare bool) {
	if s == nil {
		return
	}
	added, removed := new(batonv1.CacheReport), new(batonv1.CacheReport)
	blocks := o.Blocks(o.Boundary(from), o.Boundary(min(end, len(o.Tokens()))))
	if !spare {
		slices.Reverse(blocks)
	}
	for _, block := range blocks {
		hint := block.Hint()
		if s.places[hint] == nil {
			s.places[hint], added.Added = s.byUse.PushBack(hint), append(added.Added, hint)
		}
		if !spare {
			s.byUse.MoveToFront(s.places[hint])
		}
	}
	for len(s.places) > s.room {
		hint := s.byUse.Remove(s.byUse.Back()).(uint64)
		delete(s.places, hint)
		removed.Removed = append(removed.Removed, hint)
	}
	s.index.Apply(added)
	s.index.Apply(removed)
}
