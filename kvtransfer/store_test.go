package kvtransfer

import (
	"bytes"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"pgregory.net/rapid"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/testkit"
)

const smallBlock = 100

func dataOf(e Extent) []byte { return bytes.Repeat(e.Key[:10], smallBlock/10) }

func prompt(seed, blocks int) Chain { return chainOf(testkit.Prompt(seed, blocks*BlockTokens)) }

func storeOf(blocks int) *Store { return NewStore(int64(blocks*smallBlock), 0.25, func() {}) }

func hold(s *Store, plan *batonv1.CachePlan, c Chain) *Hold {
	h := s.NewHold(plan)
	for _, e := range c.Blocks(0, len(c.tokens)) {
		h.Put(e, dataOf(e))
	}
	return h
}

// use is a whole request, which takes a moment of a test's false clock.
func use(s *Store, plan *batonv1.CachePlan, c Chain) {
	hold(s, plan, c).Close()
	time.Sleep(time.Millisecond)
}

func wantBlocks(t *testing.T, s *Store, chains []Chain, want ...int) {
	t.Helper()
	var got []int
	for _, c := range chains {
		got = append(got, s.ReachWithDisk(c, 0, len(c.tokens))/BlockTokens)
	}
	if !slices.Equal(got, want) {
		t.Errorf("the store has %d blocks of the prompts, want %d", got, want)
	}
}

func TestTheLeastRecentPromptLosesItsDeepestBlocks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, c := storeOf(10), []Chain{prompt(0, 4), prompt(1, 4), prompt(2, 4), prompt(3, 30)}
		for _, i := range []int{0, 1, 0, 2} {
			use(s, nil, c[i])
		}
		wantBlocks(t, s, c, 4, 2, 4, 0)
		use(s, nil, c[3])
		wantBlocks(t, s, c, 0, 0, 0, 10)
	})
}

func TestABlockLargerThanTheStoreEvictsNothing(t *testing.T) {
	hold := storeOf(1).NewHold(nil)
	defer hold.Close()
	small, large := Extent{Key: Key{1}, End: 1}, Extent{Key: Key{2}, End: 2}
	hold.Put(small, make([]byte, smallBlock))
	hold.Put(large, make([]byte, smallBlock+1))
	if _, ok := hold.Get(small.Key); !ok {
		t.Error("the small block is gone")
	}
}

func TestSpareCopiesGoFirstUnlessInUseOrKeptByAnyone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, spare := storeOf(12), &batonv1.CachePlan{Spare: true}
		c := []Chain{prompt(0, 3), prompt(1, 3), prompt(2, 3), prompt(3, 3), prompt(4, 3)}
		running := hold(s, spare, c[0])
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
		s, c := storeOf(16), []Chain{prompt(0, 6), prompt(1, 6), prompt(2, 6), prompt(3, 6)}
		retain := func(tenant string, blocks int, c Chain) {
			use(s, &batonv1.CachePlan{Tenant: tenant, Spare: true, Retentions: []*batonv1.Retention{{Tokens: int32(blocks * BlockTokens), Time: durationpb.New(time.Hour)}}}, c)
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

func TestShortBlocksAndWholeStatesAreFoundInLongerPrompts(t *testing.T) {
	tokens := counting(300)
	for _, model := range []*batonv1.Fingerprint{testPrint, wholePrint} {
		s := storeOf(100)
		for _, length := range []int{70, 150, 140} {
			hold(s, nil, NewChain(model, "", tokens[:length])).Close()
		}
		other := slices.Clone(tokens)
		other[145]++
		for want, c := range map[int]Chain{150: NewChain(model, "", tokens), 140: NewChain(model, "", other), 0: NewChain(model, "salt", tokens)} {
			if got := s.Reach(c, 0, len(tokens)); got != want {
				t.Errorf("whole %t: reached %d, want %d", model.GetWholeState(), got, want)
			}
		}
	}
}

func TestAStoreStaysBoundedAndItsIndexTrue(t *testing.T) {
	testkit.Property(t, func(t *rapid.T) {
		s, index := storeOf(rapid.IntRange(1, 12).Draw(t, "blocks")), new(Index)
		var chains []Chain
		for i := range 6 {
			chains = append(chains, chainOf(slices.Concat(counting(i%3*BlockTokens), testkit.Prompt(i, 50*i+1))))
		}
		var open []*Hold
		hear := func(lose bool) (more bool) {
			report, more := s.Report(rapid.IntRange(1, 5).Draw(t, "hints"))
			if !lose && !index.Apply(report) {
				s.Snapshot()
				return true
			}
			return more
		}
		t.Repeat(map[string]func(*rapid.T){
			"begin": func(t *rapid.T) {
				open = append(open, hold(s, &batonv1.CachePlan{Spare: rapid.Bool().Draw(t, "spare")}, rapid.SampledFrom(chains).Draw(t, "chain")))
			},
			"end": func(*rapid.T) {
				if len(open) > 0 {
					open[0].Close()
					open = open[1:]
				}
			},
			"report": func(t *rapid.T) { hear(rapid.Bool().Draw(t, "lost")) },
			"": func(t *rapid.T) {
				if used := s.Usage().Memory; used > s.capacity || used != int64(len(s.entries)*smallBlock) || used != s.held.bytes+s.kept.bytes+s.spare.bytes {
					t.Fatalf("%d bytes in %d blocks", used, len(s.entries))
				}
			},
		})
		for more := true; more; {
			more = hear(false)
		}
		for _, c := range chains {
			if got, want := index.Reach(c, 0), s.Reach(c, 0, len(c.tokens)); got != want || len(index.hints) != len(s.entries) {
				t.Fatalf("the index reaches %d with %d hints, and the store %d with %d blocks", got, len(index.hints), want, len(s.entries))
			}
		}
	})
}
