package kvload

import (
	"math"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/kvtransfer/store"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/engine/llamacpp"
	"github.com/baton/baton/workers/internal/meter"
)

func TestMain(m *testing.M) {
	testkit.InstallEngine()
	m.Run()
}

// cache serves prompts one after the other as a worker's loop would, and evicts at random between any two of its actions.
type cache struct {
	*rapid.T
	loader *Loader
	// known has every block and checkpoint that the store may have been given.
	known []kvtransfer.Key
	// cachedTokens counts the tokens that were not computed.
	cachedTokens int
}

func (c *cache) evictSome() {
	if len(c.known) > 0 && rapid.IntRange(0, 3).Draw(c.T, "evicts") == 0 {
		c.loader.Store.Delete(rapid.SampledFrom(c.known).Draw(c.T, "evicted"))
	}
}

func (c *cache) compute(slot, start int, tokens []int32) []float32 {
	span := engine.Span{Slot: slot, Start: start, Tokens: tokens, Logits: true}
	logits, err := c.loader.Engine.Engine.Compute(c.Context(), []engine.Span{span})
	if err != nil {
		c.Fatal(err)
	}
	return slices.Clone(logits[0])
}

// serve returns the logits after a prompt.
func (c *cache) serve(prompt []int32, marks []int32) []float32 {
	kv := c.loader.New(c.Context(), &batonv1.CachePlan{Checkpoints: marks}, len(prompt))
	defer kv.Refs.Close()
	kv.Chain = kvtransfer.NewChain(c.loader.Engine.Info().Fingerprint, "", prompt[:len(prompt)-1])
	kv.Attach(0)
	defer kv.Detach()
	c.cachedTokens += kv.Chain.Len()
	for !kv.IsComplete() {
		c.evictSome()
		start := kv.Match()
		if start != kv.Length || kv.LacksCheckpoint {
			c.evictSome()
			// With a budget of one byte, each block is an action of its own.
			kv.Restore(start, new(1))
			continue
		}
		end := min(kv.Chain.Len(), start+rapid.IntRange(32, 128).Draw(c.T, "chunk"))
		checkpoint := kv.NextCheckpoint(start)
		if checkpoint > 0 {
			end = min(end, checkpoint)
		}
		c.compute(0, start, prompt[start:end])
		c.cachedTokens -= end - start
		kv.Length = end
		kv.Save(kv.Chain.Boundary(end), new(math.Inf(1)))
		if end == checkpoint {
			kv.SaveCheckpoint(new(math.Inf(1)))
			c.known = append(c.known, kv.Chain.Checkpoint(end).Key)
		}
		for _, block := range kv.Chain.Blocks(start, end) {
			c.known = append(c.known, block.Key)
		}
	}
	if len(kv.Stats.Failures) > 0 {
		c.Fatal(kv.Stats.Failures)
	}
	return c.compute(0, kv.Length, prompt[kv.Length:])
}

// slowPrefill has an engine learn that prefill is slow, so that no measured time decides whether a checkpoint pays.
func slowPrefill(e engine.Engine) *meter.Engine {
	metered := meter.New(e)
	metered.Learn(func(l *cost.Learner) { l.Chunk(64, cost.Pairs(0, 64), time.Hour) })
	return metered
}

func TestPromptsThatDivergeAnywhereGetTheLogitsOfAColdRun(t *testing.T) {
	for _, kind := range []testkit.Kind{testkit.SlidingWindow, testkit.Recurrent, testkit.Hybrid} {
		e := testkit.Must(llamacpp.Open(t.Context(), llamacpp.Config{
			Library: testkit.Library(t), CacheDir: t.TempDir(), GPUs: []int{}, Model: testkit.Tiny{Kind: kind}.Write(t), Slots: 2,
		}))
		cachedTokens := 0
		testkit.SlowProperty(t, 40, func(t *rapid.T) {
			c := &cache{T: t, loader: &Loader{Engine: slowPrefill(e), Store: store.New(store.Config{Capacity: 64 << 20})}}
			prompts := [][]int32{testkit.Prompt(0, 260)}
			for i := range 3 {
				earlier := rapid.SampledFrom(prompts).Draw(t, "earlier")
				shared := len(earlier) - rapid.IntRange(0, len(earlier)-1).Draw(t, "dropped")
				prompt := slices.Concat(earlier[:shared], testkit.Prompt(1+i, rapid.IntRange(1, 70).Draw(t, "added")))
				prompts = append(prompts, prompt)
				got := c.serve(prompt, rapid.SliceOfN(rapid.Int32Range(-1, 400), 0, 3).Draw(t, "marks"))
				want := c.compute(1, 0, prompt)
				e.Clear(1)
				// This allows for the rounding of other chunk sizes. A wrong checkpoint moves the logits by several units.
				if !slices.EqualFunc(got, want, func(a, b float32) bool { return math.Abs(float64(a-b)) < 0.5 }) {
					t.Fatalf("%s: prompt %d has other logits than a cold run", kind, i)
				}
			}
			cachedTokens += c.cachedTokens
		})
		e.Close()
		if cachedTokens < 1000 {
			t.Errorf("%s: only %d tokens came from the cache, which proves little", kind, cachedTokens)
		}
	}
}
