package llamacpp

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/hybridgroup/yzma/pkg/llama"

	"github.com/baton/baton/workers/engine"
)

// stateLayout says how a sequence's state is divided between blocks and a checkpoint.
type stateLayout int

const (
	// blocksOnly is for a model whose layers all have full attention. A block is llama.cpp's state of a range of positions.
	blocksOnly stateLayout = iota
	// blocksAndCheckpoint has the full-attention layers in blocks, and llama.cpp's partial state as the checkpoint. That is the
	// sliding window and the recurrent state. A block is a state in which that part is empty.
	blocksAndCheckpoint
	// wholeCheckpoint has llama.cpp's full state as the checkpoint, and nothing in the blocks. It works for any model.
	wholeCheckpoint
)

// These are the values of llama_state_seq_flags. After its header, a partial state is the last part of the full one.
const (
	fullState    = 0
	partialState = 1
)

// slots is a context's KV cache, as numbered sequences. It has the methods of engine.Engine that copy KV or drop it.
type slots struct {
	context llama.Context
	// memory is llama.cpp's handle for the context's KV cache.
	memory llama.Memory
	traits modelTraits
	layout stateLayout
	// contextTokens is the length of the longest sequence.
	contextTokens int

	// lengths has the number of tokens in each slot, and lacksCheckpoint says which slots have only their blocks.
	lengths         []int
	lacksCheckpoint []bool
	// scratch is one more sequence, which is empty between calls. Exported and imported ranges pass through it, and padding
	// tokens belong to it.
	scratch llama.SeqId
	// emptyPartial is the partial state of an empty sequence. It is only a header if the model has nothing but full attention.
	emptyPartial []byte
	buffers      exportBuffers
	// untrimmed is reused for the state of each range that still has its sliding window's cells.
	untrimmed []byte
}

func newSlots(context llama.Context, memory llama.Memory, a allocation, traits modelTraits) *slots {
	return &slots{
		context: context, memory: memory, traits: traits, contextTokens: a.cells,
		lengths: make([]int, a.slots), lacksCheckpoint: make([]bool, a.slots), scratch: llama.SeqId(a.slots),
	}
}

// chooseLayout sets the layout that moves the least, as far as the model shows before any KV has been moved.
func (s *slots) chooseLayout() (err error) {
	s.emptyPartial, err = s.save(s.scratch, partialState, nil)
	switch {
	case s.traits.noRanges:
		s.layout = wholeCheckpoint
	case len(s.emptyPartial) > stateHeaderBytes:
		s.layout = blocksAndCheckpoint
	default:
		s.layout = blocksOnly
	}
	return err
}

func (s *slots) checkSlot(slot int) error {
	if slot < 0 || slot >= len(s.lengths) {
		return fmt.Errorf("there is no slot %d", slot)
	}
	return nil
}

// checkAppend returns an error unless the positions from start to end directly follow a slot's tokens. llama.cpp would
// silently accept a gap or an overlap.
func (s *slots) checkAppend(slot, start, end int) error {
	if err := s.checkSlot(slot); err != nil {
		return err
	}
	switch {
	case start != s.lengths[slot] || end <= start:
		return fmt.Errorf("positions %d to %d do not continue a sequence of %d tokens", start, end, s.lengths[slot])
	case end > s.contextTokens:
		return fmt.Errorf("position %d is past the context of %d tokens", end, s.contextTokens)
	}
	return nil
}

// NeedsCheckpoint implements engine.Engine.
func (s *slots) NeedsCheckpoint(slot int) bool { return s.lacksCheckpoint[slot] }

