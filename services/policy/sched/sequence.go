package sched

import (
	"time"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// State says where a sequence is in its life on a worker.
type State int

// The states. A preempted sequence goes back to Waiting.
const (
	// Waiting sequences have no slot.
	Waiting State = iota
	// AwaitingKV sequences have a slot, but cannot be computed until their Input has come.
	AwaitingKV
	// Prefilling sequences lack KV that this worker has to compute.
	Prefilling
	// Decoding sequences have KV for all tokens but the last, and are part of every step.
	Decoding
	// Paused sequences could be decoding, but their client has fallen behind.
	Paused
	// Sending sequences are prefill jobs that have all their KV.
	// They finish at the next Export, unless the store has no room for their blocks.
	Sending
	// Finished sequences are freed at the start of the next iteration.
	Finished
)

func (s State) String() string {
	return [...]string{"waiting", "awaiting-kv", "prefilling", "decoding", "paused", "sending", "finished"}[s]
}

// Input is something that a sequence needs from elsewhere before this worker can compute it.
type Input int

// The inputs.
const (
	// Nothing is awaited.
	Nothing Input = iota
	// PromptTokens are awaited by a prefill job whose prompt was too large for NATS, and comes with the pull.
	PromptTokens
	// CachedBlocks are being read from the disk or fetched from peers. This worker computes the rest.
	CachedBlocks
	// HandOff is the prompt's KV from a prefill worker.
	HandOff
	// SiblingKV is the prompt's KV from the first choice of the same request.
	SiblingKV
	// TakeOver is the word to go on with a stream that another worker is still generating, and the tokens that it has added.
	TakeOver
)

// Progress is the part of a sequence that changes as the worker runs it.
type Progress struct {
	// Computed counts the tokens whose KV is in the sequence's slot, wherever that was computed. It is vLLM's num_computed_tokens.
	Computed int
	// LacksCheckpoint is set if the slot has those tokens' blocks, but not the checkpoint without which it cannot be computed.
	LacksCheckpoint bool
	// Generated counts the output tokens, including those from a worker that had the request before.
	Generated int
	Awaits    Input
}

// Request is what the sequences of one request have in common.
type Request struct {
	Urgency *batonv1.Urgency
	// Prompt is the chain of the tokens that need prefill. It is empty if they are not known yet.
	Prompt kvtransfer.Chain
	// CacheMatch is how many of those tokens are expected to come from caches.
	CacheMatch int
	// Resumed is set if another worker began the request. It is then never shed, and it may pass a full queue.
	Resumed bool
	// Resumable is set if the gateway would resume the request. Only then is it preempted on an external engine.
	Resumable bool
	// MaxRunning is as in Flow.
	MaxRunning int
}

// Sequence is a prefill job, or one choice of a completion. The caller fills in the exported fields
// before Add, and must not write them afterwards. T is the caller's own type for a sequence.
type Sequence[T any] struct {
	Owner        T
	PromptTokens int
	// MaxTokens bounds the output. It is PrefillOnly for a prefill job.
	MaxTokens int
	// SharedTokens take no KV space of their own, because the engine shares them with another sequence.
	SharedTokens int
	Progress

	group *group
	// arrival numbers the sequences of a scheduler, to break ties between equal deadlines.
	arrival  int
	state    State
	slot     int
	admitted time.Time
	// reserved and nonPreemptible are what admission depends on. They are stored so that a change in them can be noticed.
	reserved       int
	nonPreemptible bool
	// pinned is set while the sequence's slot cannot be taken at all. A non-preemptible one still yields to a class or a tenant.
	pinned bool
	// heldBack is set if the latest allocation left the sequence out for its Flow, and virtualStart is its place in that allocation.
	heldBack     bool
	virtualStart float64
	// lost is the most tokens whose KV a preemption has taken from the sequence, and regained is when it had them again in its slot.
	wasPreempted bool
	lost         int
	regained     time.Time
	// admittedAfter is the allocator's count of engine calls when the sequence got its slot.
	admittedAfter int
	// unblocks is set for a job that was admitted ahead of its turn; see unblockJob.
	unblocks bool
	// expected is how many tokens the sequence should not have to compute. hints describe the rest to routers and later requests.
	expected int
	hints    []uint64
}

// group is the scheduler's own record of a request. Its sequences share their class and their deadline.
type group struct {
	class batonv1.Class
	// itl is the ITL objective in seconds, or 0 for none.
	itl float64
	// ticket is the gateway's id for the request.
	ticket   uint64
	deadline time.Time
	// ahead is set for a prefill ahead.
	ahead  bool
	tenant *batonv1.Tenant
	// promoted is set for a request that has waited so long that it queues in the next higher class.
	promoted bool
	// stalledSince is the deadline, or the latest preemption of one of the sequences.
	stalledSince time.Time
	// preempts is set for a realtime request from preemptsAt on, or once it has started.
	preempts   bool
	preemptsAt time.Time

	resumable  bool
	lag        lag
	maxRunning int
	// eligible is selectEligible's count.
	eligible int
	// started is set once any of the sequences has had a slot, here or on another worker.
	started bool
}

func (g *group) isBatch() bool { return g.class == batonv1.Class_CLASS_BATCH }

func (g *group) isRealtime() bool { return g.class == batonv1.Class_CLASS_REALTIME }

// PrefillOnly is the MaxTokens of a prefill job, which computes the KV of all prompt tokens but the last, and generates nothing.
const PrefillOnly = 0

// NoSlot is the slot of a sequence that has none.
const NoSlot = -1

// growthTokens is how many output tokens a sequence reserves KV space for at a time.
// Reserving all of max_tokens would let one open-ended request take the whole worker.
const growthTokens = 512

// Reservation returns the KV space, in tokens, that a sequence holds for its next step and some steps after it.
func Reservation(prompt, generated, maxTokens int) int {
	output := min(maxTokens, (generated/growthTokens+1)*growthTokens)
	// The last token is sampled but never run through the model, so it needs no KV.
	return prompt + output - 1
}

// target is how many tokens' KV the sequence needs before it can step, or before a prefill job is done.
func (s *Sequence[T]) target() int { return s.PromptTokens + s.Generated - 1 }

func (s *Sequence[T]) isPrefillJob() bool { return s.MaxTokens == PrefillOnly }

// prefillsHere reports whether this worker computes whatever KV the caches do not have.
func (s *Sequence[T]) prefillsHere() bool { return s.Awaits != HandOff && s.Awaits != SiblingKV }

// refreshState derives the state of a sequence that is not finished from its slot and its progress.
func (s *Sequence[T]) refreshState() {
	switch {
	case s.state == Finished:
	case s.slot == NoSlot:
		s.state = Waiting
	case s.Awaits != Nothing:
		s.state = AwaitingKV
	case s.Computed < s.target() || s.LacksCheckpoint:
		s.state = Prefilling
	case s.isPrefillJob():
		s.state = Sending
	case s.group.lag.paused:
		s.state = Paused
	default:
		s.state = Decoding
	}
}

// admissionRank is the rank in which the sequence competes for a slot.
func (s *Sequence[T]) admissionRank() int {
	if s.pinned {
		return pinnedRank
	}
	return s.slotClaim().rank
}

// slotClaim counts a realtime request as the first of the interactive ones, until it preempts.
func (s *Sequence[T]) slotClaim() claim {
	if s.group.isRealtime() && !s.group.preempts {
		return claimOf(s.group, interactiveRank)
	}
	return claimOf(s.group, classRank(s.group))
}

func (s *Sequence[T]) work(start, end int) Work[T] {
	return Work[T]{Owner: s.Owner, Slot: s.slot, Start: start, End: end}
}
