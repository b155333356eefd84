package inprocess

import (
	"cmp"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/gateway"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers"
	"github.com/baton/baton/workers/engine/llamacpp"
	"github.com/baton/baton/workers/engine/sim"
)

// simBlock is the bytes of a block of addSim's engines.
const simBlock = 64*16 + 24

func newCaching(t *testing.T, config gateway.Config) *cluster {
	config.Sharing = cmp.Or(config.Sharing, "tenant")
	return newCluster(t, "", config)
}

// coldAnswers come from a worker that shares nothing. The sim engine's tokens depend on every KV byte, and on nothing else.
func coldAnswers(t *testing.T) *cluster {
	c := newCluster(t, "", gateway.Config{})
	c.addSim(workers.Config{Role: roles.Decode}, sim.Config{})
	return c
}

func wantHits(t *testing.T, got *batonv1.Completion, memory, disk, peer int32) {
	t.Helper()
	want := &batonv1.CacheHits{MemoryTokens: memory, DiskTokens: disk, PeerTokens: peer}
	if !proto.Equal(got.GetRecord().GetCache(), want) || got.GetUsage().GetCachedTokens() != memory+disk+peer {
		t.Errorf("want %v in %v, %v", want, got.GetUsage(), got.GetRecord())
	}
}

// awaitReported waits until the gateway has heard all that the workers did for the requests so far.
func (c *cluster) awaitReported(all ...*worker) {
	c.t.Helper()
	c.awaitIdle(all...)
	for _, w := range all {
		// The first report may have been made before the last block was stored.
		for range 2 {
			heard := c.presenceOf(w)
			c.rollCall()
			testkit.Eventually(c.t, w.id+" reports", func() bool { return c.presenceOf(w) != heard })
		}
	}
}

func TestAChatComputesOnlyWhatIsNew(t *testing.T) {
	for _, kind := range testkit.Kinds() {
		for _, split := range []route.Split{route.Always, route.Never} {
			t.Run(fmt.Sprint(kind, "/", split), func(t *testing.T) {
				c := newCaching(t, gateway.Config{Split: split})
				e := llamacpp.Config{Model: testkit.Tiny{Kind: kind}.Write(t), Batch: 128}
				prefill := c.add(workers.Config{Role: roles.Prefill}, e)
				decode := c.add(workers.Config{Role: roles.Decode}, e)
				prompt, known := seeded(700), 0
				for turn := range 3 {
					before := prefill.counts().computed + decode.counts().computed
					got := c.generate(greedy(prompt, 70))
					c.awaitReported(prefill, decode)
					// A pull may be judged slower than computing, since this model is so small.
					least, cached := known, int(got.GetUsage().GetCachedTokens())
					if split == route.Always {
						least = max(0, known-70)
					}
					computed := prefill.counts().computed + decode.counts().computed - before
					if cached < least || cached > known || computed != len(prompt)-cached+69 || len(got.GetRecord().GetFallbacks()) > 0 {
						t.Errorf("turn %d computed %d tokens of %d, of which %d are known: %v", turn, computed, len(prompt), known, got.GetRecord())
					}
					known = len(prompt) + 69
					prompt = slices.Concat(prompt, tokensOf(got), seeded(20+turn))
				}
			})
		}
	}
}

func TestARepeatedPromptGivesTheSameAnswerForOneStep(t *testing.T) {
	for _, kind := range testkit.Kinds() {
		for _, split := range []route.Split{route.Always, route.Never} {
			c := newCaching(t, gateway.Config{Split: split})
			e := llamacpp.Config{Model: testkit.Tiny{Kind: kind}.Write(t), Batch: 128}
			c.add(workers.Config{Role: roles.Prefill}, e)
			c.add(workers.Config{Role: roles.Decode}, e)
			for _, length := range []int{2, 64, 65, 66, 200} {
				cold, warm := c.generate(greedy(seeded(length), 8)), c.generate(greedy(seeded(length), 8))
				wantHits(t, cold, 0, 0, 0)
				// A checkpoint is taken only for a block's tokens or more, unless a hand-off needs it anyway.
				if length > 64 || split == route.Always || kind == testkit.Dense || kind == testkit.Experts {
					wantHits(t, warm, int32(length-1), 0, 0)
				}
				wantSameAnswer(t, warm, cold)
				if split == route.Always {
					wantSplit(t, warm)
				}
			}
		}
	}
}