// Truncate implements engine.Engine.
func (s *slots) Truncate(slot, length int) error {
	if err := s.checkSlot(slot); err != nil {
		return err
	}
	switch {
	case length < 0 || length > s.lengths[slot]:
		return fmt.Errorf("a sequence of %d tokens cannot be cut to %d", s.lengths[slot], length)
	case length == s.lengths[slot]:
		return nil
	case length == 0:
		s.Clear(slot)
		return nil
	}
	s.lengths[slot] = length
	if s.layout == wholeCheckpoint {
		s.lacksCheckpoint[slot] = true
		return nil
	}

	sequence := llama.SeqId(slot)
	removed := s.removeFrom(sequence, length)
	if !removed && s.traits.recurrent {
		// The recurrent state cannot go back so far. Without it, the other layers can.
		s.lacksCheckpoint[slot] = true
		removed = s.restore(sequence, partialState, s.emptyPartial) == nil && s.removeFrom(sequence, length)
	}
	if !removed {
		return fmt.Errorf("llama.cpp cannot drop the positions from %d on%s; clear the slot", length, engineLog.take())
	}
	if s.traits.window > 0 && !s.holdsWindow(sequence, length) {
		s.lacksCheckpoint[slot] = true
	}
	return nil
}

func (s *slots) removeFrom(sequence llama.SeqId, position int) bool {
	removed, _ := llama.MemorySeqRm(s.memory, sequence, llama.Pos(position), -1)
	return removed
}

// holdsWindow reports whether a sequence is known to have all cells of the sliding window that the token at a position attends to.
// llama.cpp overwrites the cells that have left the window, and says nothing when a sequence goes back to them.
func (s *slots) holdsWindow(sequence llama.SeqId, position int) bool {
	first, _ := llama.MemorySeqPosMin(s.memory, sequence)
	return first >= 0 && int(first) <= max(0, position-s.traits.window+1)
}

// Clear implements engine.Engine.
func (s *slots) Clear(slot int) {
	s.lengths[slot] = 0
	s.lacksCheckpoint[slot] = false
	s.removeSequence(llama.SeqId(slot))
}

// removeSequence frees all of a sequence's cells. That cannot fail; only removing part of a sequence can.
func (s *slots) removeSequence(sequence llama.SeqId) {
	_, _ = llama.MemorySeqRm(s.memory, sequence, -1, -1)
}

// Export implements engine.Engine.
func (s *slots) Export(slot, start, end int) ([]byte, error) {
	if s.checkSlot(slot) != nil || start < 0 || end <= start || end > s.lengths[slot] {
		return nil, fmt.Errorf("slot %d does not hold positions %d to %d", slot, start, end)
	}
	if s.layout == wholeCheckpoint {
		return rangeLabel(start, end), nil
	}
	// llama.cpp serializes only whole sequences, so the range is first given to the scratch sequence. In a unified cache the
	// two then share the cells, and nothing is copied.
	_ = llama.MemorySeqCp(s.memory, llama.SeqId(slot), s.scratch, llama.Pos(start), llama.Pos(end))
	defer s.removeSequence(s.scratch)
	if s.layout == blocksOnly {
		return s.save(s.scratch, fullState, nil)
	}
	return s.saveWithoutPartialState(rangeLabel(start, end))
}

// saveWithoutPartialState serializes the scratch sequence after a label, as if its partial state were empty.
func (s *slots) saveWithoutPartialState(label []byte) ([]byte, error) {
	// This takes the recurrent state from the scratch sequence, which would otherwise be copied with each block.
	if err := s.restore(s.scratch, partialState, s.emptyPartial); err != nil {
		return nil, err
	}
	partialBytes := s.size(s.scratch, partialState)
	if partialBytes == len(s.emptyPartial) {
		return s.save(s.scratch, fullState, label)
	}

	// A sliding window's cells cannot be taken from it, so they are cut off afterwards.
	fullBytes := s.size(s.scratch, fullState)
	s.untrimmed = slices.Grow(s.untrimmed[:0], fullBytes)[:fullBytes]
	if err := s.read(s.scratch, fullState, s.untrimmed); err != nil {
		return nil, err
	}
	kept := s.untrimmed[:max(stateHeaderBytes, fullBytes-partialBytes+stateHeaderBytes)]
	empty := s.emptyPartial[stateHeaderBytes:]
	block := s.buffers.take(len(label) + len(kept) + len(empty))[:0]
	return append(append(append(block, label...), kept...), empty...), nil
}

// Import implements engine.Engine.
func (s *slots) Import(slot, start, end int, state []byte) (err error) {
	if err := s.checkAppend(slot, start, end); err != nil {
		return err
	}
	if s.layout != blocksOnly {
		state, err = cutLabel(state, start, end)
		if err != nil {
			return err
		}
	}
	if s.layout != wholeCheckpoint {
		if err := s.appendRange(llama.SeqId(slot), start, end, state); err != nil {
			return err
		}
	}
	s.lengths[slot] = end
	s.lacksCheckpoint[slot] = s.layout != blocksOnly
	return nil
}

