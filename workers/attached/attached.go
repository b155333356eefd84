// Package attached is both roles of a worker beside a vLLM or SGLang server. The server batches and
// moves the KV; the worker seats requests by their deadlines, passes tickets on, and learns what things cost.
package attached

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/rpc"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/workers/engine/remote"
)

// These stand in for what neither the operator nor the server tells.
const (
	usualSlots       = 256
	usualBatchTokens = 8192
	usualContexts    = 16
)

// Config is what a Worker works with.
type Config struct {
	Server *remote.Server
	// Sizes, where not 0, take the place of the server's.
	Slots, KVTokens, BatchTokens int
	Incarnation, Address         string
	Peers                        *rpc.Pool
	// LeaseTime is how long a job waits for its puller.
	LeaseTime time.Duration
	// Draining is done once the worker takes no new work, and its cause says why.
	Draining context.Context
	// Changed is told when the load may differ.
	Changed func()
	Log     *slog.Logger
}

// Worker is the DecodeService, or the KVService and a bus.JobTaker. It is safe for concurrent use.
type Worker struct {
	batonv1.UnimplementedDecodeServiceServer
	batonv1.UnimplementedKVServiceServer
	config   Config
	server   *remote.Server
	capacity *batonv1.Capacity
	// Sent names the prompts that the server has had lately, as a guess at its cache. A token takes one byte of it.
	Sent    *kvtransfer.Store
	reading atomic.Pointer[batonv1.EngineServer]
	// doubt asks for a check of the server's health.
	doubt chan struct{}

	mu       sync.Mutex
	entries  []*entry
	jobs     map[kvtransfer.JobKey]*job
	totals   *batonv1.Totals
	computed int64
	learner  cost.Learner
}

// New knows no costs until Seed, or its first requests.
func New(c Config) *Worker {
	s := c.Server
	w := &Worker{
		config: c, server: s, doubt: make(chan struct{}, 1), jobs: map[kvtransfer.JobKey]*job{},
		totals: &batonv1.Totals{Requests: make([]int64, len(policy.Classes()))},
		capacity: &batonv1.Capacity{
			ContextTokens: int32(s.ContextTokens), KvTokens: int32(cmp.Or(c.KVTokens, s.KVTokens, usualContexts*s.ContextTokens)),
			Slots: int32(cmp.Or(c.Slots, s.Slots, usualSlots)), BatchTokens: int32(cmp.Or(c.BatchTokens, s.BatchTokens, usualBatchTokens)),
		},
	}
	w.Sent = kvtransfer.NewStore(int64(w.capacity.GetKvTokens()), 0, c.Changed)
	w.reading.Store(new(batonv1.EngineServer))
	return w
}

// Describe fills in what never changes.
func (w *Worker) Describe(self *batonv1.Worker) {
	s := w.server
	self.Engine, self.Placement, self.Model = s.Engine, s.Engine+" "+s.Version, cmp.Or(self.GetModel(), s.Model)
	self.Fingerprint, self.Capacity, self.VocabularySize = s.Fingerprint, w.capacity, int32(s.Vocabulary)
}

// Account fills in what does.
func (w *Worker) Account(self *batonv1.Worker) {
	self.Server = proto.CloneOf(w.reading.Load())
	self.Server.Version, self.Server.NeedsPrefill = w.server.Version, w.server.NeedsPeer
	w.mu.Lock()
	defer w.mu.Unlock()
	self.Costs, self.Counters = w.learner.Costs(time.Now()), &batonv1.Counters{PromptTokens: w.computed}
}

// Busy reports whether it has any request.
func (w *Worker) Busy() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return len(w.entries) > 0
}

func (w *Worker) checkLength(tokens int) error {
	if limit := w.server.ContextTokens; tokens <= 0 || tokens > limit {
		return fmt.Errorf("the prompt has %d tokens, but the context takes 1 to %d", tokens, limit)
	}
	return nil
}

func (w *Worker) chain(salt string, tokens []int32) kvtransfer.Chain {
	return kvtransfer.NewChain(w.server.Fingerprint, salt, tokens[:max(0, len(tokens)-1)])
}

var placeholder [kvtransfer.BlockTokens]byte

// remember notes that the server has computed a chain.
func (w *Worker) remember(chain kvtransfer.Chain) {
	if !w.server.Caches {
		return
	}
	hold := w.Sent.NewHold(nil)
	defer hold.Close()
	for _, block := range chain.Blocks(0, len(chain.Tokens())) {
		hold.Put(block, placeholder[:block.Tokens()])
	}
}