func TestAPromptMatchesToTheTokenAfterItsFirstBlock(t *testing.T) {
	cold := coldAnswers(t)
	for _, split := range []route.Split{route.Always, route.Never} {
		c := newCaching(t, gateway.Config{Split: split})
		disk := workers.Cache{DiskBytes: 1 << 20, DiskDir: t.TempDir()}
		for i, shared := range []int{63, 70, 1000} {
			var prefill, decode *worker
			for turn := range 3 {
				// The last turn is on the disk tier of new workers.
				if turn != 1 {
					prefill = c.addSim(workers.Config{Role: roles.Prefill, Cache: disk}, sim.Config{})
					decode = c.addSim(workers.Config{Role: roles.Decode, Cache: disk}, sim.Config{})
				}
				request := greedy(slices.Concat(testkit.Prompt(i, shared), slices.Repeat([]int32{int32(turn)}, 80-30*turn)), 3)
				got := c.generate(request)
				wantSameAnswer(t, got, cold.generate(request))
				if int(got.GetUsage().GetCachedTokens()) != min(turn, shared/64, 1)*shared {
					t.Errorf("%s, turn %d: of %d shared tokens, %v", split, turn, shared, got.GetRecord())
				}
				if turn > 0 {
					c.remove(prefill, decode)
				}
			}
		}
	}
}

func TestAPrefixIsPulledFromPeers(t *testing.T) {
	c, cold := newCaching(t, gateway.Config{Split: route.Always}), coldAnswers(t)
	first := c.addSim(workers.Config{Role: roles.Prefill, ID: "first"}, sim.Config{})
	decode := c.addSim(workers.Config{Role: roles.Decode}, sim.Config{})
	prompt := seeded(4000)
	prompt = slices.Concat(prompt, tokensOf(c.generate(greedy(prompt, 20))), seeded(100))
	c.awaitReported(first, decode)
	c.remove(first)
	second := c.addSim(workers.Config{Role: roles.Prefill, ID: "second"}, sim.Config{})
	// A gateway that starts now learns the caches from snapshots.
	late := newCaching(t, gateway.Config{Split: route.Always, NATS: c.nats, Workers: 2})
	testkit.Receive(t, "the gateway to be ready", late.gateway.Ready())
	late.awaitReported(second, decode)
	got := late.generate(greedy(prompt, 8))
	wantHits(t, got, 0, 0, 4019)
	wantSameAnswer(t, got, cold.generate(greedy(prompt, 8)))
	if second.counts().computed != 100 || got.GetRecord().GetKvBytes() > 3*simBlock {
		t.Errorf("prefill computed %d tokens for %v", second.counts().computed, got.GetRecord())
	}
}

func TestAPeerThatFailsCostsOnlyTime(t *testing.T) {
	c, closed := newCaching(t, gateway.Config{Split: route.Never}), listen(t)
	// The peer caches a prompt for a gateway that splits. It advertises an address where nobody answers.
	splitting := newCaching(t, gateway.Config{Split: route.Always, NATS: c.nats, Workers: 2})
	peer := c.addSim(workers.Config{Role: roles.Prefill, Advertise: closed.Addr().String()}, sim.Config{})
	first := c.addSim(workers.Config{Role: roles.Decode, ID: "first"}, sim.Config{})
	testkit.Receive(t, "the gateway to be ready", splitting.gateway.Ready())
	seeding := splitting.begin(greedy(seeded(4000), 1))
	c.awaitLoad(peer, "has the prompt", func(load *batonv1.Load) bool { return load.GetCachedBytes() > 62*simBlock })
	check(t, closed.Close())
	want := seeding.result()
	c.remove(first)
	c.awaitReported(peer, c.addSim(workers.Config{Role: roles.Decode}, sim.Config{}))
	got := c.generate(greedy(seeded(4000), 1))
	wantSameAnswer(t, got, want)
	wantFallback(t, got, 4000, closed.Addr().String())
}

