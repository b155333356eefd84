// Package engine says what Baton needs of an inference engine that it batches for.
package engine

import (
	"context"
	"errors"
	"fmt"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// Engine holds sequences in numbered slots. Its methods other than Info,
// Vocabulary and Convert are for one goroutine at a time.
type Engine interface {
	Info() Info
	Vocabulary() Vocabulary
	// Compute runs the spans as one batch and returns, for each, the logits it asked
	// for. They last until the next call to Compute. After an error, the
	// spans' slots must be cleared. Cancelling ctx may end the call early.
	Compute(ctx context.Context, spans []Span) ([][]float32, error)
	// Export returns the KV of positions start to end, without end.
	Export(slot, start, end int) ([]byte, error)
	// Import appends exported KV to a slot that holds start tokens.
	// After an error, the slot is as it was.
	Import(slot, start, end int, state []byte) error
	// Truncate drops the positions from length on. It fails for a state that moves only whole.
	Truncate(slot, length int) error
	Clear(slot int)
	// Convert returns a copy of exported KV in another format. It fails unless the fingerprint is convertible.
	Convert(state []byte, from, to kvtransfer.Format) ([]byte, error)
}

// Filler is an engine that can be timed at a long context without computing one.
type Filler interface {
	// Fill replaces slot 0 with meaningless KV of a length. It may fail with errors.ErrUnsupported.
	Fill(length int) error
}

// Preparer is an engine that can use idle time to make later calls faster.
type Preparer interface {
	// Prepare does a few milliseconds of such work at most. It returns false if there was none.
	Prepare() bool
}

// Span is a run of tokens that continues one slot.
type Span struct {
	Slot   int
	Start  int
	Tokens []int32
	Logits bool // of the last token
	// Drafts counts the last tokens that are guesses. The logits are then those of the
	// last Drafts+1 tokens, one vocabulary after the other.
	Drafts int
}

// Info describes a loaded, warm engine.
type Info struct {
	Name      string
	Placement string
	OnGPU     bool
	// GPUs are the PCI bus ids of the devices in use. One is empty if the engine cannot tell.
	GPUs        []string
	Fingerprint *batonv1.Fingerprint
	Capacity    *batonv1.Capacity
	// WholeState is set if a sequence's KV moves only in one piece.
	WholeState bool
	// BlockBytes bounds the exported size of each block's worth of tokens.
	BlockBytes int
	// LeastChunk, unless 0, makes a prefill chunk after a long context cost as much as its next multiple.
	LeastChunk int
	// MostDrafts, unless 0, is how many tokens a step can check with the same logits as plain steps would give.
	MostDrafts int
	// KVTypeReason says what was measured, if the engine chose its KV type.
	KVTypeReason string
	// AttendsWholeCache is set if each stream of a step pays for the other streams' contexts too.
	AttendsWholeCache bool
	// Warnings say where the engine runs otherwise than it was asked to, or more slowly than it could.
	Warnings []string
	// Simulated is set if times come from a profile, and RandomWeights if they are real but the text means nothing.
	Simulated, RandomWeights bool
}

// CheckLength refuses a sequence that e cannot hold.
func CheckLength(e Engine, tokens int) error {
	if tokens <= 0 {
		return errors.New("the prompt has no tokens")
	}
	if limit := int(e.Info().Capacity.GetContextTokens()); tokens > limit {
		return fmt.Errorf("the prompt has %d tokens, but the context holds %d", tokens, limit)
	}
	return nil
}

// CheckTokens refuses a sequence that e cannot hold or cannot read.
func CheckTokens(e Engine, tokens []int32) error {
	if err := CheckLength(e, len(tokens)); err != nil {
		return err
	}
	size := e.Vocabulary().Size()
	for _, token := range tokens {
		if token < 0 || int(token) >= size {
			return fmt.Errorf("token id %d is outside the vocabulary of %d", token, size)
		}
	}
	return nil
}
