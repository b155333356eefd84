package inprocess

import (
	"cmp"
	"context"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/gateway"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/auth"
	"github.com/baton/baton/services/cluster/bus"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/engine/llamacpp"
	"github.com/baton/baton/workers/engine/sim"
)

func TestMain(m *testing.M) {
	testkit.InstallEngine()
	goleak.VerifyTestMain(m)
}

var check = testkit.Check

// cluster is a broker and a gateway. Its workers serve model under the name "tiny".
type cluster struct {
	t       *testing.T
	model   string
	nats    string
	members *auth.Cluster
	gateway *gateway.Gateway
	stop    func()
	url     string
	// header goes with every HTTP request.
	header http.Header
	conn   *grpc.ClientConn
	batonv1.InferenceServiceClient
}

func listen(t *testing.T) net.Listener {
	return testkit.Must(new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0"))
}

func logger(t *testing.T) *slog.Logger {
	return slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelError}))
}

// run serves until stop is called or the test ends.
func run(t *testing.T, serve func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	ended := make(chan error, 1)
	go func() { ended <- serve(ctx) }()
	stop = sync.OnceFunc(func() {
		cancel()
		if err := testkit.Receive(t, "a part to stop", ended); err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(stop)
	return stop
}

func newCluster(t *testing.T, model string, config gateway.Config) *cluster {
	if config.NATS == "" {
		broker := testkit.Must(bus.StartBroker("127.0.0.1:0", config.Members))
		t.Cleanup(broker.Close)
		config.NATS = broker.URL()
	}
	config.HTTP = listen(t)
	config.GRPC = listen(t)
	config.Log = logger(t)
	// Prefix sharing is off unless a test asks for it, so that no request depends on an earlier one.
	config.Sharing = cmp.Or(config.Sharing, "off")
	config.Split = cmp.Or(config.Split, route.Auto)
	config.StallLimit = cmp.Or(config.StallLimit, testkit.Patience)
	config.Migrations = cmp.Or(config.Migrations, 3)
	c := &cluster{t: t, model: model, members: config.Members, nats: config.NATS, gateway: gateway.New(config)}
	c.url = "http://" + config.HTTP.Addr().String()
	c.stop = run(t, c.gateway.Serve)
	c.conn = testkit.Must(grpc.NewClient(config.GRPC.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithNoProxy()))
	t.Cleanup(func() { _ = c.conn.Close() })
	c.InferenceServiceClient = batonv1.NewInferenceServiceClient(c.conn)
	return c
}

// pair is a cluster with the workers "prefill" and "decode".
type pair struct {
	*cluster
	prefill, decode *worker
}

func newPair(t *testing.T, e llamacpp.Config) pair { return newPairWith(t, gateway.Config{}, e) }

func newPairWith(t *testing.T, config gateway.Config, e llamacpp.Config) pair {
	config.Split = route.Always
	p := pair{cluster: newCluster(t, e.Model, config)}
	p.prefill = p.add(workers.Config{Role: roles.Prefill}, e)
	p.decode = p.add(workers.Config{Role: roles.Decode}, e)
	return p
}

func newColocated(t *testing.T, c llamacpp.Config) *cluster {
	colocated := newCluster(t, c.Model, gateway.Config{})
	colocated.add(workers.Config{Role: roles.Decode}, c)
	return colocated
}

func tiny(t *testing.T) llamacpp.Config {
	return llamacpp.Config{Model: testkit.Tiny{}.Write(t), Batch: 128}
}

type worker struct {
	*spy
	id string
	// cancel starts the worker's drain, and stop also waits for its end.
	stop, cancel func()
	// mayFail allows the worker to end with an error.
	mayFail atomic.Bool
}

// add starts a worker on llama.cpp, and returns once the gateway knows it.
func (c *cluster) add(config workers.Config, e llamacpp.Config) *worker {
	w, load := c.addLoading(config, e)
	load()
	return w
}

// addLoading starts a worker that does not open its engine before load is called.
func (c *cluster) addLoading(config workers.Config, e llamacpp.Config) (w *worker, load func()) {
	e.Library = testkit.Library(c.t)
	e.CacheDir = c.t.TempDir()
	e.GPUs = []int{}
	e.Model = cmp.Or(e.Model, c.model)
	return c.start(config, func(ctx context.Context) (engine.Engine, func(), error) {
		loaded, err := llamacpp.Open(ctx, e)
		return loaded, func() { loaded.Close() }, err
	})
}

// addSim returns once the gateway knows a new worker on the sim engine, by default with the times of a GPU.
func (c *cluster) addSim(config workers.Config, e sim.Config) *worker {
	e.Prefill = config.Role == roles.Prefill
	e.TokenBytes = cmp.Or(e.TokenBytes, 16)
	// Without long chunks, a busy machine's noise would hide what a token costs.
	config.CalibrationTime = cmp.Or(config.CalibrationTime, 200*time.Millisecond)
	w, load := c.start(config, func(context.Context) (engine.Engine, func(), error) {
		opened, err := sim.Open(e)
		return opened, func() {}, err
	})
	load()
	return w
}

// complete fills in what a test leaves out of a worker's config.
func (c *cluster) complete(config workers.Config) workers.Config {
	config.ID = cmp.Or(config.ID, config.Role)
	config.Model = cmp.Or(config.Model, "tiny")
	config.Cache.Bytes = cmp.Or(config.Cache.Bytes, 64<<20)
	config.NATS = cmp.Or(config.NATS, c.nats)
	config.Members = cmp.Or(config.Members, c.members)
	config.Log = logger(c.t)
	if config.Listener == nil {
		config.Listener = listen(c.t)
	}
	return config
}

// openEngine also returns what closes the engine.
type openEngine func(context.Context) (_ engine.Engine, release func(), _ error)

// start starts a worker that opens its engine only when load is called. load returns once the gateway knows the warm worker.
func (c *cluster) start(config workers.Config, open openEngine) (w *worker, load func()) {
	config = c.complete(config)
	w = &worker{spy: &spy{ctx: c.t.Context()}, id: config.ID}
	allowed, opened := make(chan struct{}), make(chan error, 1)
	wanted, cancel := context.WithCancel(c.t.Context())
	w.cancel = cancel
	w.stop = run(c.t, func(stopping context.Context) error {
		defer context.AfterFunc(stopping, cancel)()
		ctx := wanted
		var release func()
		err := workers.Serve(ctx, func() (_ engine.Engine, err error) {
			select {
			case <-allowed:
			case <-ctx.Done():
				return nil, ctx.Err()
			}
			w.Engine, release, err = open(ctx)
			if err != nil {
				release = nil
			}
			opened <- err
			return w.spy, err
		}, config)
		if release == nil {
			return nil
		}
		release()
		if w.mayFail.Load() {
			return nil
		}
		return err
	})
	return w, func() {
		close(allowed)
		check(c.t, <-opened)
		testkit.Eventually(c.t, w.id+" has joined", func() bool { return c.presenceOf(w) != nil })
		w.forgetWarmUp()
	}
}

// remove stops workers, and returns once the gateway has forgotten them. Until then, it may still route a request to one.
func (c *cluster) remove(all ...*worker) {
	c.t.Helper()
	for _, w := range all {
		w.stop()
		testkit.Eventually(c.t, w.id+" has left", func() bool { return c.presenceOf(w) == nil })
	}
}

// presenceOf returns the gateway's latest description of a worker, or nil if the gateway does not know the worker.
func (c *cluster) presenceOf(w *worker) *batonv1.Worker {
	all := c.gateway.Workers()
	if i := slices.IndexFunc(all, func(known *batonv1.Worker) bool { return known.GetId() == w.id }); i >= 0 {
		return all[i]
	}
	return nil
}

func (c *cluster) awaitLoad(w *worker, what string, holds func(*batonv1.Load) bool) {
	c.t.Helper()
	testkit.Eventually(c.t, w.id+" "+what, func() bool { return holds(c.presenceOf(w).GetLoad()) })
}

// awaitIdle waits until no slot or KV space is held, and no block is pinned.
func (c *cluster) awaitIdle(all ...*worker) {
	c.t.Helper()
	for _, w := range all {
		testkit.Eventually(c.t, w.id+" has cleared its slots", func() bool { return w.counts().resident == 0 })
		c.awaitLoad(w, "is idle", func(load *batonv1.Load) bool {
			return proto.Equal(load, &batonv1.Load{CachedBytes: load.GetCachedBytes(), DiskBytes: load.GetDiskBytes()})
		})
	}
}

func greedy(prompt []int32, maxTokens int) *batonv1.GenerateRequest {
	return &batonv1.GenerateRequest{PromptTokenIds: prompt, Parameters: &batonv1.Parameters{
		Temperature: new(0.0), MaxTokens: new(int32(maxTokens)), IgnoreEos: true,
	}}
}

func (c *cluster) generate(request *batonv1.GenerateRequest) *batonv1.Completion {
	c.t.Helper()
	completion, err := c.Generate(c.t.Context(), request)
	check(c.t, err)
	return completion
}

// call is a request under way.
type call struct {
	t     *testing.T
	leave context.CancelFunc
	ended chan struct{}
	reply *batonv1.Completion
	err   error
}

func (c *cluster) begin(request *batonv1.GenerateRequest) *call {
	ctx, leave := context.WithCancel(c.t.Context())
	started := &call{t: c.t, leave: leave, ended: make(chan struct{})}
	go func() {
		defer close(started.ended)
		started.reply, started.err = c.Generate(ctx, request)
	}()
	return started
}

func (c *call) result() *batonv1.Completion {
	c.t.Helper()
	check(c.t, c.failure())
	return c.reply
}

func (c *call) failure() error {
	c.t.Helper()
	testkit.Receive(c.t, "the reply", c.ended)
	return c.err
}

func tokensOf(completion *batonv1.Completion) []int32 {
	return completion.GetChoices()[0].GetTokenIds()
}

func wantSameAnswer(t *testing.T, got, want *batonv1.Completion) {
	t.Helper()
	if !proto.Equal(got.GetChoices()[0], want.GetChoices()[0]) || got.GetUsage().GetPromptTokens() != want.GetUsage().GetPromptTokens() {
		t.Errorf("got  %d, %v\nwant %d, %v", tokensOf(got), got.GetUsage(), tokensOf(want), want.GetUsage())
	}
}

func wantSplit(t *testing.T, completion *batonv1.Completion) {
	t.Helper()
	r := completion.GetRecord()
	if r.GetRoute() != "split" || r.GetPromptTokensOnDecode() != 1 || r.GetKvBytes() == 0 || len(r.GetFallbacks()) > 0 {
		t.Errorf("%d tokens were not handed over: %v", completion.GetUsage().GetPromptTokens(), r)
	}
}

// rollCall has every worker report now, as a new gateway does.
func (c *cluster) rollCall() {
	conn := testkit.Must(nats.Connect(c.nats))
	defer conn.Close()
	check(c.t, conn.Publish("baton.v1.rollcall", nil))
	check(c.t, conn.Flush())
}
