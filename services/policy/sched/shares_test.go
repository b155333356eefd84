package sched

import (
	"math"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/testkit"
)

// tenantLoad is a closed loop of one tenant's requests, and what the tenant got.
type tenantLoad struct {
	weight                  float32
	clients, prompt, output int

	computed, generated, preemptions int
}

// saturate runs the loads on one worker for a time. A preempted sequence keeps its KV, as it would in the block store.
func saturate(capacity *batonv1.Capacity, length time.Duration, loads ...*tenantLoad) {
	type request struct {
		Sequence[int]
		load *tenantLoad
		kv   int
	}
	costs := testkit.DeviceCosts["gpu"]
	s := New(Config[int]{Capacity: capacity, Costs: func() *batonv1.Costs { return costs }, SwapTokens: math.MaxInt})
	var now time.Time
	var requests []*request
	tenants := map[*tenantLoad]*batonv1.Tenant{}
	add := func(load *tenantLoad) {
		r := &request{Sequence: Sequence[int]{Owner: len(requests), PromptTokens: load.prompt, MaxTokens: load.output}, load: load}
		requests = append(requests, r)
		urgency := &batonv1.Urgency{TtftLeft: durationpb.New(time.Second), Itl: durationpb.New(100 * time.Millisecond), Tenant: tenants[load]}
		testkit.Must(s.Add(now, Request{Urgency: urgency}, &r.Sequence))
	}
	for i, load := range loads {
		tenants[load] = &batonv1.Tenant{Id: uint64(i), Weight: load.weight}
		for range load.clients {
			add(load)
		}
	}
	for now.Sub(time.Time{}) < length {
		action := s.Next(now)
		for _, work := range action.Work {
			r := requests[work.Owner]
			generated := r.Generated
			switch action.Kind {
			case Step:
				now = now.Add(cost.Duration(cost.StepTime(costs, len(action.Work), 0) / float64(len(action.Work))))
				r.kv++
				r.load.generated++
				generated++
			case Prefill:
				now = now.Add(cost.Duration(cost.PrefillTime(costs, work.Start, work.End, work.End-work.Start)))
				r.load.computed += work.End - work.Start
				r.kv = min(work.End, r.target())
			case Preempt:
				r.load.preemptions++
				continue
			case Admit:
			default:
				continue
			}
			s.Update(&r.Sequence, Progress{Computed: r.kv, Generated: generated})
			if r.state == Sending || r.MaxTokens > 0 && r.Generated == r.MaxTokens {
				s.Finish(&r.Sequence)
				add(r.load)
			}
		}
	}
}

func TestSaturatingTenantsShareByWeight(t *testing.T) {
	for name, c := range map[string]struct {
		slots, space, prompt, output int
		// steady is set if requests end so often that hardly any need be preempted.
		steady bool
	}{
		"many slots":      {32, 1 << 20, 100, 100, true},
		"few slots":       {4, 1 << 20, 100, 100, false},
		"one slot":        {1, 1 << 20, 100, 2000, false},
		"endless streams": {7, 1 << 20, 100, 100_000, false},
		"KV space":        {64, 20_000, 2000, 200, false},
		"prefill jobs":    {4, 1 << 20, 4000, PrefillOnly, false},
		"long prompts":    {16, 1 << 20, 8000, 2, false},
	} {
		for _, weight := range []float32{1, 2, 9} {
			capacity := &batonv1.Capacity{Slots: int32(c.slots), KvTokens: int32(c.space), BatchTokens: 1024}
			// The tenant with the lesser weight has more clients, which would win it more without shares.
			heavy := &tenantLoad{weight: weight, clients: 40, prompt: c.prompt, output: c.output}
			other := &tenantLoad{weight: 1, clients: 100, prompt: c.prompt, output: c.output}
			saturate(capacity, 90*time.Second, other, heavy)
			ratio := float64(heavy.generated) / float64(other.generated)
			if c.output <= 2 {
				ratio = float64(heavy.computed) / float64(other.computed)
			}
			finished := (heavy.generated + other.generated) / max(1, c.output)
			if math.Abs(ratio/float64(weight)-1) > 0.1 || c.steady && 20*(heavy.preemptions+other.preemptions) > finished {
				t.Errorf("%s at %g to 1: the ratio is %.2f; %+v and %+v", name, weight, ratio, heavy, other)
			}
		}
	}
}

func TestKVSpaceCountsWhereItIsScarcerThanSlots(t *testing.T) {
	long := &tenantLoad{weight: 1, clients: 40, prompt: 3900, output: 100}
	short := &tenantLoad{weight: 1, clients: 60, prompt: 900, output: 100}
	saturate(&batonv1.Capacity{Slots: 256, KvTokens: 40_000, BatchTokens: 1024}, time.Minute, long, short)
	if ratio := float64(short.generated) / float64(long.generated); ratio < 3 || ratio > 5 {
		t.Errorf("sequences of a quarter of the size got %.2f times the tokens", ratio)
	}
}

func TestTheQueueIsSharedByWeight(t *testing.T) {
	s := New(Config[int]{Capacity: new(batonv1.Capacity), Costs: func() *batonv1.Costs { return nil }})
	fill := func(tenant *batonv1.Tenant, resumed bool) (added int) {
		request := Request{Urgency: &batonv1.Urgency{Tenant: tenant}, Resumed: resumed}
		for ; added < MaxWaiting; added++ {
			if _, err := s.Add(time.Time{}, request, &Sequence[int]{PromptTokens: 1, MaxTokens: 1}); err != nil {
				break
			}
		}
		return added
	}
	first, second := &batonv1.Tenant{Id: 1}, &batonv1.Tenant{Id: 2, Weight: 3}
	alone := fill(first, false)
	beside := fill(second, false)
	again := fill(first, false)
	if alone != MaxWaiting || beside != 192 || again != 0 {
		t.Errorf("a tenant queued %d alone, another then %d, and the first then %d more", alone, beside, again)
	}

	// A request that has started cannot be shed, and still it shuts no other tenant out.
	s = New(s.config)
	fill(first, true)
	if added := fill(second, false); added != fewWaiting {
		t.Errorf("%d requests passed a queue of started ones", added)
	}
}

func TestAFloodInAHigherClassShedsNoLightTenant(t *testing.T) {
	s := New(Config[string]{Capacity: new(batonv1.Capacity), Costs: func() *batonv1.Costs { return nil }})
	add := func(name string, urgency *batonv1.Urgency) (*Sequence[string], error) {
		return s.Add(time.Time{}, Request{Urgency: urgency}, &Sequence[string]{Owner: name, PromptTokens: 1, MaxTokens: 1})
	}
	testkit.Must(add("light", &batonv1.Urgency{Class: batch, Tenant: &batonv1.Tenant{Id: 2}}))
	for range 2 * MaxWaiting {
		if shed, _ := add("flood", &batonv1.Urgency{Class: realtime, Tenant: &batonv1.Tenant{Id: 1}}); shed != nil {
			t.Fatalf("%s was shed", shed.Owner)
		}
	}
}
