// Package engine defines the interface of an in-process inference engine, which package llamacpp and package sim
// implement. An engine only runs batches and copies KV in and out. The worker schedules, samples and caches.
//
// External engines (vLLM and SGLang) schedule for themselves, so they do not implement it; package engineclient is their client.
package engine

import (
	"context"
	"errors"
	"fmt"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// Engine is a loaded model with a KV cache. Each sequence lives in a numbered slot, which the caller assigns.
//
// Info, Vocabulary and Convert are safe for concurrent use. The other methods are for one goroutine at a time.
type Engine interface {
	Info() Info
	Vocabulary() Vocabulary
	// Compute runs the spans as one batch, and returns for each span the logits that it asked for. The logits are valid
	// until the next call to Compute. After an error, the caller must clear the spans' slots. Cancelling ctx may end the
	// call early.
	Compute(ctx context.Context, spans []Span) ([][]float32, error)
	// Export serializes a slot's KV for the positions from start up to, but not including, end.
	Export(slot, start, end int) ([]byte, error)
	// Import appends exported KV to a slot that holds exactly start tokens. After an error, the slot holds the same tokens as before.
	Import(slot, start, end int, state []byte) error
	// Truncate drops a slot's positions from length on.
	Truncate(slot, length int) error
	// ExportCheckpoint serializes what Export leaves out of a slot, as of the slot's last position.
	ExportCheckpoint(slot int) ([]byte, error)
	// ImportCheckpoint completes a slot that holds exactly position tokens. After an error, the caller must clear the slot.
	ImportCheckpoint(slot, position int, state []byte) error
	// NeedsCheckpoint reports whether a slot cannot be computed until ImportCheckpoint. If the fingerprint
	// has Checkpoints, that is so after an Import, and after a Truncate that goes further than Info.Rollback allows.
	NeedsCheckpoint(slot int) bool
	// Clear empties a slot.
	Clear(slot int)
	// Convert returns a copy of exported KV in another KV type or rotation. It fails unless the fingerprint has KvConvertible.
	Convert(state []byte, from, to kvtransfer.Format) ([]byte, error)
}

// ExportBlock exports a block, or a checkpoint at the end of the slot.
func ExportBlock(e Engine, slot int, block kvtransfer.Extent) ([]byte, error) {
	if block.IsCheckpoint() {
		return e.ExportCheckpoint(slot)
	}
	return e.Export(slot, block.Start, block.End)
}

// ImportBlock imports a block or a checkpoint.
func ImportBlock(e Engine, slot int, block kvtransfer.Extent, state []byte) error {
	if block.IsCheckpoint() {
		return e.ImportCheckpoint(slot, block.End, state)
	}
	return e.Import(slot, block.Start, block.End, state)
}

// NoCheckpoints gives an Engine whose blocks are the whole of a sequence's state its methods for checkpoints.
type NoCheckpoints struct{}

// ErrNoCheckpoints refuses a checkpoint of a model that has none.
var ErrNoCheckpoints = errors.New("this model has no checkpoints")

// ExportCheckpoint implements Engine.
func (NoCheckpoints) ExportCheckpoint(int) ([]byte, error) { return nil, ErrNoCheckpoints }

// ImportCheckpoint implements Engine.
func (NoCheckpoints) ImportCheckpoint(int, int, []byte) error { return ErrNoCheckpoints }

// NeedsCheckpoint implements Engine.
func (NoCheckpoints) NeedsCheckpoint(int) bool { return false }

// Rollback says which tokens an engine can drop from a slot, and go on without a checkpoint. Speculative decoding depends on that.
type Rollback int

// The kinds of rollback.
const (
	// RollsBackRecent is for attention. A sliding window can go back for as long as its cache has not overwritten the older tokens.
	RollsBackRecent Rollback = iota
	// RollsBackDrafts is for a recurrent state of which the engine keeps a copy for each draft of the latest Compute.
	RollsBackDrafts
	NeverRollsBack
)

// Filler is an engine that can fake a long context, so that calibration can time it there without computing a long prompt.
type Filler interface {
	// Fill replaces slot 0 with meaningless KV for length tokens. It may fail with errors.ErrUnsupported.
	Fill(length int) error
}

// Preparer is an engine that can use idle time to make later calls faster.
type Preparer interface {
	// Prepare does at most a few milliseconds of such work. It returns false if there was none left to do.
	Prepare() bool
}

// Pauser is an engine that can let another engine use its device in the middle of a call.
type Pauser interface {
	Engine
	// OnPause has Compute call pause between the model's layers, on the goroutine that called Compute.
	// pause may use other engines, but not this one.
	OnPause(pause func())
}

// Span is one sequence's part of a batch: a prefill chunk, or a decode step's token and its drafts.
type Span struct {
	Slot int
	// Start is the position of the first token. It must equal the number of tokens that the slot holds.
	Start  int
	Tokens []int32
	// Logits asks for the logits of the last token.
	Logits bool
	// Drafts is how many of the last tokens are drafts of speculative decoding. The span's logits then have a row for each
	// of its last Drafts+1 tokens, and each row is as long as the vocabulary.
	Drafts int
}

// IsStep reports whether the span is part of a decode step, and not of a prefill chunk. A prompt's last chunk asks for logits too.
func (s Span) IsStep() bool { return s.Logits && len(s.Tokens) == s.Drafts+1 }

// Info describes a loaded, warm engine.
type Info struct {
	// Name is "llamacpp" or "sim".
	Name string
	// Placement says which devices hold the model, for people to read.
	Placement string
	OnGPU     bool
	// GPUs are the PCI bus ids of the devices in use. An id is empty if the engine does not know it.
	GPUs        []string
	Fingerprint *batonv1.Fingerprint
	Capacity    *batonv1.Capacity
	Rollback    Rollback
	// BlockBytes is an upper bound on the exported size of each kvtransfer.BlockTokens tokens.
	BlockBytes     int
	CheckpointSize kvtransfer.CheckpointSize
	// ChunkTile is the tile size of the attention kernel, or 0 if it has none. After a long context, a prefill chunk costs
	// as much as if its length were rounded up to a multiple of this.
	ChunkTile int
	// Pauses is at how many places, at most, a Pauser's Compute pauses.
	Pauses int
	// MaxDrafts is the most draft tokens that a step can check while giving the same logits as single steps. 0 means no limit.
	MaxDrafts int
	// KVTypeReason says why the engine chose its KV type. It is empty if the configuration named the type.
	KVTypeReason string
	// AttendsWholeCache is set if attention runs over the whole KV cache and masks out the other sequences, so that each
	// sequence of a step pays for the others' contexts too.
	AttendsWholeCache bool
	// Warnings say where the engine runs differently than it was asked to, or more slowly than it could.
	Warnings []string
	// Simulated is set if the engine's times come from a profile instead of a model.
	Simulated bool
	// RandomWeights is set if the model was never trained: its times are real, but its text means nothing.
	RandomWeights bool
	// SamplingDefaults are the sampling parameters that the model recommends, or nil.
	SamplingDefaults *batonv1.Parameters
}

// CheckLength returns an error if a sequence of that many tokens is empty or does not fit in a context of contextTokens.
func CheckLength(contextTokens, tokens int) error {
	if tokens <= 0 {
		return errors.New("the prompt has no tokens")
	}
	if tokens > contextTokens {
		return fmt.Errorf("the prompt has %d tokens, but the context holds %d", tokens, contextTokens)
	}
	return nil
}

// CheckTokens is CheckLength for e's context, and also returns an error if a token id is outside e's vocabulary.
func CheckTokens(e Engine, tokens []int32) error {
	if err := CheckLength(int(e.Info().Capacity.GetContextTokens()), len(tokens)); err != nil {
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
