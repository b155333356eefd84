package decode

import (
	"math"
	"slices"
	"time"

	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/policy/sched"
	"github.com/baton/baton/workers/internal/line"
)

// saver copies answers' KV from the engine into the block store, in the time that the streams' ITL objective leaves
// between two steps. A block that does not fit waits for a later gap, and is dropped if its answer leaves first.
type saver struct {
	line *line.Line[*sequence]
	// streams are those of the latest step, and spent is the seconds of the gap after it that are used up.
	streams []*sequence
	spent   float64
}

// room returns the seconds left for exports in this gap. The stream that is left out does not mind a pause.
func (sv *saver) room(leftOut func(*sequence) bool) float64 {
	waiting := slices.DeleteFunc(slices.Clone(sv.streams), func(s *sequence) bool { return s.Gone() || leftOut != nil && leftOut(s) })
	if len(waiting) == 0 {
		return math.Inf(1)
	}
	costs := sv.line.Engine.Costs()
	step, itl := pace(costs, waiting)
	return sched.ExportRoom(costs, step, itl) - sv.spent
}

// spend counts work that was done in this gap since a time.
func (sv *saver) spend(since time.Time) { sv.spent += time.Since(since).Seconds() }

// beginGap is called when a step has given its streams their tokens.
func (sv *saver) beginGap(streams []*sequence) { sv.streams, sv.spent = streams, 0 }

// saveNew saves what the sequences have added. Answers that have just ended come first, since their blocks cannot wait.
func (sv *saver) saveNew(seated []*sequence) {
	defer sv.spend(time.Now())
	room := sv.room(nil)
	for _, s := range seated {
		if s.Gone() {
			sv.saveFullBlocks(s, &room)
			sv.line.Save(s, s.exportable(), &room)
		}
	}
	for _, s := range seated {
		if !s.Gone() {
			sv.saveFullBlocks(s, &room)
		}
	}
}

// saveFullBlocks keeps each block as it fills, and the prompt's short last one for a request that repeats it.
func (sv *saver) saveFullBlocks(s *sequence, room *float64) {
	if s.Streaming() && !s.promptSaved && s.Cached > 0 {
		savesPrompt := !s.worker.info.WholeState && s == s.answers[0]
		if savesPrompt && !sv.line.Save(s, s.prompt-1, room) {
			return
		}
		s.promptSaved = true
		// No other worker has the answer's blocks.
		if s.spare {
			s.Hold.Close()
			s.Hold = sv.line.Store.NewHold(nil)
		}
	}
	sv.line.Save(s, s.chain.Boundary(s.exportable()), room)
}

// saveAll is for KV that the engine is about to lose.
func (sv *saver) saveAll(s *sequence) {
	defer sv.spend(time.Now())
	room := sv.room(func(other *sequence) bool { return other == s })
	if !sv.line.Save(s, s.exportable(), &room) {
		sv.line.Engine.SkippedExport(s.exportable() - s.Saved)
	}
}

// copyPrompt exports a prompt's KV for its later answers: through host memory, so that it outlasts the first answer and
// the others need no slot yet. If other requests cannot wait for that, they get their KV as a preempted answer does.
func (sv *saver) copyPrompt(first *sequence) (err error) {
	later := slices.DeleteFunc(slices.Clone(first.answers[1:]), (*sequence).Gone)
	if len(later) == 0 {
		return nil
	}
	defer sv.spend(time.Now())
	room := sv.room(func(other *sequence) bool { return other.request == first.request })
	if cost.ExportTime(sv.line.Engine.Costs(), first.prompt) <= room {
		later[0].copy.state, err = sv.line.Engine.Export(first.Slot, 0, first.prompt)
		return err
	}
	for _, s := range later {
		s.copy = nil
	}
	return nil
}
