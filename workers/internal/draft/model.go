package draft

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/policy/sched"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/internal/meter"
)

// maxLag is how many tokens the draft model may be behind a sequence and still draft for it. Those tokens go into its first call.
const maxLag = 4

// Model is a draft model: a small engine that follows each sequence in the same slot as the target model.
type Model struct {
	engine     *meter.Engine
	capacity   *batonv1.Capacity
	vocabulary int
	// lengths counts the tokens in each slot, and reserved is the KV space that is set aside for it.
	lengths, reserved []int
}

// NewModel fails if the small engine cannot draft for the large one.
func NewModel(small *meter.Engine, large engine.Engine) (*Model, error) {
	if large.Info().Rollback == engine.NeverRollsBack {
		return nil, errors.New("llama.cpp cannot take a wrong guess back out of the model's state, or lacks the memory to; leave it out")
	}
	// The draft model makes a call for each draft, so it has to go back over several calls.
	if small.Info().Rollback != engine.RollsBackRecent {
		return nil, errors.New("a recurrent or hybrid model cannot take back its wrong guesses; use one with only attention")
	}
	size := min(small.Vocabulary().Size(), large.Vocabulary().Size())
	for token := range int32(size) {
		if !bytes.Equal(small.Vocabulary().Piece(token), large.Vocabulary().Piece(token)) {
			return nil, fmt.Errorf("the two vocabularies differ at token %d; use a smaller model of the same family", token)
		}
	}
	slots := large.Info().Capacity.GetSlots()
	return &Model{
		engine: small, capacity: small.Info().Capacity, vocabulary: size, lengths: make([]int, slots), reserved: make([]int, slots),
	}, nil
}

// Costs returns the draft model's own cost model.
func (m *Model) Costs() *batonv1.Costs { return m.engine.Costs() }

// Reserve sets aside KV space for a slot. If there is too little, it clears the slot and returns false.
func (m *Model) Reserve(slot, tokens int) bool {
	if m.reserved[slot] == tokens {
		return true
	}
	free := int(m.capacity.GetKvTokens()) + m.reserved[slot]
	for _, reserved := range m.reserved {
		free -= reserved
	}
	if slot >= int(m.capacity.GetSlots()) || tokens > min(free, int(m.capacity.GetContextTokens())) {
		m.Clear(slot)
		return false
	}
	m.reserved[slot] = tokens
	return true
}

// Clear forgets a slot.
func (m *Model) Clear(slot int) {
	if m.reserved[slot] > 0 {
		m.engine.Clear(slot)
	}
	m.lengths[slot] = 0
	m.reserved[slot] = 0
}

// IsBehind reports whether a slot must catch up with a sequence of so many tokens before it can draft.
func (m *Model) IsBehind(slot, tokens int) bool { return tokens-m.lengths[slot] > maxLag }

// CatchUpTime predicts how long catching up takes.
func (m *Model) CatchUpTime(slot, tokens int) float64 {
	return cost.PrefillTime(m.Costs(), m.lengths[slot], tokens, int(m.capacity.GetBatchTokens()))
}

// CatchUp computes as much of a sequence as fits between two steps within an ITL objective.
func (m *Model) CatchUp(ctx context.Context, slot int, tokens []int32, step, itl float64) error {
	start := m.lengths[slot]
	limit := sched.ChunkWithinITL(m.Costs(), start, int(m.capacity.GetBatchTokens()), sched.Gap{Step: step, ITL: itl})
	end := min(len(tokens)-1, start+limit)
	_, err := m.engine.Compute(ctx, []engine.Span{{Slot: slot, Start: start, Tokens: tokens[start:end]}})
	m.lengths[slot] = end
	return err
}

// Request asks for Count draft tokens after Tokens, in a slot that is not behind.
type Request struct {
	Slot, Count int
	Tokens      []int32
	// Drafts is filled in by Draft.
	Drafts []int32
}

// Draft gives each request the draft model's greedy continuation, for as many requests as its batch has room for.
// After an error, the requests' slots must be cleared.
func (m *Model) Draft(ctx context.Context, requests []*Request) error {
	requests = slices.Clone(requests[:min(len(requests), int(m.capacity.GetBatchTokens())/maxLag)])
	for len(requests) > 0 {
		spans := make([]engine.Span, len(requests))
		for i, r := range requests {
			spans[i] = engine.Span{Slot: r.Slot, Start: m.lengths[r.Slot], Logits: true}
			if len(r.Drafts) == 0 {
				spans[i].Tokens = r.Tokens[spans[i].Start:]
			} else {
				spans[i].Tokens = r.Drafts[len(r.Drafts)-1:]
			}
		}
		logits, err := m.engine.Compute(ctx, spans)
		if err != nil {
			return err
		}
		for i, r := range requests {
			m.lengths[r.Slot] += len(spans[i].Tokens)
			r.Drafts = append(r.Drafts, argmax(logits[i][:m.vocabulary]))
		}
		requests = slices.DeleteFunc(requests, func(r *Request) bool { return len(r.Drafts) >= r.Count })
	}
	return nil
}

func argmax(logits []float32) (best int32) {
	for token, logit := range logits {
		if logit > logits[best] {
			best = int32(token)
		}
	}
	return best
}

// Truncate drops what a slot holds beyond its first so many tokens.
func (m *Model) Truncate(slot, tokens int) error {
	if m.lengths[slot] <= tokens {
		return nil
	}
	m.lengths[slot] = tokens
	err := m.engine.Truncate(slot, tokens)
	if m.engine.NeedsCheckpoint(slot) {
		// The sliding window no longer reaches back so far. The slot starts again, and catches up.
		m.Clear(slot)
	}
	return err
}
