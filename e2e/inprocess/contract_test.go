package inprocess

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"math"
	"net/url"
	"slices"
	"strings"
	"sync"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/gateway"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/telemetry/stats"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/services/testkit/servers"
	"github.com/baton/baton/workers"
	"github.com/baton/baton/workers/engine/sim"
)

var realServers = flag.String(
	"servers",
	"",
	"ENGINE,PREFILL_URL,DECODE_URL: real servers that the contract is held to as well, under the name real",
)

// attach returns once the gateway knows a new worker for an external server.
func (c *cluster) attach(config workers.Config, s workers.External, address string) *worker {
	config.ID = cmp.Or(config.ID, config.Role)
	config.Model = "tiny"
	config.NATS = c.nats
	config.Members = c.members
	config.Log = logger(c.t)
	if config.Listener == nil {
		config.Listener = listen(c.t)
	}
	s.URL = testkit.Must(url.Parse(address))
	s.StartLimit = testkit.Patience
	s.Host = s.URL.Hostname()
	w := &worker{spy: &spy{}, id: config.ID}
	wanted, cancel := context.WithCancel(c.t.Context())
	w.cancel = cancel
	w.stop = run(c.t, func(stopping context.Context) error {
		defer context.AfterFunc(stopping, cancel)()
		if err := workers.ServeExternal(wanted, s, config); !w.mayFail.Load() {
			return err
		}
		return nil
	})
	testkit.Eventually(c.t, w.id+" has joined", func() bool { return c.presenceOf(w) != nil })
	return w
}

// served is a worker and its stand-in.
type served struct {
	*worker
	*servers.Server
}

func standIn(t *testing.T, config servers.Config) *servers.Server {
	config.Model = "served"
	config.API = listen(t)
	config.Side = listen(t)
	config.SideHost = "127.0.0.1"
	config.OnViolation = t.Errorf
	s := servers.Start(config)
	t.Cleanup(s.Close)
	return s
}

func (c *cluster) addServed(config workers.Config, server servers.Config) served {
	s := standIn(c.t, server)
	return served{c.attach(config, workers.External{Engine: server.Engine, Key: server.Key}, s.URL()), s}
}

// engines adds a worker of a role, for each engine that Baton has.
func engines() map[string]func(c *cluster, role string) *worker {
	server := func(config servers.Config) func(*cluster, string) *worker {
		return func(c *cluster, role string) *worker {
			own := config
			own.Role = role
			return c.addServed(workers.Config{Role: role}, own).worker
		}
	}
	all := map[string]func(*cluster, string) *worker{
		"llamacpp": func(c *cluster, role string) *worker {
			e := tiny(c.t)
			return c.add(workers.Config{Role: role}, e)
		},
		"sim": func(c *cluster, role string) *worker {
			return c.addSim(workers.Config{Role: role}, sim.Config{Speed: 20})
		},
		"vllm":               server(servers.Config{Engine: workers.VLLM, Key: "engine key"}),
		"sglang":             server(servers.Config{Engine: workers.SGLang}),
		"sglang incremental": server(servers.Config{Engine: workers.SGLang, Incremental: true}),
	}
	if given := strings.Split(*realServers, ","); len(given) == 3 {
		all["real"] = func(c *cluster, role string) *worker {
			return c.attach(
				workers.Config{Role: role},
				workers.External{Engine: given[0]},
				map[string]string{roles.Prefill: given[1], roles.Decode: given[2]}[role],
			)
		}
	}
	return all
}

func TestEveryEngineKeepsTheContract(t *testing.T) {
	for name, add := range engines() {
		t.Run(name, func(t *testing.T) {
			c := newCluster(t, "", gateway.Config{Split: route.Always, Sharing: "tenant"})
			both := []*worker{add(c, roles.Prefill), add(c, roles.Decode)}
			for _, clause := range []func(*cluster){
				splitsAndRecordsIt, streamsWhatItReplies, stopsAtAString, givesLogprobs,
				refusesBadPrompts, keepsTenantsApart, servesABurst, outlivesACancellation,
			} {
				clause(c)
				c.awaitIdle(both...)
			}
		})
	}
}

func splitsAndRecordsIt(c *cluster) {
	got := c.generate(greedy(testkit.Prompt(1, 150), 12))
	r, sum := got.GetRecord(), 0.0
	for _, ms := range stats.EachStage(r.GetStagesMs()) {
		sum += ms
	}
	if r.GetRoute() != "split" || r.GetPrefillWorker() != "prefill" || len(r.GetFallbacks()) > 0 || math.Abs(sum-r.GetTtftMs()) > 0.01 ||
		r.GetStagesMs().GetPrefill() <= 0 {
		c.t.Errorf("the record is %v", r)
	}
	if (r.GetKvBytes() > 0) == slices.Contains(r.GetUnknown(), "kv_bytes") {
		c.t.Errorf("its bytes must be either told or unknown: %v", r)
	}
	if u := got.GetUsage(); len(tokensOf(got)) != 12 || u.GetPromptTokens() != 150 || u.GetCompletionTokens() != 12 ||
		got.GetChoices()[0].GetFinishReason() != batonv1.FinishReason_FINISH_REASON_LENGTH {
		c.t.Errorf("got %v", got)
	}
	if one := c.generate(greedy([]int32{'a'}, 1)); len(tokensOf(one)) != 1 {
		c.t.Errorf("one token in and out gave %v", one)
	}
}