func TestABurstComputesItsColdPrefixOnce(t *testing.T) {
	const burst, shared, own = 6, 6400, 50
	for _, split := range []route.Split{route.Always, route.Never, route.Auto} {
		c, cold := newCaching(t, gateway.Config{Split: split}), coldAnswers(t)
		var all []*worker
		var gates []gate
		for i, role := range []string{roles.Prefill, roles.Prefill, roles.Decode, roles.Decode} {
			all = append(all, c.addSim(workers.Config{Role: role, ID: fmt.Sprint(role, i)}, sim.Config{}))
			gates = append(gates, all[i].holdAt(0))
		}
		var calls []*call
		request := func(i int) *batonv1.GenerateRequest {
			return greedy(slices.Concat(seeded(shared), testkit.Prompt(i, own)), 1)
		}
		for i := range burst {
			calls = append(calls, c.begin(request(i)))
		}
		testkit.Eventually(t, "all are routed", func() bool {
			a, b := c.presenceOf(all[2]).GetLoad(), c.presenceOf(all[3]).GetLoad()
			return a.GetRunning()+a.GetWaiting()+b.GetRunning()+b.GetWaiting() == burst
		})
		for _, g := range gates {
			g.open()
		}
		computed, cached := 0, 0
		for i, one := range calls {
			wantSameAnswer(t, one.result(), cold.generate(request(i)))
			cached += int(one.reply.GetUsage().GetCachedTokens())
		}
		for _, w := range all {
			computed += w.counts().computed
		}
		if computed != shared+burst*own || cached != (burst-1)*shared {
			t.Errorf("under %s, %d tokens were computed and %d cached", split, computed, cached)
		}
	}
}

func TestTheDiskTierOutlastsARestartAndDamage(t *testing.T) {
	c, dir := newCaching(t, gateway.Config{}), t.TempDir()
	serve := func() *batonv1.Completion {
		// So slow that any disk is faster.
		w := c.addSim(workers.Config{Role: roles.Decode, Cache: workers.Cache{DiskBytes: 1 << 20, DiskDir: dir}}, sim.Config{Speed: 0.5})
		defer c.remove(w)
		return c.generate(greedy(seeded(1000), 3))
	}
	cold, warm := serve(), serve()
	wantHits(t, warm, 0, 999, 0)
	wantSameAnswer(t, warm, cold)

	check(t, os.Truncate(testkit.Must(filepath.Glob(dir + "/kv-v1/*/*-640-704-f16.kv"))[0], 500))
	damaged := serve()
	wantHits(t, damaged, 0, 640, 0)
	wantSameAnswer(t, damaged, cold)
	wantFallback(t, damaged, 360, "position 640 was dropped")
	wantHits(t, serve(), 0, 999, 0)
}

func TestARefusedBlockIsComputedAnew(t *testing.T) {
	c := newCaching(t, gateway.Config{})
	w := c.addSim(workers.Config{Role: roles.Decode}, sim.Config{})
	want := c.generate(greedy(seeded(300), 3))
	w.set(hooks{imports: func(start int, state []byte) error {
		if start == 128 {
			clear(state)
		}
		return nil
	}})
	got := c.generate(greedy(seeded(300), 3))
	wantSameAnswer(t, got, want)
	wantFallback(t, got, 172, "import KV")
	w.set(hooks{})
	wantHits(t, c.generate(greedy(seeded(300), 3)), 299, 0, 0)
}

func (c *cluster) cachedFor(key, fields string) int {
	c.t.Helper()
	r := c.send(http.MethodPost, "/v1/chat/completions", `{"max_tokens": 1, `+fields+`}`, key)
	if r.status != http.StatusOK {
		c.t.Fatal(r.body)
	}
	return decode[struct {
		Usage struct {
			Details struct {
				Cached int `json:"cached_tokens"`
			} `json:"prompt_tokens_details"`
		}
	}](c.t, r.body).Usage.Details.Cached
}

func TestTenantsShareOnlyWhereConfigured(t *testing.T) {
	keys := []gateway.Key{{Secret: "ann", Tenant: "bob"}, {Secret: "amy", Tenant: "bob"}, {Secret: "bob"}, {Secret: "eve"}}
	for sharing, want := range map[gateway.Sharing]string{"tenant": "-++--+-+", "shared": "-+++++-+", "off": "--------"} {
		c, got := newCaching(t, gateway.Config{Keys: keys, Sharing: sharing}), ""
		c.addSim(workers.Config{Role: roles.Decode}, sim.Config{})
		for _, ask := range [][2]string{
			{"ann"}, {"ann"}, {"amy"}, {"bob"}, {"eve"}, {"eve", `"prompt_cache_key": "k", `},
			{"eve", `"cache_salt": "s", `}, {"eve", `"cache_salt": "s", `},
		} {
			got += map[bool]string{false: "-", true: "+"}[c.cachedFor(ask[0], ask[1]+`"messages": [{"role": "user", "content": "a secret"}]`) > 0]
		}
		if got != want {
			t.Errorf("%s: the hits are %s, want %s", sharing, got, want)
		}
	}
}

