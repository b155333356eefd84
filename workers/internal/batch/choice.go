package batch

import (
	"cmp"
	"fmt"
	"math"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/retry"
	"github.com/baton/baton/services/policy/sched"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/internal/sampling"
)

// choice is one completion of a decode request. It can step once all its tokens but the last have KV, wherever that came from.
type choice struct {
	sequence
	request *request
	index   int32
	// tokens are the prompt and then the output.
	tokens    []int32
	sampler   *sampling.Sampler
	handOffs  retry.HandOffs
	drafting  drafting
	migration migration
	// promptSaved is set once the store has had all of the prompt's blocks, including its partial last one.
	promptSaved bool
}

// migration is how far a choice has got in a live migration, whose messages worker.proto lists.
type migration struct {
	// begun and answered are the latest SaveKV messages that the source has begun to save for, and has answered.
	begun, answered *batonv1.SaveKV
	// ready is set once the target has sent Ready.
	ready bool
}

// choicesOf returns the choices among the sequences of an action.
func choicesOf(all []work) []*choice {
	choices := make([]*choice, 0, len(all))
	for _, work := range all {
		if c, ok := work.Owner.kind.(*choice); ok {
			choices = append(choices, c)
		}
	}
	return choices
}

// replay takes in the output of a worker that had the choice before.
func (c *choice) replay(output []int32) error {
	if err := engine.CheckTokens(c.request.worker.engine, c.tokens); err != nil {
		return err
	}
	if err := c.sampler.Replay(output); err != nil {
		return fmt.Errorf("answer %d cannot be resumed: %w", c.index, err)
	}
	c.generated += len(output)
	c.promptSaved = true
	return nil
}

func (c *choice) admitted() {
	switch c.awaits {
	case sched.HandOff:
		c.startHandOff()
	case sched.SiblingKV:
	default:
		c.preparePrefill()
	}
}

// startHandOff sends the gateway the Reserved message, at which it dispatches a prefill job.
// It then starts the goroutine that waits for that job's lease and pulls its blocks.
func (c *choice) startHandOff() {
	leaseReply := c.request.session.SendReserved()
	c.kv.StartHandOff(leaseReply)
}

func (c *choice) load(bytes *int) {
	switch c.awaits {
	case sched.HandOff:
		c.loadHandOff(bytes)
	case sched.TakeOver:
		c.standBy(bytes)
	default:
		if c.request.promptShared {
			c.preparePrefill()
		}
	}
}

// loadHandOff imports the blocks that have come from the prefill worker. If the hand-off
// ends before all are there, the rest comes from another hand-off or from local prefill.
func (c *choice) loadHandOff(bytes *int) {
	outcome := c.kv.Load(bytes)
	if !outcome.Ended {
		return
	}
	c.awaits = sched.Nothing
	if c.kv.IsComplete() {
		// The hand-off has succeeded. The choice has KV for all its tokens but the last, so the scheduler puts it into the next step.
		return
	}
	end := retry.NoPrefillWorker
	if outcome.PullErr != nil {
		end = retry.PullFailed
	} else if outcome.ImportErr != nil {
		end = retry.UnusableKV
	}
	if c.handOffs.Ended(end) {
		c.request.session.SendReleased(outcome.PullErr)
		c.awaits = sched.HandOff
		c.startHandOff()
		return
	}
	c.request.session.SendReleased(nil)
	c.request.handOffErr = cmp.Or(outcome.PullErr, outcome.ImportErr)
}

func (c *choice) preempted() {
	r := c.request
	r.preemptions++
	r.reportDue = true
	switch c.awaits {
	case sched.CachedBlocks:
		c.endPrefetch()
	case sched.HandOff:
		r.session.SendReleased(nil)
		if !c.handOffs.Ended(retry.Preempted) {
			c.awaits = sched.Nothing
			r.handOffErr = fmt.Errorf("other requests took its KV space during %d hand-offs", c.handOffs.Count())
		}
	default:
	}
}

// isAtFirstToken reports whether the choice's next step or chunk ends the prompt, and so gives every choice its first token.
func (c *choice) isAtFirstToken() bool { return c.generated == 0 && !c.request.session.Resumed() }

// emit adds a sampled token to the choice, and sends it to the gateway.
func (c *choice) emit(token *batonv1.Token) {
	r := c.request
	c.kv.Chain = c.kv.Chain.Extended(c.tokens)
	c.tokens = append(c.tokens, token.GetId())
	c.generated++
	if c.drafting.lookup != nil {
		c.drafting.lookup.Observe(c.tokens)
	}
	if c.generated == r.session.MaxTokens {
		token.FinishReason = cmp.Or(token.GetFinishReason(), batonv1.FinishReason_FINISH_REASON_LENGTH)
	}
	c.ended = token.GetFinishReason() != batonv1.FinishReason_FINISH_REASON_UNSPECIFIED
	// With GPU readings, every token carries the energy so far, because the gateway can end a choice at any token.
	if r.reportDue || r.worker.config.GPUs != nil {
		token.Report = r.report()
		r.reportDue = false
	}
	token.DeviceSeconds = float32(r.deviceSeconds + r.choices[0].kv.Stats.HandOff.DeviceSeconds)
	r.session.Emit(token)
}