func streamsWhatItReplies(c *cluster) {
	request := greedy(nil, 24)
	request.Prompt = "The relay"
	want := c.generate(request).GetChoices()[0]
	tokenized := testkit.Must(c.Tokenize(c.t.Context(), &batonv1.TokenizeRequest{Prompt: request.GetPrompt()}))
	stream := testkit.Must(c.GenerateStream(c.t.Context(), greedy(tokenized.GetTokenIds(), 24)))
	got := new(batonv1.Choice)
	for {
		event, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			break
		}
		check(c.t, err)
		got.Text = got.GetText() + event.GetDelta().GetText()
		got.TokenIds = append(got.TokenIds, event.GetDelta().GetTokenIds()...)
		got.FinishReason = cmp.Or(got.GetFinishReason(), event.GetFinish().GetReason())
	}
	if !proto.Equal(got, want) {
		c.t.Errorf("the stream has %v, and the reply %v", got, want)
	}
}

func stopsAtAString(c *cluster) {
	request := greedy(nil, 24)
	request.Prompt = "The relay"
	whole := []rune(c.generate(request).GetChoices()[0].GetText())
	stop := string(whole[4:6])
	request.Parameters.Stop = []string{stop}
	want, _, _ := strings.Cut(string(whole), stop)
	if got := c.generate(request).GetChoices()[0]; got.GetText() != want || got.GetFinishReason() != batonv1.FinishReason_FINISH_REASON_STOP {
		c.t.Errorf("got %v, want %q", got, want)
	}
}

func givesLogprobs(c *cluster) {
	request := greedy(testkit.Prompt(2, 20), 4)
	request.Parameters.Logprobs = true
	request.Parameters.TopLogprobs = 3
	got := c.generate(request).GetChoices()[0]
	if len(got.GetLogprobs()) != 4 {
		c.t.Fatalf("got %v", got)
	}
	for i, l := range got.GetLogprobs() {
		if top := l.GetTop(); l.GetTokenId() != got.GetTokenIds()[i] || len(top) != 3 || top[0].GetLogprob() != l.GetLogprob() ||
			top[1].GetLogprob() < top[2].GetLogprob() ||
			l.GetLogprob() > 0 {
			c.t.Errorf("token %d has %v", i, l)
		}
	}
}

func refusesBadPrompts(c *cluster) {
	longest := int(c.gateway.Workers()[0].GetCapacity().GetContextTokens())
	for _, prompt := range [][]int32{{1, 1 << 20}, {1, -1}, make([]int32, longest+1)} {
		if _, err := c.Generate(c.t.Context(), greedy(prompt, 1)); status.Code(err) != codes.InvalidArgument {
			c.t.Errorf("%d tokens that end in %d gave %v", len(prompt), prompt[len(prompt)-1], err)
		}
	}
}

func keepsTenantsApart(c *cluster) {
	// Real servers outlast the test.
	run := c.url
	cached := func(salt string) int32 {
		request := greedy(testkit.Prompt(3, 300), 2)
		request.CacheHints = &batonv1.CacheHints{CacheSalt: run + salt}
		return c.generate(request).GetUsage().GetCachedTokens()
	}
	if cold, warm, other := cached("a"), cached("a"), cached("b"); cold != 0 || warm < 256 || other != 0 {
		c.t.Errorf("%d tokens were cached at first, %d again, and %d under another salt", cold, warm, other)
	}
}

func servesABurst(c *cluster) {
	var all sync.WaitGroup
	for i := range 12 {
		all.Go(func() {
			got, err := c.Generate(c.t.Context(), greedy(testkit.Prompt(10+i, 40+i), 3+i))
			if err != nil || len(tokensOf(got)) != 3+i || got.GetRecord().GetRoute() != "split" {
				c.t.Errorf("request %d: %v, %v", i, got, err)
			}
		})
	}
	all.Wait()
}

func outlivesACancellation(c *cluster) {
	ctx, leave := context.WithCancel(c.t.Context())
	defer leave()
	_, err := testkit.Must(c.GenerateStream(ctx, greedy(testkit.Prompt(4, 70), 1500))).Recv()
	check(c.t, err)
	leave()
	if text := fmt.Sprint(c.generate(greedy(testkit.Prompt(4, 70), 2)).GetRecord().GetFallbacks()); text != "[]" {
		c.t.Errorf("the next request had the fallbacks %s", text)
	}
}
