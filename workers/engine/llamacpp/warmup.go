package llamacpp

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"unicode"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/workers/engine"
)

// stateSample is the exported state of one block's tokens. checkpoint is nil if the layout has none.
type stateSample struct{ block, checkpoint []byte }

func (s stateSample) checkpointSize(of *slots) kvtransfer.CheckpointSize {
	size := kvtransfer.CheckpointSize{Bytes: len(s.checkpoint), GrowsFor: max(kvtransfer.BlockTokens, of.traits.window)}
	// Only a recurrent state is known to have a fixed size.
	if of.layout == wholeCheckpoint || of.traits.window == 0 && !of.traits.recurrent {
		size.GrowsFor = of.contextTokens
	}
	return size
}

var errNoRanges = errors.New("llama.cpp cannot copy a range of this architecture's cache")

// warmUp takes a request's whole path: prefill, export, import and a decode step. That pages the weights in, builds the
// kernels, and settles the engine's layout. If that is wholeCheckpoint, wholeBecause says why.
func warmUp(ctx context.Context, e *Engine) (sample stateSample, wholeBecause, err error) {
	if err := e.chooseLayout(); err != nil {
		return sample, nil, err
	}
	return settleLayout(ctx, e)
}

// settleLayout keeps the engine's layout if it passes a round trip, and otherwise falls back to wholeCheckpoint.
func settleLayout(ctx context.Context, e *Engine) (sample stateSample, wholeBecause, err error) {
	wholeBecause = errNoRanges
	if e.layout != wholeCheckpoint {
		sample, wholeBecause = roundTrip(ctx, e)
		if wholeBecause == nil || ctx.Err() != nil {
			return sample, nil, ctx.Err()
		}
	}
	e.layout = wholeCheckpoint
	sample, err = roundTrip(ctx, e)
	return sample, wholeBecause, err
}

// roundTrip returns an error unless a sequence that is put together from two blocks and any checkpoint gives the logits that it
// gave before. An import that lacks part of the state succeeds, so only the logits show that.
func roundTrip(ctx context.Context, e *Engine) (sample stateSample, err error) {
	tokens := warmUpTokens(e)
	count := len(tokens)
	defer e.Clear(0)
	step := func() ([]float32, error) {
		logits, err := e.Compute(ctx, []engine.Span{{Start: count, Tokens: tokens[:1], Logits: true}})
		if err != nil {
			return nil, err
		}
		return slices.Clone(logits[0]), nil
	}

	if _, err := e.Compute(ctx, []engine.Span{{Tokens: tokens}}); err != nil {
		return sample, err
	}
	var exportErrs [4]error
	var firstHalf, secondHalf []byte
	sample.block, exportErrs[0] = e.Export(0, 0, count)
	firstHalf, exportErrs[1] = e.Export(0, 0, count/2)
	secondHalf, exportErrs[2] = e.Export(0, count/2, count)
	if e.layout != blocksOnly {
		sample.checkpoint, exportErrs[3] = e.ExportCheckpoint(0)
	}
	if err := errors.Join(exportErrs[:]...); err != nil {
		return sample, err
	}
	want, err := step()
	if err != nil {
		return sample, err
	}

	e.Clear(0)
	err = e.Import(0, 0, count/2, firstHalf)
	if err == nil {
		err = e.Import(0, count/2, count, secondHalf)
	}
	if err == nil && sample.checkpoint != nil {
		err = e.ImportCheckpoint(0, count, sample.checkpoint)
	}
	if err != nil {
		return sample, err
	}
	got, err := step()
	if err != nil {
		return sample, err
	}
	return sample, compareLogits(got, want)
}

// warmUpTokens returns one block's tokens. llama.cpp aborts on a byte that a SentencePiece vocabulary lacks. Their
// characters cover the bytes that UTF-8 uses, so such a model fails at startup instead of in a request.
func warmUpTokens(e *Engine) []int32 {
	var characters []rune
	for r := rune(0); r <= unicode.MaxRune; r += max(1, r/64) {
		characters = append(characters, r)
	}
	return e.model.vocabulary.repeatText(string(characters), min(kvtransfer.BlockTokens, e.contextTokens-1))
}

// compareLogits returns an error if two rows differ by more than a device's rounding can explain, measured against the logits' spread.
func compareLogits(got, want []float32) error {
	const tolerance = 0.05
	var sum, squares, squaredErrors float64
	for i, logit := range want {
		// A model may rule tokens out with infinite logits.
		if got[i] == logit && math.IsInf(float64(logit), 0) {
			continue
		}
		sum += float64(logit)
		squares += float64(logit) * float64(logit)
		squaredErrors += float64(got[i]-logit) * float64(got[i]-logit)
	}
	deviation := math.Sqrt(squaredErrors / (squares - sum*sum/float64(len(want))))
	if squaredErrors == 0 || deviation <= tolerance {
		return nil
	}
	return fmt.Errorf("after an export and an import, the logits are off by %.2g of their spread", deviation)
}
