package route

import (
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/cost"
)

// A worker orders requests by class, then by their tenants' shares, and then by deadline. This file predicts a new request's place.

// backlog is the prefill that a worker already has queued, in seconds, as a new prompt finds it.
type backlog struct {
	// ahead is computed before the new prompt is done, and behind after that.
	ahead, behind float64
	// overtaken counts the prompts that the new one passes by its class or its deadline.
	overtaken int
}

// pendingPrefill returns the seconds of all the prefill that a worker has queued.
func pendingPrefill(c *Candidate) (seconds float64) {
	for _, p := range c.Work.GetPending() {
		seconds += float64(p.GetSeconds())
	}
	// The worker has gone on computing since its report.
	seconds = max(0, seconds-c.Age)
	for _, load := range c.Unreported {
		seconds += float64(load.GetSeconds())
	}
	return seconds
}

// backlogFor returns the backlog for a prompt that is due in so many seconds, and has so many seconds of work.
func backlogFor(c *Candidate, r Request, due, work float64) backlog {
	b := queuedAround(c, r, due, work)
	if b.ahead == 0 {
		// Even the most urgent prompt waits for the chunk under way, which is half done on average.
		b.ahead = min(b.behind, cost.PrefillTime(c.GetCosts(), 0, c.batchTokens(), c.batchTokens())) / 2
	}
	return b
}

// queuedAround divides a worker's pending prompts into those that go before and after a new one.
func queuedAround(c *Candidate, r Request, due, work float64) (b backlog) {
	// ofOtherTenants is the part of ahead that is in the new prompt's class, and another tenant's.
	ofOtherTenants := 0.0
	class := r.Class.Proto()
	count := func(p *batonv1.Pending, age float64) {
		theirClass := batonv1.Class(p.GetClass())
		goesFirst := float64(p.GetDue())-age <= due
		// A worker of the last release tells no class, and goes by deadlines alone.
		isRealtime := theirClass == batonv1.Class_CLASS_REALTIME
		if theirClass != batonv1.Class_CLASS_UNSPECIFIED && isRealtime != (r.Class == policy.Realtime) {
			goesFirst = isRealtime
		}
		switch seconds := float64(p.GetSeconds()); {
		case seconds == 0:
		case !goesFirst:
			b.behind += seconds
			b.overtaken++
		default:
			b.ahead += seconds
			if theirClass == class && p.GetTenant() != r.Tenant.GetId() {
				ofOtherTenants += seconds
			}
		}
	}
	for _, p := range c.Work.GetPending() {
		count(p, c.Age)
	}
	// The worker has gone on computing since its report.
	b.ahead = max(0, b.ahead-c.Age)
	ofOtherTenants = min(ofOtherTenants, b.ahead)
	for _, load := range c.Unreported {
		// That request came first, so it is ahead if the deadlines are otherwise equal.
		count(load.Pending, messageTime)
	}

	// Other tenants get only their share of the time until this tenant's prompts are done.
	if ofOtherTenants > 0 {
		own := b.ahead - ofOtherTenants + work
		deferred := max(0, ofOtherTenants-own*max(otherWeights(c, r), 1)/policy.Weight(r.Tenant))
		b.ahead -= deferred
		b.behind += deferred
	}
	return b
}

// otherWeights returns the sum of the weights of a worker's other tenants in a request's class.
func otherWeights(c *Candidate, r Request) (sum float64) {
	for _, load := range c.Work.GetTenants() {
		if batonv1.Class(load.GetClass()) == r.Class.Proto() && load.GetTenant().GetId() != r.Tenant.GetId() {
			sum += policy.Weight(load.GetTenant())
		}
	}
	return sum
}

// isWithinShare reports whether a request would get a slot by preemption on a full worker, since its tenant has less than its share of what
// the more urgent classes leave.
func isWithinShare(c *Candidate, r Request) bool {
	if len(c.Work.GetTenants()) == 0 {
		return false
	}
	slots, space := float64(c.GetCapacity().GetSlots()), float64(c.GetCapacity().GetKvTokens())
	var ownSlots, ownSpace float64
	count := func(class batonv1.Class, tenant uint64, sequences, kvTokens float64) {
		if class < r.Class.Proto() {
			slots -= sequences
			space -= kvTokens
		} else if class == r.Class.Proto() && tenant == r.Tenant.GetId() {
			ownSlots += sequences
			ownSpace += kvTokens
		}
	}
	for _, load := range c.Work.GetTenants() {
		count(batonv1.Class(load.GetClass()), load.GetTenant().GetId(), float64(load.GetSequences()), float64(load.GetKvTokens()))
	}
	for _, load := range c.Unreported {
		count(batonv1.Class(load.GetClass()), load.GetTenant(), 1, float64(load.KVTokens))
	}
	weight := policy.Weight(r.Tenant)
	fraction := weight / (weight + otherWeights(c, r))
	fits := ownSlots+1 <= slots && ownSpace+float64(r.reservation()) <= space
	return fits && ownSlots < fraction*slots && ownSpace < fraction*space
}
