// Package external runs prefill jobs and decode requests on a vLLM or SGLang server.
//
// The server batches, and moves KV to its peer by itself. The worker in front of it decides in which order
// requests reach the server, passes the servers' KV transfer parameters (a ticket) from the prefill side
// to the decode side, and learns what the server's work costs.
package external

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/kvtransfer/store"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/rpc"
	"github.com/baton/baton/services/output/formats"
	"github.com/baton/baton/services/policy/sched"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/internal/external/engineclient"
	"github.com/baton/baton/workers/internal/runqueue"
	"github.com/baton/baton/workers/internal/session"
)

// These defaults apply where neither the operator nor the server gives a size.
const (
	defaultSlots       = 256
	defaultBatchTokens = 8192
	// defaultContexts is how many full contexts the KV space is assumed to hold.
	defaultContexts = 16
)

// Config is what a Worker is made of.
type Config struct {
	runqueue.Signals
	Server *engineclient.Server
	// Slots, KVTokens and BatchTokens override the server's own sizes, unless they are 0.
	Slots, KVTokens, BatchTokens int
	Peers                        *rpc.Pool
	Log                          *slog.Logger
}

// Worker is a session.DecodeBackend and a session.PrefillBackend. It is safe for concurrent use.
type Worker struct {
	// Sent records which prompts the server has had lately, as an estimate of its prefix cache.
	// It holds no KV: each token takes one byte, so that blocks are evicted at about the server's rate.
	Sent   *store.Store
	Health *Health

	// ctx is done when the worker stops.
	ctx      context.Context
	config   Config
	server   *engineclient.Server
	capacity *batonv1.Capacity
	queue    *runqueue.Queue[*sequence]
	costs    *costLearner
}

// New returns a worker that works for as long as ctx lasts, once Run is called. It knows no costs until Calibrate or its first requests.
func New(ctx context.Context, c Config) *Worker {
	s := c.Server
	capacity := &batonv1.Capacity{
		ContextTokens: int32(s.ContextTokens),
		KvTokens:      int32(cmp.Or(c.KVTokens, s.KVTokens, defaultContexts*s.ContextTokens)),
		Slots:         int32(cmp.Or(c.Slots, s.Slots, defaultSlots)),
		BatchTokens:   int32(cmp.Or(c.BatchTokens, s.BatchTokens, defaultBatchTokens)),
	}
	costs := new(costLearner)
	return &Worker{
		Sent:     store.New(store.Config{Capacity: int64(capacity.GetKvTokens()), Changed: c.LoadChanged}),
		Health:   newHealth(s, c.Log),
		ctx:      ctx,
		config:   c,
		server:   s,
		capacity: capacity,
		queue:    runqueue.New(sched.Config[*sequence]{Capacity: capacity, Costs: costs.current, External: true}, c.Signals),
		costs:    costs,
	}
}

// Calibrate measures the server's speed for about as long as budget.
func (w *Worker) Calibrate(ctx context.Context, budget time.Duration) error {
	if err := w.costs.calibrate(ctx, w.server, budget); err != nil {
		return fmt.Errorf("measure the server's speed: %w", err)
	}
	return nil
}

// StartDecode implements session.DecodeBackend.
func (w *Worker) StartDecode(s *session.Session) error {
	r, err := newRequest(w, s)
	if err != nil {
		return err
	}
	sequences := make([]*sequence, len(r.choices))
	for i, c := range r.choices {
		sequences[i] = c.sequence
	}
	request := s.Request()
	request.Prompt = r.prompt
	s.OnFlow(func(flow sched.Flow) { w.queue.SetFlow(&sequences[0].entry, flow) })
	if err := w.enqueue(request, sequences...); err != nil {
		return err
	}
	for _, c := range r.choices {
		s.Go(c.run)
	}
	return nil
}