// appendRange adds a block's cells to a sequence. Restoring replaces a whole sequence, so they pass through the scratch sequence.
func (s *slots) appendRange(sequence llama.SeqId, start, end int, state []byte) error {
	defer s.removeSequence(s.scratch)
	if err := s.restore(s.scratch, fullState, state); err != nil {
		return err
	}
	first, _ := llama.MemorySeqPosMin(s.memory, s.scratch)
	last, _ := llama.MemorySeqPosMax(s.memory, s.scratch)
	// In the other layouts llama.cpp reports the positions of the empty partial state, and the label has been checked instead.
	if s.layout == blocksOnly && (int(first) != start || int(last) != end-1) {
		return fmt.Errorf("the KV holds positions %d to %d, not %d to %d", first, last+1, start, end)
	}
	_ = llama.MemorySeqCp(s.memory, s.scratch, sequence, -1, -1)
	return nil
}

// checkpointPart returns the part of llama.cpp's state that a checkpoint has.
func (s *slots) checkpointPart() uint32 {
	if s.layout == wholeCheckpoint {
		return fullState
	}
	return partialState
}

func (s *slots) checkCheckpoints(slot int) error {
	if s.layout == blocksOnly {
		return engine.ErrNoCheckpoints
	}
	return s.checkSlot(slot)
}

// ExportCheckpoint implements engine.Engine.
func (s *slots) ExportCheckpoint(slot int) ([]byte, error) {
	if err := s.checkCheckpoints(slot); err != nil {
		return nil, err
	}
	position := s.lengths[slot]
	if position == 0 || s.lacksCheckpoint[slot] {
		return nil, fmt.Errorf("slot %d has no checkpoint at position %d", slot, position)
	}
	return s.save(llama.SeqId(slot), s.checkpointPart(), rangeLabel(position, position))
}

// ImportCheckpoint implements engine.Engine.
func (s *slots) ImportCheckpoint(slot, position int, state []byte) error {
	state, labelErr := cutLabel(state, position, position)
	if err := cmp.Or(s.checkCheckpoints(slot), labelErr); err != nil {
		return err
	}
	if position != s.lengths[slot] {
		return fmt.Errorf("the checkpoint at position %d does not complete a sequence of %d tokens", position, s.lengths[slot])
	}
	s.lacksCheckpoint[slot] = true
	sequence := llama.SeqId(slot)
	if err := s.restore(sequence, s.checkpointPart(), state); err != nil {
		return err
	}
	if last, _ := llama.MemorySeqPosMax(s.memory, sequence); int(last) != position-1 {
		return fmt.Errorf("the checkpoint leaves the sequence at position %d, not %d", last+1, position)
	}
	s.lacksCheckpoint[slot] = false
	return nil
}

func (s *slots) size(sequence llama.SeqId, part uint32) int {
	return int(llama.StateSeqGetSizeExt(s.context, sequence, part))
}

// save serializes a part of a sequence after a label, which may be empty.
func (s *slots) save(sequence llama.SeqId, part uint32, label []byte) ([]byte, error) {
	state := s.buffers.take(len(label) + s.size(sequence, part))
	copy(state, label)
	return state, s.read(sequence, part, state[len(label):])
}

// read fills a buffer that has exactly the size of that part of the sequence.
func (s *slots) read(sequence llama.SeqId, part uint32, into []byte) error {
	if len(into) == 0 || llama.StateSeqGetDataExt(s.context, into, sequence, part) != uint64(len(into)) {
		return fmt.Errorf("llama.cpp cannot export KV%s", engineLog.take())
	}
	return nil
}

// restore replaces a part of a sequence.
func (s *slots) restore(sequence llama.SeqId, part uint32, state []byte) error {
	if len(state) == 0 || llama.StateSeqSetDataExt(s.context, state, sequence, part) != uint64(len(state)) {
		return fmt.Errorf("llama.cpp refused the KV%s", engineLog.take())
	}
	return nil
}
