package plan

import (
	"fmt"

	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/benchmarks/plan/internal/simulate"
	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/policy/sched"
)

// design is a candidate fleet with its settings.
type design struct {
	policy.Fleet
	// prefillOn is not used by a colocated fleet.
	prefillOn, decodeOn *machine
	split               route.Split
	roles               route.Roles
	chunk               int
	// link is 0 for a link that takes no time.
	link   kvtransfer.Rate
	whatIf whatIf
}

func colocatedDesign(m *machine, workers int, link kvtransfer.Rate) design {
	return design{Fleet: policy.Fleet{Decode: workers}, decodeOn: m, split: route.Never, link: link}
}

// cost is the fleet's price for an hour.
func (d design) cost() float64 {
	total := float64(d.Decode) * d.decodeOn.Price
	if d.Prefill > 0 {
		total += float64(d.Prefill) * d.prefillOn.Price
	}
	return total
}

func (d design) gpuCount() int {
	total := d.Decode * d.decodeOn.gpuCount()
	if d.Prefill > 0 {
		total += d.Prefill * d.prefillOn.gpuCount()
	}
	return total
}

// kind names the gateway's settings. compare has an arm of the same name for each kind of split.
func (d design) kind() string {
	switch {
	case d.Prefill == 0:
		return "colocated"
	case d.roles == route.Elastic:
		return "elastic"
	case d.split == route.Auto:
		return "auto"
	default:
		return "split"
	}
}

func (d design) String() string {
	if d.Prefill == 0 {
		return fmt.Sprintf("colocated: %d on %s, chunk %s", d.Decode, d.decodeOn, sched.ChunkName(d.chunk))
	}
	return fmt.Sprintf("%s %s: prefill on %s, decode on %s", d.kind(), d.Fleet, d.prefillOn, d.decodeOn)
}

// whatIf changes every worker of a design, to see how much a prediction depends on one thing. The zero value changes nothing.
type whatIf struct {
	// These are added to the times of prefill and of decode, as shares of them: -0.5 halves a time.
	prefillTime, decodeTime float64
	doubleKV, doubleSlots   bool
}

func (w whatIf) apply(k simulate.Kind) simulate.Kind {
	if w == (whatIf{}) {
		return k
	}
	c := proto.CloneOf(k.Costs)
	for _, term := range []*float64{&c.Chunk, &c.ChunkToken, &c.ChunkPair, &c.ExportToken} {
		*term *= 1 + w.prefillTime
	}
	for _, term := range []*float64{&c.Step, &c.StepSequence, &c.StepContextToken, &c.StepForeignPair, &c.SampleSequence} {
		*term *= 1 + w.decodeTime
	}
	k.Costs = c
	k.Capacity = proto.CloneOf(k.Capacity)
	if w.doubleKV {
		k.Capacity.KvTokens = int32(min(maxKVTokens, 2*int(k.Capacity.GetKvTokens())))
	}
	if w.doubleSlots {
		k.Capacity.Slots *= 2
	}
	return k
}