// reusable returns how many of the choice's tokens have KV that a later request could use.
func (c *choice) reusable() int { return min(c.kv.Length, c.kv.Chain.Len()) }

// saveNewBlocks saves each block once it is full, and the partial last block of a finished choice.
// Blocks that do not fit into the time wait until after a later step.
func (c *choice) saveNewBlocks(secondsLeft *float64) {
	if !c.request.savesBlocks() || !c.savePrompt(secondsLeft) {
		return
	}
	end := c.reusable()
	if !c.finished() {
		end = c.kv.Chain.Boundary(end)
	}
	c.kv.Save(end, secondsLeft)
}

// savePrompt also saves the prompt's partial last block, for a request that repeats the prompt. It waits until
// the first token is out, and returns false if the time ran out.
func (c *choice) savePrompt(secondsLeft *float64) bool {
	if c.promptSaved || c.generated == 0 || c.kv.Length == 0 {
		return true
	}
	r := c.request
	if c == r.choices[0] && !c.kv.Save(r.promptTokens()-1, secondsLeft) {
		return false
	}
	c.promptSaved = true
	c.releaseRedundant()
	return true
}

// releaseRedundant follows the last use of blocks that another worker keeps, as the plan's Spare says.
// The output's blocks are not redundant.
func (c *choice) releaseRedundant() {
	r := c.request
	// With the prefix cache off (Transient), closing the references would delete blocks that the request may still need.
	// A request's other choices may have to import the prompt yet.
	if plan := r.session.Start.GetCache(); plan.GetSpare() && !plan.GetTransient() && len(r.choices) == 1 {
		c.kv.Refs.Close()
		c.kv.Refs = r.worker.config.Loader.Store.NewRefs(nil)
	}
}

// saveBeforeClearing keeps the choice's KV in the store: for the choice itself if it is preempted, or else for a chat's next turn.
func (c *choice) saveBeforeClearing() {
	if !c.finished() {
		c.kv.ForgetSaved()
		c.saveAll()
	} else if c.request.savesBlocks() {
		c.saveAll()
	}
}

// saveAll saves KV that the engine is about to lose. What the other streams cannot wait for is dropped, and counted.
func (c *choice) saveAll() {
	w := c.request.worker
	seconds := w.queue.ExportTime(func(s *sequence) bool { return s == &c.sequence })
	if !c.savePrompt(&seconds) || !c.kv.Save(c.reusable(), &seconds) {
		w.engine.SkippedExport(c.kv.Unsaved(c.reusable()))
		return
	}
	goesOn := !c.finished() || c.request.mayMove()
	servesNextTurn := !c.request.session.Start.GetCache().GetTransient() && c.kv.CheckpointPays()
	if goesOn || servesNextTurn {
		c.kv.SaveCheckpoint(&seconds)
	}
}

// saveForMigration is the source's part in a live migration. It answers each SaveKV once the blocks are in the store.
func (c *choice) saveForMigration(secondsLeft *float64) {
	session := c.request.session
	asked := session.SaveAsked()
	if asked == c.migration.answered || c.finished() {
		return
	}
	if asked.GetStop() {
		// The stream pauses from here on, and only its last block or two and any checkpoint are missing, so they wait for nothing.
		c.ended = true
		c.kv.Save(c.reusable(), new(math.Inf(1)))
		c.kv.SaveCheckpoint(new(math.Inf(1)))
		c.kv.Refs.Keep()
	} else {
		if asked != c.migration.begun {
			c.migration.begun = asked
			c.kv.ForgetSaved()
		}
		if !c.kv.Save(c.kv.Chain.Boundary(c.reusable()), secondsLeft) {
			return
		}
	}
	c.migration.answered = asked
	session.SendSaved()
}

// standBy is the target's part in a live migration, after its prefetch. It says that it is ready, and waits to take the stream over.
func (c *choice) standBy(bytes *int) {
	session := c.request.session
	if !c.migration.ready {
		c.kv.Restore(c.kv.Match(), bytes)
		if c.kv.Length < c.kv.Match() {
			return
		}
		c.migration.ready = true
		session.SendReady(c.kv.Length)
	}
	takeOver := session.TakeOver()
	if takeOver == nil {
		return
	}
	c.tokens = append(c.tokens, takeOver.GetTokens()...)
	err := c.replay(takeOver.GetTokens())
	if err == nil && c.generated >= session.MaxTokens {
		err = fmt.Errorf("the answer already has all its %d tokens", session.MaxTokens)
	}
	if err == nil {
		err = c.kv.Extend(c.tokens[:len(c.tokens)-1])
	}
	if err != nil {
		c.fail(fmt.Errorf("take the stream over: %w", err))
		return
	}
	c.standby = false
	c.releaseRedundant()
	c.preparePrefill()
}

// reportFailure ends the whole request, unless nobody waits for this choice any more.
func (c *choice) reportFailure(err error) {
	if c.ctx.Err() == nil {
		c.request.fail(err)
	}
}

func (c *choice) input() []int32      { return c.tokens }
func (c *choice) freed()              { c.request.choiceFreed() }
func (c *choice) shed(reason error)   { c.request.session.Shed(reason) }
func (c *choice) prefillName() string { return "local prefill" }
