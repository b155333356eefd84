package sched

import (
	"cmp"
	"maps"
	"math"
	"slices"

	"github.com/baton/baton/services/policy"
)

// Tenants of one class share a worker by weighted fair queueing. Each has a virtual time, which advances by the seconds of the worker
// that it uses, divided by its fraction of the weights. The tenant whose virtual time is least is served first. There is one virtual time
// for the engine's prefill, and one for slots and KV space, of which a tenant pays for the one that it holds more of.
//
// A virtual time is kept as a lead over the tenants that are waiting, so capacity that nobody else wants costs nothing.

// These are in seconds of virtual time.
const (
	// idleCredit is how far behind a tenant can fall. A tenant that has been idle starts there, so a light one never waits for a heavy one.
	idleCredit = 1.0
	// maxLead bounds what a tenant can owe for capacity that another waited for and could not use.
	maxLead = 4.0
	// prefillTolerance is the lead up to which deadlines still decide between two tenants' prompts.
	prefillTolerance = 0.25
	// slotHorizon is for how long a slot counts as paid in advance. It spreads the slots over tenants whose virtual times are close.
	slotHorizon = 1.0
	// preemptionMargin is the further lead at which a running stream loses its slot, since that stalls its client.
	preemptionMargin = 0.5
)

// claim is one tenant in one rank, which is a class as the scheduler treats it.
type claim struct {
	tenantRank
	weight float64
}

type tenantRank struct {
	tenant uint64
	rank   int
}

func claimOf(g *group, rank int) claim {
	return claim{tenantRank{g.tenant.GetId(), rank}, policy.Weight(g.tenant)}
}

// claims has each tenant and rank once.
type claims []claim

func (all *claims) add(c claim) {
	if !slices.ContainsFunc(*all, func(other claim) bool { return other.tenantRank == c.tenantRank }) {
		*all = append(*all, c)
	}
}

// fraction returns a claim's part of the weights of its rank.
func (all claims) fraction(c claim) float64 {
	total := c.weight
	for _, other := range all {
		if other.rank == c.rank && other.tenant != c.tenant {
			total += other.weight
		}
	}
	return c.weight / total
}

// shares has the tenants' virtual times for one resource. The zero value has every tenant idle.
type shares struct {
	// leads has only the tenants that are ahead of an idle one.
	leads map[tenantRank]float64
}

func (s *shares) lead(of tenantRank) float64 {
	if lead, ok := s.leads[of]; ok {
		return lead
	}
	return -idleCredit
}

// charge counts seconds that a tenant has used while all these claims wanted the resource.
func (s *shares) charge(c claim, seconds float64, waiting claims) {
	s.add(c, seconds, waiting)
	s.advance(c.rank, waiting)
}

func (s *shares) add(c claim, seconds float64, all claims) {
	if s.leads == nil {
		s.leads = map[tenantRank]float64{}
	}
	s.leads[c.tenantRank] = min(s.lead(c.tenantRank), maxLead) + seconds/all.fraction(c)
}

// advance moves a rank's leads back until the least of a waiting tenant is 0, or if none waits, until the greatest is.
func (s *shares) advance(rank int, waiting claims) {
	shift := math.Inf(1)
	for _, c := range waiting {
		if c.rank == rank {
			shift = min(shift, s.lead(c.tenantRank))
		}
	}
	if math.IsInf(shift, 1) {
		shift = 0
		for of, lead := range s.leads {
			if of.rank == rank {
				shift = max(shift, lead)
			}
		}
	}
	for of := range s.leads {
		if of.rank == rank {
			s.leads[of] -= max(0, shift)
		}
	}
	maps.DeleteFunc(s.leads, func(_ tenantRank, lead float64) bool { return lead <= -idleCredit })
}

// isAhead reports whether a tenant's prompts have to wait for another's.
func (s *shares) isAhead(c, other claim) bool {
	return c.rank == other.rank && s.lead(c.tenantRank) > s.lead(other.tenantRank)+prefillTolerance
}

// goesFirst reports whether one prompt is computed before another.
func (s *shares) goesFirst(a, b Priority) bool {
	switch {
	case a.rank != b.rank:
		return a.rank < b.rank
	case s.isAhead(a.claim, b.claim):
		return false
	default:
		return s.isAhead(b.claim, a.claim) || a.deadline.Before(b.deadline)
	}
}

// maxPrefillShare is the most of a device that a tenant's share takes from other tenants' streams, so their gaps at most double.
const maxPrefillShare = 0.5

// fairPrefillTime returns for how long a tenant's prompt may run between two steps, whatever the streams' ITL objective, so that
// other tenants' streams do not take its share of the device. Its own streams count toward that share.
func fairPrefillTime[T any](prompt claim, running []*Sequence[T], step float64) float64 {
	var others claims
	var streams, own float64
	for _, q := range running {
		if q.state != Decoding {
			continue
		}
		stream := priorityOf(q.group).claim
		switch {
		case stream.rank < prompt.rank:
			return 0
		case stream.tenant == prompt.tenant:
			own++
		default:
			others.add(stream)
		}
		streams++
	}
	if len(others) == 0 {
		return 0
	}
	share := min(others.fraction(prompt), maxPrefillShare)
	// With this much prefill after each step, the prefill and the tenant's part of the step together make up its share.
	return step * max(0, share-own/streams) / (1 - share)
}

// holding is the slots and the KV space of one tenant.
type holding struct{ slots, tokens int }

// of returns the larger of the two parts of a worker's capacity.
func (h holding) of(capacity holding) float64 {
	return max(float64(h.slots)/float64(max(1, capacity.slots)), float64(h.tokens)/float64(max(1, capacity.tokens)))
}

// interleave reorders sequences, which are in the order of byAdmission, so that each tenant's come at its share. Every sequence gets
// the virtual time at which its tenant would stand if it held the sequences before it. Those that must keep their slots come first.
func interleave[T any](sequences []*Sequence[T], slotShares *shares, all claims, capacity holding, keepsSlot func(*Sequence[T]) bool) {
	type tenant struct {
		holding
		fraction, latest float64
	}
	tenants := map[tenantRank]*tenant{}
	for _, c := range all {
		tenants[c.tenantRank] = &tenant{fraction: all.fraction(c), latest: math.Inf(-1)}
	}
	for _, q := range sequences {
		of := q.slotClaim().tenantRank
		t := tenants[of]
		start := slotShares.lead(of) + slotHorizon*t.of(capacity)/t.fraction
		if q.slot != NoSlot {
			start -= preemptionMargin
		}
		t.latest = max(t.latest, start)
		q.virtualStart = t.latest
		if keepsSlot(q) {
			q.virtualStart = math.Inf(-1)
		}
		t.slots++
		t.tokens += q.reserved
	}
	slices.SortStableFunc(sequences, func(a, b *Sequence[T]) int {
		return cmp.Or(cmp.Compare(a.admissionRank(), b.admissionRank()), cmp.Compare(a.virtualStart, b.virtualStart))
	})
}
