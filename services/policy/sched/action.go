package sched

// Kind says what an Action asks of the worker.
type Kind int

// The kinds, in the order in which one iteration has them.
const (
	// Free releases finished sequences, some of which may never have had a slot.
	Free Kind = iota
	// Preempt takes the slots of running sequences. The worker saves their KV if it can, and clears the slots.
	Preempt
	// Admit gives slots to waiting sequences. The worker starts their hand-offs and their reads from the disk and from peers.
	Admit
	// Load imports whatever has arrived for the sequences that await an Input, up to Bytes in all.
	Load
	// Step runs one decode step for the sequences, as one batch.
	Step
	// Export copies new KV out of the engine: into the prefix cache, or for a prefill job, to its decode worker.
	// It lists finished sequences too, since this is the last chance to save their KV.
	Export
	// Restore imports the positions from Start to End from the worker's memory tier, up to Bytes in all.
	// If the sequence lacks its checkpoint, End can lie before Start, and the worker goes back to there.
	// It also lists the sequences that are about to be prefilled, so that the worker can reuse part of a block for them.
	Restore
	// Prefill computes the positions from Start to End of each sequence, in one engine call, and samples where FirstToken is set.
	Prefill
	// CatchUp leaves the time of a prefill chunk to the draft model, which may be behind the sequences.
	CatchUp
	// Idle says that nothing can be done until a sequence is added or finished, or an Input arrives.
	Idle
)

func (k Kind) String() string {
	return [...]string{"free", "preempt", "admit", "load", "step", "export", "restore", "prefill", "catch-up", "idle"}[k]
}

// Action is the next thing for a worker to do.
type Action[T any] struct {
	Kind Kind
	// Work has the most urgent sequence first. It is valid until the next call to Next.
	Work []Work[T]
	// Bytes bounds what a Load or a Restore imports. The block that crosses the bound is still imported.
	Bytes int
	// FreeTokens is the KV space that no sequence has reserved, which a Restore may use for a moment.
	FreeTokens int
	// Recheck is set for Idle if the passing of time can end it too. Next must then be called again within RecheckInterval.
	Recheck bool
}

// Work is one sequence's part in an Action.
type Work[T any] struct {
	Owner T
	Slot  int
	// Start and End are the positions to restore or prefill, without End.
	Start, End int
	// FirstToken is set for a prefill that ends with the prompt's last token, whose logits give the first output token.
	FirstToken bool
	// Checkpoint is set for a prefill after which the worker takes a checkpoint.
	Checkpoint bool
}
