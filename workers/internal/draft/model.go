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

// maxLag is how many tokens behind a sequence may be and still draft. They go into the first call.
const maxLag = 4

// Model is a small engine that follows sequences in the same slots as the large one.
type Model struct {
	engine     *meter.Engine
	capacity   *batonv1.Capacity
	vocabulary int
	// By slot: the tokens in the engine, and the KV space set aside.
	lengths, reserved []int
}

// NewModel says why small cannot draft for large, if it cannot.
func NewModel(small *meter.Engine, large engine.Engine) (*Model, error) {
	if small.Info().WholeState || large.Info().WholeState {
		return nil, errors.New("a sliding-window, recurrent or hybrid model cannot take back a wrong guess")
	}
	size := min(small.Vocabulary().Size(), large.Vocabulary().Size())
	for token := range int32(size) {
		if !bytes.Equal(small.Vocabulary().Piece(token), large.Vocabulary().Piece(token)) {
			return nil, fmt.Errorf("the two vocabularies differ at token %d; use a smaller model of the same family", token)
		}
	}
	slots := large.Info().Capacity.GetSlots()
	return &Model{engine: small, capacity: small.Info().Capacity, vocabulary: size, lengths: make([]int, slots), reserved: make([]int, slots)}, nil
}

// Costs returns the small engine's.
func (m *Model) Costs() *batonv1.Costs { return m.engine.Costs() }

// Reserve sets aside KV space for a slot. If there is too little, the model lets go of that slot.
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
	m.lengths[slot], m.reserved[slot] = 0, 0
}

// Behind reports whether a slot must catch up with a sequence of so many tokens before it can draft.
func (m *Model) Behind(slot, tokens int) bool { return tokens-m.lengths[slot] > maxLag }

// CatchUpTime predicts how long that takes.
func (m *Model) CatchUpTime(slot, tokens int) float64 {
	return cost.PrefillTime(m.Costs(), m.lengths[slot], tokens, int(m.capacity.GetBatchTokens()))
}

// CatchUp computes as much of a sequence as fits between two steps within an ITL objective.
func (m *Model) CatchUp(ctx context.Context, slot int, tokens []int32, step, itl float64) error {
	start := m.lengths[slot]
	end := min(len(tokens)-1, start+sched.LocalChunk(m.Costs(), start, int(m.capacity.GetBatchTokens()), step, itl))
	_, err := m.engine.Compute(ctx, []engine.Span{{Slot: slot, Start: start, Tokens: tokens[start:end]}})
	m.lengths[slot] = end
	return err
}

// Order asks for so many tokens after a sequence that is not behind.
type Order struct {
	Slot, Count int
	Tokens      []int32
	// Drafts is the answer.
	Drafts []int32
}

// Draft fills the orders with the likeliest tokens, as far as the engine's batch has room. After an error, their slots must be cleared.
func (m *Model) Draft(ctx context.Context, orders []*Order) error {
	orders = slices.Clone(orders[:min(len(orders), int(m.capacity.GetBatchTokens())/maxLag)])
	for len(orders) > 0 {
		spans := make([]engine.Span, len(orders))
		for i, o := range orders {
			spans[i] = engine.Span{Slot: o.Slot, Start: m.lengths[o.Slot], Logits: true}
			spans[i].Tokens = o.Drafts[max(0, len(o.Drafts)-1):]
			if len(o.Drafts) == 0 {
				spans[i].Tokens = o.Tokens[spans[i].Start:]
			}
		}
		logits, err := m.engine.Compute(ctx, spans)
		if err != nil {
			return err
		}
		for i, o := range orders {
			m.lengths[o.Slot] += len(spans[i].Tokens)
			o.Drafts = append(o.Drafts, likeliest(logits[i][:m.vocabulary]))
		}
		orders = slices.DeleteFunc(orders, func(o *Order) bool { return len(o.Drafts) >= o.Count })
	}
	return nil
}

func likeliest(logits []float32) (best int32) {
	for token, logit := range logits {
		if logit > logits[best] {
			best = int32(token)
		}
	}
	return best
}

// Keep takes back what a slot holds beyond its first so many tokens.
func (m *Model) Keep(slot, tokens int) error {
	if m.lengths[slot] <= tokens {
		return nil
	}
	m.lengths[slot] = tokens
	return m.engine.Truncate(slot, tokens)
}
