package store

import (
	"bytes"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"pgregory.net/rapid"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/testkit"
)

var testModel = &batonv1.Fingerprint{Weights: "w", Tokenizer: "t", Rope: "r", StateFormat: "s", KvType: "f16"}

func chainOf(tokens []int32) kvtransfer.Chain { return kvtransfer.NewChain(testModel, "", tokens) }

const smallBlock = 100

func dataOf(e kvtransfer.Extent) []byte { return bytes.Repeat(e.Key[:10], smallBlock/10) }

func prompt(seed, blocks int) kvtransfer.Chain {
	return chainOf(testkit.Prompt(seed, blocks*kvtransfer.BlockTokens))
}

func storeOf(blocks int) *Store {
	return New(Config{Capacity: int64(blocks * smallBlock), RetainShare: 0.25})
}

// put caches a whole prompt for a request that is still running.
func put(s *Store, plan *batonv1.CachePlan, c kvtransfer.Chain) *Refs {
	refs := s.NewRefs(plan)
	for _, e := range c.Blocks(0, c.Len()) {
		refs.Put(e, dataOf(e))
	}
	return refs
}

// use is a whole request, which takes a moment of synctest's fake clock.
func use(s *Store, plan *batonv1.CachePlan, c kvtransfer.Chain) {
	put(s, plan, c).Close()
	time.Sleep(time.Millisecond)
}

func wantBlocks(t *testing.T, s *Store, chains []kvtransfer.Chain, want ...int) {
	t.Helper()
	var got []int
	for _, c := range chains {
		got = append(got, s.Match(InMemoryOrOnDisk, c, 0, c.Len())/kvtransfer.BlockTokens)
	}
	if !slices.Equal(got, want) {
		t.Errorf("the store has %d blocks of the prompts, want %d", got, want)
	}
}

func TestTheLeastRecentPromptLosesItsDeepestBlocks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, c := storeOf(10), []kvtransfer.Chain{prompt(0, 4), prompt(1, 4), prompt(2, 4), prompt(3, 30)}
		for _, i := range []int{0, 1, 0, 2} {
			use(s, nil, c[i])
		}
		wantBlocks(t, s, c, 4, 2, 4, 0)
		use(s, nil, c[3])
		wantBlocks(t, s, c, 0, 0, 0, 10)
	})
}

func TestABlockLargerThanTheStoreEvictsNothing(t *testing.T) {
	refs := storeOf(1).NewRefs(nil)
	defer refs.Close()
	small := kvtransfer.Extent{Key: kvtransfer.Key{1}, End: 1}
	large := kvtransfer.Extent{Key: kvtransfer.Key{2}, End: 2}
	refs.Put(small, make([]byte, smallBlock))
	refs.Put(large, make([]byte, smallBlock+1))
	if _, ok := refs.Get(small.Key); !ok {
		t.Error("the small block is gone")
	}
}

func TestRedundantCopiesGoFirstUnlessProtectedOrKeptByAnyone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, spare := storeOf(12), &batonv1.CachePlan{Spare: true}
		c := []kvtransfer.Chain{prompt(0, 3), prompt(1, 3), prompt(2, 3), prompt(3, 3), prompt(4, 3)}
		running := put(s, spare, c[0])
		running.Protect()
		use(s, nil, c[1])
		use(s, spare, c[1])
		use(s, nil, c[2])
		use(s, spare, c[3])
		use(s, nil, c[4])
		wantBlocks(t, s, c, 3, 3, 3, 0, 3)
		running.Close()
		use(s, nil, c[3])
		wantBlocks(t, s, c, 0, 3, 3, 3, 3)
	})
}

func TestRetentionLastsItsTimeWithinTheQuotas(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, c := storeOf(16), []kvtransfer.Chain{prompt(0, 6), prompt(1, 6), prompt(2, 6), prompt(3, 6)}
		retain := func(tenant string, blocks int, c kvtransfer.Chain) {
			retention := &batonv1.Retention{Tokens: int32(blocks * kvtransfer.BlockTokens), Time: durationpb.New(time.Hour)}
			use(s, &batonv1.CachePlan{Tenant: tenant, Spare: true, Retentions: []*batonv1.Retention{retention}}, c)
		}
		retain("a", 6, c[0])
		retain("a", 6, c[1])
		retain("b", 3, c[2])
		retain("c", 6, c[3])
		use(s, nil, prompt(9, 100))
		// A quarter for each tenant, and half for all.
		wantBlocks(t, s, c, 4, 0, 3, 1)
		time.Sleep(time.Hour)
		retain("a", 6, c[1])
		use(s, nil, prompt(10, 100))
		wantBlocks(t, s, c, 0, 4, 0, 0)
	})
}

