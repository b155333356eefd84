package batch

import (
	"context"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/policy/sched"
	"github.com/baton/baton/workers/internal/kvload"
)

type work = sched.Work[*sequence]

// sequence is what a prefill job and a choice have in common. Only the loop uses it, apart from Context and Shed.
type sequence struct {
	// entry is the scheduler's record. The loop reads only its fields that never change.
	entry sched.Sequence[*sequence]
	kind  kind
	// ctx is done once nobody waits for the sequence any more.
	ctx context.Context
	kv  *kvload.KV

	// Worker.update passes these on to the scheduler, which derives the sequence's state from them.
	generated int
	awaits    sched.Input
	ended     bool
	// standby is set for the target of a live migration, until it takes the stream over.
	standby bool

	energy energy
	// deviceSeconds adds up the share of the engine's calls. The choices of a request have one sum.
	deviceSeconds *float64
}

// kind is implemented by job and by choice, and has the methods in which the two differ.
type kind interface {
	// admitted, preempted and freed are called after the sequence has got a slot, has lost it, and has left the scheduler.
	admitted()
	preempted()
	freed()
	// input returns the tokens that a prefill runs.
	input() []int32
	// load takes in the Input that the sequence awaits, as far as that has arrived and the budget of bytes lasts.
	load(bytes *int)
	saveBeforeClearing()
	// reportFailure and shed tell whoever waits for the sequence. shed is called from any goroutine.
	reportFailure(error)
	shed(reason error)
	// prefillName is what an error calls a prefill of this sequence.
	prefillName() string
}

// register completes the scheduler's record, before the sequence is added to the queue.
func (s *sequence) register(k kind, promptTokens, maxTokens int) {
	s.kind = k
	s.entry = sched.Sequence[*sequence]{
		Owner: s, PromptTokens: promptTokens, MaxTokens: maxTokens, Progress: sched.Progress{Generated: s.generated, Awaits: s.awaits},
	}
}

// Context implements runqueue.Sequence.
func (s *sequence) Context() context.Context { return s.ctx }

// Shed implements runqueue.Sequence.
func (s *sequence) Shed(reason error) { s.kind.shed(reason) }

func (s *sequence) finished() bool { return s.ended || s.ctx.Err() != nil }

// reservation is the KV space that the scheduler holds for the sequence.
func (s *sequence) reservation() int {
	return sched.Reservation(s.entry.PromptTokens, s.generated, s.entry.MaxTokens)
}

// fail ends the sequence after an error, which may have left its slot in any state.
func (s *sequence) fail(err error) {
	s.kv.Corrupt = true
	s.ended = true
	s.kind.reportFailure(err)
}

// preparePrefill makes the sequence ready for the scheduler's Prefill actions: at once, or after
// a prefetch if the disk or a peer has blocks for it.
func (s *sequence) preparePrefill() {
	s.endPrefetch()
	s.kv.RenewCheckpoints()
	if s.kv.StartPrefetch() {
		s.awaits = sched.CachedBlocks
	}
}

func (s *sequence) loadCachedBlocks(bytes *int) {
	if s.kv.Load(bytes).Ended {
		s.endPrefetch()
	}
}

func (s *sequence) endPrefetch() {
	s.awaits = sched.Nothing
	if s.standby {
		s.awaits = sched.TakeOver
	}
}

// memoryTier is the scheduler's view of the block store.
type memoryTier struct{}

func (memoryTier) Match(s *sequence) int { return s.kv.Match() }

func (memoryTier) NextCheckpoint(s *sequence, start int) int { return s.kv.NextCheckpoint(start) }

func (memoryTier) BlockAt(s *sequence, position int) kvtransfer.Key {
	return s.kv.Chain.Block(position, s.kv.Chain.Len()).Key
}

// energy adds up a sequence's share of what the GPUs drew during its engine calls.
type energy struct {
	sum float64
	// unknown is set once any part of the sum is unknown.
	unknown bool
}

// add takes in a part, which is nil if it is not known.
func (e *energy) add(joules *float64) {
	if joules == nil {
		e.unknown = true
	} else {
		e.sum += *joules
	}
}

// joules is nil unless every part is known.
func (e *energy) joules() *float64 {
	if e.unknown {
		return nil
	}
	return new(e.sum)
}
