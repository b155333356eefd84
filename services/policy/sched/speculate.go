package sched

import (
	"slices"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/cost"
)

const (
	// MaxDrafts is the most draft tokens that a step verifies for one sequence.
	MaxDrafts = 16
	// draftMargin is how much a draft must be expected to beat the step's present rate, since its gain is uncertain.
	draftMargin = 1.15

	// A draft model's acceptance rate can be learned only by running it. So probeShare of the time goes on
	// probes: steps that are planned as if its rate were probeRate. Unused time adds up to maxProbeCredit seconds.
	probeShare     = 0.01
	probeRate      = 0.9
	maxProbeCredit = 0.1
	// modelPrior is the acceptance rate that a draft model starts with.
	modelPrior = 0.6
	// leastRemaining is how many more tokens a choice is expected to have, at least.
	leastRemaining = 128
)

// AcceptanceRate is a moving average of how often drafts were accepted. The zero value has seen none.
type AcceptanceRate struct{ accepted, drafted float64 }

// Observe takes in one draft token.
func (r *AcceptanceRate) Observe(accepted bool) {
	// The average covers about this many drafts.
	const window = 24
	const decay = 1 - 1.0/window
	r.accepted *= decay
	r.drafted = r.drafted*decay + 1
	if accepted {
		r.accepted++
	}
}

// Estimate returns the chance that the next draft is accepted. It starts out at prior.
func (r AcceptanceRate) Estimate(prior float64) float64 {
	const priorWeight = 2
	return (r.accepted + priorWeight*prior) / (r.drafted + priorWeight)
}

// DraftModelState says whether the draft model can draft for a sequence.
type DraftModelState int

// The states.
const (
	// ModelUnavailable means that there is no draft model, that it has no room for the sequence, or that it has failed on it.
	ModelUnavailable DraftModelState = iota
	// ModelBehind means that the draft model has yet to compute the sequence's earlier tokens.
	ModelBehind
	ModelReady
)

// Stream is one sequence of a step, as speculation sees it.
type Stream struct {
	Context, Generated, MaxTokens int
	// MaxDrafts is how many draft tokens the sequence has KV space for.
	MaxDrafts int
	// LookupFirst is the chance that prompt lookup's first draft is accepted. LookupNext is that of each later one, if those before it are.
	LookupFirst, LookupNext float64
	Model                   DraftModelState
	ModelRate               AcceptanceRate
	// CatchUpTime is how long the draft model needs to catch up with the sequence.
	CatchUpTime float64
}

// DraftStep is a decode step that is about to run.
type DraftStep struct {
	// Costs are those of the target model, and ModelCosts those of the draft model.
	Costs, ModelCosts *batonv1.Costs
	BatchTokens       int
	ITL               float64
	Streams           []Stream
}

// PlainTime predicts the step without drafts.
func (s DraftStep) PlainTime() float64 {
	context := 0
	for _, stream := range s.Streams {
		context += stream.Context
	}
	return cost.StepTime(s.Costs, len(s.Streams), context)
}

// Draft says how many tokens to draft for one stream, and whether the draft model or prompt lookup makes them.
type Draft struct {
	Tokens  int
	ByModel bool
}

// Speculator decides how a worker's steps speculate. The zero value is ready for use.
type Speculator struct {
	// modelRate is the draft model's acceptance rate over all sequences, which a new sequence starts from.
	modelRate AcceptanceRate
	// probeCredit is the seconds that may be spent on probes.
	probeCredit float64
}

// Plan returns a Draft for each stream of a step. If probe is set, the caller reports the draft model's time with SpendProbe.
func (s *Speculator) Plan(step DraftStep) (drafts []Draft, probe bool) {
	probe = s.probeCredit > 0
	drafts, _ = s.plan(step, probe, ModelReady)
	for i, draft := range drafts {
		if probe && draft.ByModel {
			s.SpendProbe(float64(draft.Tokens) * verifyTime(step.Costs, step.Streams[i].Context))
		}
	}
	s.probeCredit = min(maxProbeCredit, s.probeCredit+probeShare*step.PlainTime())
	return drafts, probe
}

