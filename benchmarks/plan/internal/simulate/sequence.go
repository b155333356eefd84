package simulate

import (
	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/kvtransfer/store"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/sched"
)

// sequence is a request's decoding on one worker, or its prefill job.
type sequence struct {
	entry    sched.Sequence[*sequence]
	progress sched.Progress
	request  *request
	worker   *worker
	// refs is nil if the worker has no cache. cachedUpTo is the position up to which the sequence has put its blocks there.
	refs       *store.Refs
	cachedUpTo int

	// sources are the peers that the router named, and peerMatch is how far they have the prompt cached.
	sources   []*batonv1.CacheSource
	peerMatch int
	// arrived counts the tokens whose KV is in host memory: from a peer, a hand-off, or a preemption.
	arrived int
	// started is set at the first admission, which begins a hand-off or a fetch. fetching is set while the fetch is under way.
	started, fetching bool
	// sent counts the tokens that a job's decode worker has, or is being sent.
	sent int
	// movedAway is set once another worker has taken the stream over.
	movedAway bool
}

// newSequence returns a job if maxTokens is sched.PrefillOnly.
func newSequence(r *request, w *worker, maxTokens int) *sequence {
	s := &sequence{request: r, worker: w}
	s.entry = sched.Sequence[*sequence]{Owner: s, PromptTokens: r.Input, MaxTokens: maxTokens}
	return s
}

func (s *sequence) isJob() bool { return s.entry.MaxTokens == sched.PrefillOnly }

func (s *sequence) finished() bool {
	if s.isJob() {
		return s.sent == s.request.chain.Len()
	}
	return s.movedAway || s.progress.Generated == s.entry.MaxTokens
}

// match returns the length that the sequence can reach with its worker's cache.
func (s *sequence) match() int {
	chain, cached := s.request.chain, s.progress.Computed
	if s.refs == nil || cached >= chain.Len() {
		return cached
	}
	return max(cached, s.worker.store.Match(store.InMemory, chain, chain.Boundary(cached), chain.Boundary(chain.Len())))
}

// blockPlaceholder stands for a block's KV. A simulated store counts its size in blocks.
var blockPlaceholder = []byte{0}

// cacheBlocks puts the prompt's full blocks up to a position into the worker's cache.
func (s *sequence) cacheBlocks(end int) {
	if s.refs == nil {
		return
	}
	chain := s.request.chain
	end = chain.Boundary(min(end, chain.Len()))
	for ; s.cachedUpTo < end; s.cachedUpTo += kvtransfer.BlockTokens {
		block := chain.Block(s.cachedUpTo, end)
		// The tokens are made up, so a partial match on them would mean nothing.
		block.TokenIDs = nil
		s.refs.Put(block, blockPlaceholder)
	}
}

// markSourcesRedundant follows a fetch from position start on, after which the sources' copies are evicted first.
func (s *sequence) markSourcesRedundant(start int) {
	chain := s.request.chain
	for _, source := range s.sources {
		end := int(source.GetEnd())
		for _, block := range chain.Blocks(chain.Boundary(start), end) {
			s.worker.gateway.byID[source.GetIncarnation()].store.MarkRedundant(block.Key)
		}
		start = max(start, end)
	}
}

// stopWaitingIfDone lets the sequence be computed once it has imported all that it awaits.
func (s *sequence) stopWaitingIfDone() {
	p := &s.progress
	handedOff := p.Awaits == sched.HandOff && p.Computed == s.request.chain.Len()
	loaded := p.Awaits == sched.CachedBlocks && !s.fetching && p.Computed >= s.arrived
	if handedOff || loaded {
		p.Awaits = sched.Nothing
	}
}

// memoryTier is the scheduler's view of a worker's cache.
type memoryTier struct{}

func (memoryTier) Match(s *sequence) int { return s.match() }

// NextCheckpoint implements sched.Cache. The simulated models have no checkpoints.
func (memoryTier) NextCheckpoint(*sequence, int) int { return 0 }

func (memoryTier) BlockAt(s *sequence, position int) kvtransfer.Key {
	return s.request.chain.Block(position, s.request.chain.Len()).Key
}
