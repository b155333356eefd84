package meter

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/workers/engine"
)

const (
	blockTokens = kvtransfer.BlockTokens
	// calibrationDrafts is how many draft tokens go into the steps that measure what a draft costs.
	calibrationDrafts = 2
	// longContext is always measured, even on an engine that is too slow to compute that many tokens within the budget.
	longContext = 2048
)

// Calibrate teaches an engine's cost model by timing calls of several shapes, at contexts that
// double for about as long as budget. Decode steps are timed only if decode is set.
func Calibrate(ctx context.Context, e *Engine, budget time.Duration, decode bool) error {
	c := &calibration{engine: e, ctx: ctx, info: e.Info(), decode: decode}
	c.run(budget)
	e.counters = newCounters()
	e.Clear(0)
	if c.err != nil {
		return fmt.Errorf("measure the engine's speed: %w", c.err)
	}
	return nil
}

// calibration grows a made-up sequence in slot 0. After an error, its methods do nothing.
type calibration struct {
	engine *Engine
	ctx    context.Context
	info   engine.Info
	decode bool
	// length counts the tokens in slot 0.
	length int
	err    error
}

func (c *calibration) run(budget time.Duration) {
	deadline := time.Now().Add(budget)
	contextTokens := int(c.info.Capacity.GetContextTokens())
	batch := int(c.info.Capacity.GetBatchTokens())
	if c.decode {
		c.wideSteps(time.Now().Add(budget / 8))
	}
	c.chunk(blockTokens)
	c.exportAndImport()
	c.steps()

	filler, canFill := c.engine.Engine.(engine.Filler)
	tooSlow := cost.PrefillTime(c.engine.Costs(), 0, longContext, batch) > budget.Seconds()
	if canFill && tooSlow && contextTokens >= longContext+2*blockTokens {
		c.skipToLongContext(filler)
	}
	for c.err == nil {
		target := min(2*c.length+blockTokens, contextTokens-2*blockTokens)
		outOfTime := cost.PrefillTime(c.engine.Costs(), c.length, target, batch) > time.Until(deadline).Seconds()
		if target <= c.length || outOfTime && c.length > 2*blockTokens {
			return
		}
		for c.err == nil && c.length < target {
			c.chunk(min(batch, target-c.length))
		}
		// A short chunk after long ones separates the cost of the context from the cost of a call.
		c.chunk(blockTokens)
		c.steps()
	}
}

// skipToLongContext times a chunk and some steps after meaningless KV, which takes no time to make.
func (c *calibration) skipToLongContext(filler engine.Filler) {
	c.chunk(2 * blockTokens)
	if c.err != nil {
		return
	}
	err := filler.Fill(longContext)
	if errors.Is(err, errors.ErrUnsupported) {
		return
	}
	c.err = err
	c.length = longContext
	c.chunk(max(blockTokens/2, c.info.ChunkTile))
	c.steps()
}

func (c *calibration) tokens(count int) []int32 {
	tokens := make([]int32, count)
	for i := range tokens {
		// The tokens differ, so that a mixture of experts uses many of its experts.
		tokens[i] = int32((c.length + i) * 7919 % c.engine.Vocabulary().Size())
	}
	return tokens
}

// compute continues slot 0 with a span, if the context has room for it.
func (c *calibration) compute(span engine.Span) {
	span.Start = c.length
	if c.err == nil && c.length+len(span.Tokens) <= int(c.info.Capacity.GetContextTokens()) {
		_, c.err = c.engine.Compute(c.ctx, []engine.Span{span})
		c.length += len(span.Tokens)
	}
}

func (c *calibration) chunk(count int) { c.compute(engine.Span{Tokens: c.tokens(count)}) }

func (c *calibration) steps() {
	if !c.decode {
		return
	}
	for range 2 {
		c.compute(engine.Span{Tokens: c.tokens(1), Logits: true})
	}
	if c.info.Rollback != engine.NeverRollsBack {
		c.compute(engine.Span{Tokens: c.tokens(1 + calibrationDrafts), Logits: true, Drafts: calibrationDrafts})
	}
	if c.info.AttendsWholeCache {
		c.stepWithNewSequences()
	}
}

// stepWithNewSequences measures what empty sequences pay for attending over the context of slot 0.
func (c *calibration) stepWithNewSequences() {
	const widest = 8
	width := min(widest, int(c.info.Capacity.GetSlots()), int(c.info.Capacity.GetContextTokens())-c.length)
	if c.err != nil || width < 2 {
		return
	}
	spans := c.firstTokens(width)
	spans[0].Start = c.length
	_, c.err = c.engine.Compute(c.ctx, spans)
	c.length++
	for slot := 1; slot < width; slot++ {
		c.engine.Clear(slot)
	}
}

// firstTokens returns a step that begins a sequence in each of so many slots.
func (c *calibration) firstTokens(width int) []engine.Span {
	spans := make([]engine.Span, width)
	for slot, token := range c.tokens(width) {
		spans[slot] = engine.Span{Slot: slot, Tokens: []int32{token}, Logits: true}
	}
	return spans
}

// wideSteps times steps of ever more sequences, each one token long.
func (c *calibration) wideSteps(deadline time.Time) {
	widest := int(min(c.info.Capacity.GetSlots(), c.info.Capacity.GetKvTokens()))
	for width := 1; c.err == nil && width < widest && (width == 1 || time.Now().Before(deadline)); {
		width = min(4*width, widest)
		_, c.err = c.engine.Compute(c.ctx, c.firstTokens(width))
		for slot := range width {
			c.engine.Clear(slot)
		}
	}
}

// exportAndImport learns the best of a few tries. If the first estimate were too high, the worker would skip its
// exports and routers would avoid its imports, so nothing would ever correct the estimate.
func (c *calibration) exportAndImport() {
	const tries = 5
	if c.err != nil || c.length == 0 {
		return
	}
	bestExport, bestImport, bestCheckpoint := time.Hour, time.Hour, time.Hour
	// timed makes a call unless an earlier one has failed, and keeps its time if that is the best so far.
	timed := func(best *time.Duration, call func() error) {
		if c.err == nil {
			started := time.Now()
			c.err = call()
			*best = min(*best, time.Since(started))
		}
	}
	untimed := c.engine.Engine
	hasCheckpoints := c.info.Fingerprint.GetCheckpoints()
	for range tries {
		var block, checkpoint []byte
		timed(&bestExport, func() (err error) {
			block, err = untimed.Export(0, 0, c.length)
			return err
		})
		if hasCheckpoints {
			timed(&bestCheckpoint, func() (err error) {
				checkpoint, err = untimed.ExportCheckpoint(0)
				return err
			})
		}
		untimed.Clear(0)
		timed(&bestImport, func() error { return untimed.Import(0, 0, c.length, block) })
		if hasCheckpoints {
			timed(&bestCheckpoint, func() error { return untimed.ImportCheckpoint(0, c.length, checkpoint) })
		}
	}
	c.engine.Learn(func(l *cost.Learner) {
		l.Export(c.length, bestExport)
		l.Import(time.Now(), c.length, bestImport)
		if hasCheckpoints {
			l.CheckpointCopy(bestCheckpoint)
		}
	})
}
