package inprocess

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/gateway"
	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/engine/sim"
)

// recurrent makes the sim engine need checkpoints as a hybrid model does. A checkpoint is the export
// of the slot's last token, which has a hash of all tokens before it. So one from another prompt or position is refused.
type recurrent struct {
	engine.Engine
	lengths map[int]int
	lacks   map[int]bool
}

func (e recurrent) Info() engine.Info {
	info := e.Engine.Info()
	info.Fingerprint = proto.CloneOf(info.Fingerprint)
	info.Fingerprint.Checkpoints = true
	info.CheckpointSize = kvtransfer.CheckpointSize{Bytes: info.BlockBytes, GrowsFor: 1}
	return info
}

func (e recurrent) Compute(ctx context.Context, spans []engine.Span) ([][]float32, error) {
	for _, span := range spans {
		if e.lacks[span.Slot] {
			return nil, errors.New("the slot lacks its checkpoint")
		}
		e.lengths[span.Slot] = span.Start + len(span.Tokens)
	}
	return e.Engine.Compute(ctx, spans)
}

func (e recurrent) Import(slot, start, end int, state []byte) error {
	e.lengths[slot] = end
	e.lacks[slot] = true
	return e.Engine.Import(slot, start, end, state)
}

// Truncate takes back one token, and loses the checkpoint if it has to go further, as a window whose cells are gone does.
func (e recurrent) Truncate(slot, length int) error {
	e.lacks[slot] = length > 0 && (e.lacks[slot] || length < e.lengths[slot]-1)
	e.lengths[slot] = length
	return e.Engine.Truncate(slot, length)
}

func (e recurrent) Clear(slot int) {
	e.lengths[slot] = 0
	e.lacks[slot] = false
	e.Engine.Clear(slot)
}

func (e recurrent) NeedsCheckpoint(slot int) bool { return e.lacks[slot] }

func (e recurrent) ExportCheckpoint(slot int) ([]byte, error) {
	if e.lacks[slot] {
		panic("a checkpoint was asked of a slot that has none")
	}
	return e.Export(slot, e.lengths[slot]-1, e.lengths[slot])
}

func (e recurrent) ImportCheckpoint(slot, position int, state []byte) error {
	e.lacks[slot] = false
	if want, err := e.ExportCheckpoint(slot); err != nil || position != e.lengths[slot] || !bytes.Equal(state, want) {
		panic("a checkpoint was imported in the wrong place")
	}
	return nil
}

func (c *cluster) addStressed(config workers.Config, e sim.Config, checkpoints bool) *worker {
	e.Prefill = config.Role == roles.Prefill
	e.TokenBytes = 16
	w, load := c.start(config, func(context.Context) (engine.Engine, func(), error) {
		opened, err := sim.Open(e)
		if checkpoints {
			return recurrent{opened, map[int]int{}, map[int]bool{}}, func() {}, err
		}
		return opened, func() {}, err
	})
	load()
	return w
}

func pick[T any](r *rand.Rand, among ...T) T { return among[r.IntN(len(among))] }

var stressSeeds = flag.Int("stress-seeds", 4, "how many random fleets TestRandomFleets tries")

// Mixed classes, shared prefixes and clients that leave meet small stores and few slots.
func TestRandomFleetsAnswerAsAColdWorkerDoes(t *testing.T) {
	for seed := range *stressSeeds {
		t.Run(fmt.Sprint(seed), func(t *testing.T) { stress(t, rand.New(rand.NewPCG(uint64(seed), 4)), seed%2 == 1) })
	}
}