// StartPrefill implements session.PrefillBackend.
func (w *Worker) StartPrefill(lease *session.Lease) (session.PullHandler, error) {
	request := lease.Request
	// A job leaves out the prompt's last token, but a server computes the whole prompt.
	promptTokens := int(request.GetTokenCount()) + 1
	if err := engine.CheckLength(w.server.ContextTokens, promptTokens); err != nil {
		return nil, err
	}
	j := &job{worker: w, lease: lease, sequence: newSequence(lease.Context(), lease.Fail, promptTokens, sched.PrefillOnly)}
	prompt := kvtransfer.NewChain(w.server.Fingerprint, request.GetCache().GetSalt(), request.GetTokens())
	return j, w.enqueue(sched.Request{Urgency: request.GetUrgency(), Prompt: prompt}, j.sequence)
}

func (w *Worker) enqueue(r sched.Request, sequences ...*sequence) error {
	r.CacheMatch = w.Sent.Match(store.InMemory, r.Prompt, 0, r.Prompt.Len())
	entries := make([]*sched.Sequence[*sequence], len(sequences))
	for i, s := range sequences {
		s.cached = r.CacheMatch
		s.entry.Computed = r.CacheMatch
		entries[i] = &s.entry
	}
	return w.queue.Add(r, entries...)
}

// Run is the worker's loop. It lets the sequences that the scheduler admits go on to the server.
func (w *Worker) Run() {
	for w.ctx.Err() == nil {
		switch action := w.queue.Next(); action.Kind {
		case sched.Preempt:
			for _, work := range action.Work {
				w.queue.Finish(&work.Owner.entry)
				work.Owner.preempt()
			}
		case sched.Admit:
			for _, work := range action.Work {
				close(work.Owner.admitted)
			}
		case sched.Idle:
			select {
			case <-w.config.Wake:
			case <-w.ctx.Done():
			}
		default:
			// The server frees a finished sequence's KV by itself.
		}
	}
}

// Describe fills in the parts of a worker's presence that never change.
func (w *Worker) Describe(self *batonv1.Worker) {
	s := w.server
	self.Engine = s.Engine
	self.Placement = s.Engine + " " + s.Version
	self.Model = cmp.Or(self.GetModel(), s.Model)
	self.Fingerprint = s.Fingerprint
	self.Capacity = w.capacity
	self.VocabularySize = int32(s.Vocabulary)
	self.FormatVersion = formats.Version
}

// Report fills in the parts of a worker's presence that change, and returns the rest of its load.
func (w *Worker) Report(self *batonv1.Worker) *batonv1.Work {
	load, work := w.queue.Report()
	self.Load = load
	self.Server = w.Health.reading()
	self.Server.Version = w.server.Version
	self.Server.NeedsPrefill = w.server.NeedsPeer
	self.Costs = w.costs.current()
	self.Counters = &batonv1.Counters{PromptTokens: w.costs.computedTokens()}

	// The server's own figure allows for shared prefixes and for other clients' requests, but it is late, so the larger one counts.
	space := w.capacity.GetKvTokens()
	if load.GetRunning()+load.GetWaiting() > 0 {
		load.ReservedKvTokens = max(load.GetReservedKvTokens(), int32(self.Server.GetKvUsageRatio()*float64(space)))
	}
	load.ReservedKvTokens = min(load.GetReservedKvTokens(), space)
	return work
}

// chain returns the chain of the tokens that need prefill, which are all but the last.
func (w *Worker) chain(plan *batonv1.CachePlan, tokens []int32) kvtransfer.Chain {
	return kvtransfer.NewChain(w.server.Fingerprint, plan.GetSalt(), tokens[:len(tokens)-1])
}

var placeholder [kvtransfer.BlockTokens]byte

// recordSent notes that the server has computed a chain, and will probably find it in its cache.
func (w *Worker) recordSent(plan *batonv1.CachePlan, chain kvtransfer.Chain) {
	if !w.server.Caches || plan.GetTransient() {
		return
	}
	refs := w.Sent.NewRefs(nil)
	defer refs.Close()
	for _, block := range chain.Blocks(0, chain.Len()) {
		refs.Put(block, placeholder[:block.Tokens()])
	}
}