func TestPartialBlocksAreFoundInLongerPrompts(t *testing.T) {
	tokens := testkit.Prompt(100, 300)
	s := storeOf(100)
	for _, length := range []int{70, 150, 140} {
		put(s, nil, chainOf(tokens[:length])).Close()
	}
	other := slices.Clone(tokens)
	other[145]++
	salted := kvtransfer.NewChain(testModel, "salt", tokens)
	for want, c := range map[int]kvtransfer.Chain{150: chainOf(tokens), 140: chainOf(other), 0: salted} {
		if got := s.Match(InMemory, c, 0, len(tokens)); got != want {
			t.Errorf("matched %d, want %d", got, want)
		}
	}
}

// The store, and a gateway's index of it, are compared with a search of every position.
func TestAPrefixMatchesUpToItsLastCheckpoint(t *testing.T) {
	chain := prompt(1, 5).WithCheckpoints(true)
	testkit.Property(t, func(t *rapid.T) {
		s, index, stored := storeOf(1000), new(kvtransfer.Index), map[kvtransfer.Key]bool{}
		refs := s.NewRefs(nil)
		for _, end := range rapid.SliceOfN(rapid.OneOf(rapid.IntRange(1, chain.Len()), rapid.SampledFrom([]int{64, 128})), 0, 6).Draw(t, "ends") {
			for _, e := range append(chain.Blocks(0, end), chain.Checkpoint(end)) {
				if rapid.IntRange(0, 4).Draw(t, "evicted") > 0 {
					refs.Put(e, dataOf(e))
					stored[e.Key] = true
				}
			}
		}
		want, wantLast := 0, 0
		for end := 1; end <= chain.Len(); end++ {
			if !stored[chain.Checkpoint(end).Key] {
				continue
			}
			wantLast = end
			if !slices.ContainsFunc(chain.Blocks(0, end), func(e kvtransfer.Extent) bool { return !stored[e.Key] }) {
				want = end
			}
		}
		report, _ := s.Report(1000)
		index.Apply(report)
		got, last := s.Match(InMemory, chain, 0, chain.Len()), s.LastCheckpoint(InMemory, chain, chain.Len())
		if got != want || index.Match(chain, 0) != want || last != wantLast {
			t.Fatalf("matched %d and %d, want %d; the last checkpoint is at %d, want %d", got, index.Match(chain, 0), want, last, wantLast)
		}
	})
}

func TestCheckpointsKeepToTheirBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, long := storeOf(20), prompt(0, 5)
		use(s, nil, long)
		var checkpoints []kvtransfer.Extent
		for seed := range 30 {
			checkpoint := prompt(1+seed, 1).Checkpoint(64)
			refs := s.NewRefs(nil)
			refs.Put(checkpoint, dataOf(checkpoint))
			refs.Close()
			time.Sleep(time.Millisecond)
			checkpoints = append(checkpoints, checkpoint)
		}
		wantBlocks(t, s, []kvtransfer.Chain{long}, 5)
		// Newer blocks evict the older blocks, and then the oldest checkpoints.
		use(s, nil, prompt(100, 10))
		for i, checkpoint := range checkpoints {
			if _, err := s.Find(checkpoint.Key); (err == nil) != (i >= 20) {
				t.Errorf("checkpoint %d: %v", i, err)
			}
		}
	})
}

func TestAStoreStaysBoundedAndItsIndexTrue(t *testing.T) {
	testkit.Property(t, func(t *rapid.T) {
		s, index := storeOf(rapid.IntRange(1, 12).Draw(t, "blocks")), new(kvtransfer.Index)
		var chains []kvtransfer.Chain
		for i := range 6 {
			chains = append(chains, chainOf(slices.Concat(testkit.Prompt(100, i%3*kvtransfer.BlockTokens), testkit.Prompt(i, 50*i+1))))
		}
		var open []*Refs
		// hints counts the blocks that the reports since the last snapshot have left in the index.
		hints := 0
		hear := func(lose bool) (more bool) {
			report, more := s.Report(rapid.IntRange(1, 5).Draw(t, "hints"))
			if lose {
				return more
			}
			hints += len(report.GetAdded()) - len(report.GetRemoved())
			if report.GetSnapshot() {
				hints = len(report.GetAdded())
			}
			if complete := index.Apply(report); !complete {
				s.Snapshot()
				return true
			}
			return more
		}
		t.Repeat(map[string]func(*rapid.T){
			"begin": func(t *rapid.T) {
				plan := &batonv1.CachePlan{Spare: rapid.Bool().Draw(t, "spare"), Transient: rapid.Bool().Draw(t, "transient")}
				open = append(open, put(s, plan, rapid.SampledFrom(chains).Draw(t, "chain")))
			},
			"end": func(*rapid.T) {
				if len(open) > 0 {
					open[0].Close()
					open = open[1:]
				}
			},
			"report": func(t *rapid.T) { hear(rapid.Bool().Draw(t, "lost")) },
			"": func(t *rapid.T) {
				used, m := s.Usage().Memory, s.memory.blocks
				if used > s.Capacity() || used != int64(len(s.catalog.inMemory)*smallBlock) || used != m.inUse.bytes+m.cached.bytes+m.redundant.bytes {
					t.Fatalf("%d bytes in %d blocks", used, len(s.catalog.inMemory))
				}
			},
		})
		for more := true; more; {
			more = hear(false)
		}
		for _, c := range chains {
			if got, want := index.Match(c, 0), s.Match(InMemory, c, 0, c.Len()); got != want || hints != len(s.catalog.inMemory) {
				t.Fatalf("the index matches %d with %d hints, and the store %d with %d blocks", got, hints, want, len(s.catalog.inMemory))
			}
		}
	})
}

