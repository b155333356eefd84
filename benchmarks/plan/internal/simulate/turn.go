package simulate

import (
	"slices"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/policy/sched"
)

// turn is one round of a worker's loop: it imports, makes a step, and computes a chunk.
func (w *worker) turn() {
	if w.stale {
		w.arrange()
	}
	clock := w.now
	imported := w.importBlocks(&clock)
	stepped := !w.promptsGoFirst() && w.step(&clock)
	w.busy = w.prefill(&clock) || stepped || imported
	if w.busy {
		w.events.add(clock, w.next)
	}
}

// blocksOf returns the tokens of the whole blocks that take up so many bytes.
func (w *worker) blocksOf(bytes int) int {
	blockBytes := kvtransfer.BlockTokens * int(w.Capacity.GetKvTokenBytes())
	return (bytes + blockBytes - 1) / blockBytes * kvtransfer.BlockTokens
}

func (w *worker) importLimit() int {
	context := 0
	for _, m := range w.seated {
		context += m.cached
	}
	return w.blocksOf(sched.ImportLimit(w.Costs, int(w.Capacity.GetKvTokenBytes()), cost.StepTime(w.Costs, len(w.seated), context), w.itl))
}

func (w *worker) importBlocks(clock *float64) (did bool) {
	if !slices.ContainsFunc(w.seated, func(m *member) bool { return m.cached < m.needs() }) {
		return false
	}
	budget := w.importLimit()
	for _, m := range w.seated {
		if w.store != nil && m.computes() {
			// Another request may have computed it meanwhile.
			reach := w.store.index.Reach(m.outline.Chain, m.outline.Boundary(m.cached))
			m.sample.Cached, m.arrived = m.sample.Cached+max(0, reach-m.cached), reach
		}
		if tokens := min(budget, m.arrived-m.cached); tokens > 0 {
			*clock, budget, did = *clock+float64(tokens)*w.Costs.GetImportToken(), budget-tokens, true
			w.advance(m, tokens, *clock)
		}
	}
	return did
}

func (w *worker) promptsGoFirst() bool {
	return w.Chunk == sched.Unchunked && slices.ContainsFunc(w.seated, (*member).computes) &&
		!slices.ContainsFunc(w.seated, func(m *member) bool { return m.canStep() && !m.streaming() })
}

func (w *worker) step(clock *float64) bool {
	sequences, context := 0, 0
	for _, m := range w.seated {
		if m.canStep() {
			sequences, context = sequences+1, context+m.cached
		}
	}
	if sequences == 0 {
		return false
	}
	*clock += cost.StepTime(w.Costs, sequences, context)
	for _, m := range w.seated {
		if m.canStep() {
			m.cached++
			w.token(m.request, *clock)
			w.stale = w.stale || m.gone() || m.wants() != m.wanted
		}
	}
	return true
}

func (w *worker) prefill(clock *float64) bool {
	var prompts []*member
	var remaining []int
	streams, context := 0, 0
	for _, m := range w.seated {
		switch {
		case m.gone():
		case m.computes():
			prompts, remaining = append(prompts, m), append(remaining, m.needs()-m.cached)
		case m.canStep() || m.awaiting:
			streams, context = streams+1, context+m.cached
		}
	}
	if prompts == nil {
		return false
	}
	limit := sched.ChunkLimit(w.Costs, w.Chunk, prompts[0].cached, w.batch(), streams, cost.StepTime(w.Costs, streams, context), w.itl)
	counts, tokens, pairs := sched.Chunk(limit, remaining), 0, 0.0
	for i, count := range counts {
		tokens, pairs = tokens+count, pairs+cost.Pairs(prompts[i].cached, count)
	}
	*clock += cost.PrefillTime(w.Costs, 0, tokens, tokens) + (pairs-cost.Pairs(0, tokens))*w.Costs.GetChunkPair()
	w.computing = *clock
	for i, count := range counts {
		w.advance(prompts[i], count, *clock)
	}
	return true
}

// advance puts so many more tokens into a member's slot by a time. A job then sends them on.
func (w *worker) advance(m *member, tokens int, at float64) {
	from := m.cached
	m.cached += tokens
	if m.cached == m.needs() {
		from, m.awaiting = 0, false
	}
	w.store.keep(m.outline, from, m.cached, m.Spare)
	if !m.job || m.cached <= m.sent {
		return
	}
	start, end, sequence := m.sent, m.cached, m.sequence
	m.sent, w.stale = end, w.stale || m.gone()
	m.sample.KVBytes += int64(end-start) * int64(w.Decoder.Capacity.GetKvTokenBytes())
	w.events.add(at, &event{do: func() {
		// In pieces, so that one is imported while the next travels.
		for piece := sequence.worker.blocksOf(sched.ImportBytes); start < end; start += piece {
			arrived := min(end, start+piece)
			w.events.add(w.carry(w, sequence.worker, arrived-start), &event{do: func() {
				sequence.arrived = max(sequence.arrived, arrived)
				sequence.worker.wake()
			}})
		}
	}})
}