// PlanCatchUp picks a stream for the draft model to compute a chunk of: one whose remaining tokens are expected to repay
// the whole catch-up. It returns -1 if there is none. If probe is set, the caller reports the chunk's time with SpendProbe.
func (s *Speculator) PlanCatchUp(step DraftStep) (index int, probe bool) {
	if !slices.ContainsFunc(step.Streams, func(stream Stream) bool { return stream.Model == ModelBehind }) {
		return -1, false
	}
	tokenTime := step.PlainTime() / float64(len(step.Streams))
	_, speedupNow := s.plan(step, false, ModelReady)
	for _, probe := range []bool{false, true} {
		if probe && s.probeCredit <= 0 {
			break
		}
		drafts, speedup := s.plan(step, probe, ModelBehind)
		for i, stream := range step.Streams {
			remaining := min(stream.MaxTokens-stream.Generated, max(leastRemaining, stream.Generated))
			saved := float64(remaining) * tokenTime * (1/speedupNow - 1/speedup)
			wouldDraft := drafts[i].ByModel && drafts[i].Tokens > 0
			if stream.Model == ModelBehind && wouldDraft && saved > stream.CatchUpTime {
				return i, probe
			}
		}
	}
	return -1, false
}

// SpendProbe takes time that was spent on a probe off the credit.
func (s *Speculator) SpendProbe(seconds float64) { s.probeCredit -= seconds }

// Observe takes in how many of the draft model's tokens a step accepted for one sequence, whose own rate it updates too.
func (s *Speculator) Observe(own *AcceptanceRate, drafted, accepted int) {
	// The drafts after the first rejected one were never judged.
	for i := range min(drafted, accepted+1) {
		own.Observe(i < accepted)
		s.modelRate.Observe(i < accepted)
	}
}

// plan takes the better source of drafts for each stream. The draft model counts as usable from the state least on.
func (s *Speculator) plan(step DraftStep, probe bool, least DraftModelState) (drafts []Draft, speedup float64) {
	width := len(step.Streams)
	drafts = make([]Draft, width)
	options := make([]draftOption, width)
	for i, stream := range step.Streams {
		options[i] = draftOption{context: stream.Context, most: stream.MaxDrafts, first: stream.LookupFirst, next: stream.LookupNext}
		rate := stream.ModelRate.Estimate(s.modelRate.Estimate(modelPrior))
		if stream.Model < least || stream.LookupFirst >= rate {
			continue
		}
		if probe {
			rate = max(rate, probeRate)
		}
		drafts[i].ByModel = true
		options[i].first = rate
		options[i].next = rate
		options[i].draftTime = cost.StepTime(step.ModelCosts, width, width*stream.Context) / float64(width)
	}
	counts, speedup := countDrafts(step.Costs, options, step.BatchTokens-width, step.ITL)
	for i, count := range counts {
		drafts[i].Tokens = count
	}
	return drafts, speedup
}

// draftOption is what one sequence of a step could draft.
type draftOption struct {
	context, most int
	// first is the chance that the first draft is accepted, and next that of each later one if those before it are.
	first, next float64
	// draftTime is the time to make one draft token.
	draftTime float64
}

// verifyTime is what one more draft token adds to the target model's call.
func verifyTime(c *batonv1.Costs, context int) float64 {
	return c.GetStepDraft() + float64(context)*c.GetStepDraftPair()
}

// countDrafts returns how many tokens each sequence drafts, and the expected token rate relative to a step without drafts.
// It adds the most promising draft for as long as that raises the rate, within room tokens and the ITL objective.
// A step that misses the objective anyway may take twice as long.
func countDrafts(c *batonv1.Costs, options []draftOption, room int, itl float64) (counts []int, speedup float64) {
	counts = make([]int, len(options))
	// gains has the expected tokens from each sequence's next draft.
	gains := make([]float64, len(options))
	context := 0
	for i, o := range options {
		context += o.context
		gains[i] = o.first
	}
	plain := cost.StepTime(c, len(options), context)
	if plain <= 0 {
		return counts, 1
	}
	limit := headroom * itl
	if itl < plain {
		limit = 2 * plain
	}
	tokens := float64(len(options))
	seconds := plain
	for range room {
		best := -1
		var bestTime float64
		for i, o := range options {
			// A draft always takes a little time, even where the engine's share was too small to measure.
			added := max(plain/200, o.draftTime+c.GetSampleSequence()+verifyTime(c, o.context))
			raisesRate := gains[i]*seconds > draftMargin*tokens*added
			fits := counts[i] < o.most && (itl <= 0 || seconds+added <= limit)
			if raisesRate && fits && (best < 0 || gains[i]*bestTime > gains[best]*added) {
				best = i
				bestTime = added
			}
		}
		if best < 0 {
			break
		}
		tokens += gains[best]
		seconds += bestTime
		counts[best]++
		gains[best] *= options[best].next
	}
	return counts, tokens / seconds / (float64(len(options)) / plain)
}