func TestTransientBlocksLastOnlyWhileTheyAreUsedOrKept(t *testing.T) {
	s, transient := storeOf(10), &batonv1.CachePlan{Transient: true}
	c := []kvtransfer.Chain{prompt(0, 2), prompt(1, 2)}
	ended, migrated := put(s, transient, c[0]), put(s, transient, c[1])
	queue := ended.NewQueue()
	testkit.Must(queue.Load(t.Context(), c[0].Blocks(0, kvtransfer.BlockTokens)))
	ended.Close()
	migrated.Keep()
	migrated.Close()
	wantBlocks(t, s, c, 1, 2)
	queue.Close()
	wantBlocks(t, s, c, 0, 2)
}

func TestBlocksThatAPeerFetchedAreEvictedFirst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, c := storeOf(4), []kvtransfer.Chain{prompt(0, 2), prompt(1, 2), prompt(2, 1)}
		use(s, nil, c[0])
		use(s, nil, c[1])
		s.MarkRedundant(c[1].Block(kvtransfer.BlockTokens, c[1].Len()).Key)
		use(s, nil, c[2])
		wantBlocks(t, s, c, 2, 1, 1)
	})
}

func TestEmptyBlocksCountTowardTheCapacity(t *testing.T) {
	s := New(Config{Capacity: 3 * smallBlock, MinBlockBytes: smallBlock})
	c := prompt(1, 10)
	refs := s.NewRefs(nil)
	for _, block := range c.Blocks(0, c.Len()) {
		refs.Put(block, nil)
	}
	refs.Close()
	wantBlocks(t, s, []kvtransfer.Chain{c}, 3)
}

func TestACheckpointBeyondTheBudgetEvictsNothing(t *testing.T) {
	s := storeOf(10)
	c := prompt(1, 2).WithCheckpoints(true)
	refs := put(s, nil, c)
	refs.Put(c.Checkpoint(c.Len()), make([]byte, smallBlock))
	refs.Close()
	s.NewRefs(nil).Put(prompt(2, 1).Checkpoint(kvtransfer.BlockTokens), make([]byte, 8*smallBlock))
	if got := s.LastCheckpoint(InMemory, c, c.Len()); got != c.Len() {
		t.Errorf("the last checkpoint is at %d", got)
	}
}

func TestRetentionThatNobodyAskedForLeavesRoomForCacheControl(t *testing.T) {
	s := New(Config{Capacity: 16 * smallBlock, RetainShare: 0.25})
	paused, marked := prompt(1, 4), prompt(2, 4)
	use(s, nil, paused)
	s.Retain(paused, "", time.Hour)
	use(s, &batonv1.CachePlan{Retentions: []*batonv1.Retention{{Tokens: int32(marked.Len()), Time: durationpb.New(time.Hour)}}}, marked)
	use(s, nil, prompt(3, 12))
	wantBlocks(t, s, []kvtransfer.Chain{paused, marked}, 2, 2)
}

func TestALongRedundantPromptPassesThroughWithoutEvictingOthers(t *testing.T) {
	const capacity = 1024
	s := storeOf(capacity)
	kept, passing := prompt(1, capacity), prompt(2, capacity)
	use(s, nil, kept)
	queue := s.NewRefs(&batonv1.CachePlan{Spare: true}).NewQueue()
	for _, block := range passing.Blocks(0, passing.Len()) {
		// The transfer runs as far ahead of the imports as the store lets it.
		for !queue.HasRoom() {
			queue.Pop()
		}
		queue.PushOwn(kvtransfer.Block{Extent: block, Data: dataOf(block)})
	}
	if left := s.Match(InMemory, kept, 0, kept.Len()) / kvtransfer.BlockTokens; left < capacity-passingBlocks-capacity/32-1 {
		t.Errorf("only %d blocks of the other prompt are left", left)
	}
}

func TestAWaitingRequestsPrefixOutlastsNewerPrompts(t *testing.T) {
	s := storeOf(6)
	c := []kvtransfer.Chain{prompt(0, 3), prompt(1, 3), prompt(2, 3)}
	use(s, nil, c[0])
	s.NewRefs(nil).Hold(c[0])
	use(s, nil, c[1])
	use(s, nil, c[2])
	wantBlocks(t, s, c, 3, 0, 3)
}