func TestCacheControlKeepsItsPrefixThroughAFlood(t *testing.T) {
	const mark = `"cache_control": {"type": "ephemeral", "ttl": "1h"}`
	chat := func(top, system, user string) string {
		return fmt.Sprintf(
			`%s"messages": [{"role": "system", "content": "%s"%s}, {"role": "user", "content": "%s"%s}]`,
			top,
			strings.Repeat("s", 330),
			system,
			strings.Repeat("u", 330),
			user,
		)
	}
	for _, c := range []struct {
		request string
		blocks  int
	}{
		{chat("", "", ""), 0},
		{chat("", ", "+mark, ""), 5},
		// The quota is a quarter of the store.
		{chat("", "", ", "+mark), 8},
		{chat(mark+", ", "", ""), 8},
		{chat(`"prompt_cache_retention": "24h", `, "", ""), 8},
	} {
		cluster := newCaching(t, gateway.Config{})
		cluster.addSim(workers.Config{Role: roles.Decode, Cache: workers.Cache{Bytes: 32 * simBlock, RetainShare: 0.25}}, sim.Config{})
		cluster.cachedFor("", c.request)
		cluster.generate(greedy(seeded(5000), 1))
		if got := cluster.cachedFor("", chat("", "", "")); got != c.blocks*64 {
			t.Errorf("%d tokens were kept of %.80s", got, c.request)
		}
	}
}

func TestKVTypesMix(t *testing.T) {
	model := testkit.Tiny{}.Write(t)
	bytes := map[string]int64{}
	for _, c := range []struct {
		prefill, decode, wire string
	}{{"f16", "f16", "f16"}, {"f16", "f16", "q8_0"}, {"f16", "q8_0", "q8_0"}, {"q8_0", "f16", "q8_0"}} {
		cluster := newCluster(t, model, gateway.Config{Split: route.Always})
		cluster.add(workers.Config{Role: roles.Prefill}, llamacpp.Config{KVType: c.prefill})
		cluster.add(workers.Config{Role: roles.Decode, Quantized: c.wire == "q8_0" && c.prefill == c.decode}, llamacpp.Config{KVType: c.decode})
		got := cluster.generate(greedy(seeded(300), 2))
		wantSplit(t, got)
		if got.GetRecord().GetKvType() != c.decode || got.GetRecord().GetWireKvType() != c.wire {
			t.Errorf("%+v gave %v", c, got.GetRecord())
		}
		bytes[c.wire] = got.GetRecord().GetKvBytes()
		if c.wire == "q8_0" && bytes["q8_0"] > bytes["f16"]*56/100 {
			t.Errorf("%+v sent %v bytes", c, bytes)
		}
	}
	recurrent := newCluster(t, testkit.Tiny{Kind: testkit.Recurrent}.Write(t), gateway.Config{Split: route.Always})
	recurrent.add(workers.Config{Role: roles.Prefill}, llamacpp.Config{})
	recurrent.add(workers.Config{Role: roles.Decode}, llamacpp.Config{KVType: "q8_0"})
	wantFallback(t, recurrent.generate(greedy(seeded(100), 2)), 100, "differ in kv_type")
}

func TestNothingIsKeptWithThePrefixCacheOff(t *testing.T) {
	for _, split := range []route.Split{route.Always, route.Never} {
		c := newCluster(t, "", gateway.Config{Sharing: "off", Split: split})
		disk := workers.Cache{DiskBytes: 1 << 20, DiskDir: t.TempDir()}
		prefill := c.addSim(workers.Config{Role: roles.Prefill, Cache: disk}, sim.Config{})
		decode := c.addSim(workers.Config{Role: roles.Decode, Cache: disk}, sim.Config{})
		c.generate(greedy(seeded(500), 100))
		testkit.Eventually(
			t,
			"decode has reported the request",
			func() bool { return c.presenceOf(decode).GetCounters().GetGeneratedTokens() == 100 },
		)
		c.awaitIdle(prefill, decode)
		if exported := decode.counts().mostExportedInAGap; exported > 0 {
			t.Errorf("%s: the decode worker exported %d tokens", split, exported)
		}
		for _, w := range []*worker{prefill, decode} {
			c.awaitLoad(w, "has emptied its store", func(load *batonv1.Load) bool { return load.GetCachedBytes() == 0 })
			c.remove(w)
		}
		if files := testkit.Must(filepath.Glob(filepath.Join(disk.DiskDir, "*", "*", "*.kv"))); len(files) > 0 {
			t.Errorf("%s: %d blocks are on disk", split, len(files))
		}
	}
}