func randomFleet(t *testing.T, r *rand.Rand, checkpoints bool) (*cluster, []*worker) {
	split := pick(r, route.Always, route.Always, route.Auto, route.Never)
	c := newCaching(t, gateway.Config{Split: split})
	setup := fmt.Sprintf("split %s, checkpoints %t", split, checkpoints)
	var all []*worker
	for _, role := range []string{roles.Prefill, roles.Decode} {
		for i := range 1 + r.IntN(2) {
			config := workers.Config{Role: role, ID: fmt.Sprint(role, i), Speculate: true, Cache: workers.Cache{
				Bytes: pick[int64](r, 1, 3000, 20_000, 1<<20), RetainShare: 0.25,
			}}
			if r.IntN(3) == 0 {
				config.Cache.DiskBytes = pick[int64](r, 5000, 1<<20)
				config.Cache.DiskDir = t.TempDir()
			}
			if role == roles.Decode && r.IntN(2) == 0 {
				config.OpenDraft = func(engine.Info) (engine.Engine, error) {
					return sim.Open(sim.Config{Speed: 1e5, TokenBytes: 4, Context: 2048})
				}
			}
			e := sim.Config{Context: pick(r, 1536, 2048, 8192), Slots: pick(r, 1, 2, 4, 16), Batch: pick(r, 64, 256), Speed: pick(r, 30.0, 100)}
			all = append(all, c.addStressed(config, e, checkpoints))
			setup += fmt.Sprintf("; %s store %d disk %d draft %t space %d slots %d", config.ID, config.Cache.Bytes, config.Cache.DiskBytes,
				config.OpenDraft != nil, e.Context, e.Slots)
		}
	}
	t.Log(setup)
	return c, all
}

func stress(t *testing.T, r *rand.Rand, checkpoints bool) {
	cold := newCluster(t, "", gateway.Config{})
	cold.addSim(workers.Config{Role: roles.Decode}, sim.Config{Speed: 1e5})
	c, all := randomFleet(t, r, checkpoints)
	text := func(length int) (tokens []int32) {
		for range length {
			tokens = append(tokens, 'a'+r.Int32N(4))
		}
		return tokens
	}
	prompts := [][]int32{text(700), text(128), text(65)}
	var requests errgroup.Group
	var sends []func() error
	requests.SetLimit(12)
	for i := range 60 {
		base := pick(r, prompts...)
		prompt := slices.Concat(base[:pick(r, 0, len(base), len(base), r.IntN(len(base)))], text(pick(r, 0, 1, 2, 63, 64, 65, 200)))
		prompt = prompt[:min(len(prompt), 900)]
		if len(prompt) == 0 {
			prompt = text(1)
		}
		request := inClass(pick(r, "realtime", "interactive", "batch"), greedy(prompt, pick(r, 1, 2, 5, 30, 70, 70, 70, 70, 560)))
		request.Parameters.Temperature = new(pick(r, 0.0, 1))
		request.Parameters.Seed = new(int64(i))
		request.Parameters.N = new(pick[int32](r, 1, 1, 1, 3))
		request.CacheHints = &batonv1.CacheHints{PromptCacheRetention: pick(r, "", "", "1h")}
		alone := r.IntN(4) == 0
		if alone {
			request.CacheHints.CacheSalt = fmt.Sprint(i)
		}
		want := cold.generate(request)
		prompts = append(prompts, prompt, slices.Concat(prompt, tokensOf(want)))
		patience := testkit.Patience
		if r.IntN(5) == 0 {
			patience = time.Duration(r.IntN(30_000)) * time.Microsecond
		}
		sends = append(sends, func() error {
			ctx, cancel := context.WithTimeout(t.Context(), patience)
			defer cancel()
			got, err := c.Generate(ctx, request)
			if err != nil {
				if patience == testkit.Patience {
					t.Errorf("request %d (%s, %d tokens): %v", i, request.GetServiceTier(), len(prompt), err)
				}
				return nil
			}
			for j, choice := range want.GetChoices() {
				if !slices.Equal(got.GetChoices()[j].GetTokenIds(), choice.GetTokenIds()) {
					t.Errorf("request %d, answer %d has other tokens: %v", i, j, got.GetRecord())
				}
			}
			if cached := int(got.GetUsage().GetCachedTokens()); cached >= len(prompt) || alone && cached > 0 {
				t.Errorf("request %d of %d tokens (alone: %t) has %d cached: %v", i, len(prompt), alone, cached, got.GetRecord())
			}
			return nil
		})
	}
	for _, send := range sends {
		requests.Go(send)
	}
	_ = requests.Wait()
	c.awaitIdle(all...)
}
