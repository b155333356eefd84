package autoscale

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/testkit"
)

// traffic has requests of 0.2 s of prefill and 200 tokens at a context of 8,000.
type traffic struct {
	Advisor
	random    *rand.Rand
	now       time.Time
	class     int
	colocated bool
}

// run sends requests at a rate for some seconds, and returns each advice that differs from the advice before it.
func (x *traffic) run(seconds int, rate float64) (advice [][2]int) {
	decoder := &batonv1.Worker{Costs: testkit.DeviceCosts["gpu"], Capacity: &batonv1.Capacity{Slots: 128, KvTokens: 1 << 20}}
	for range seconds {
		var d Demand
		for at := x.random.ExpFloat64() / rate; at < 1; at += x.random.ExpFloat64() / rate {
			d.Prompts++
		}
		d.PrefillSeconds = 0.2 * d.Prompts
		d.Tokens = 200 * d.Prompts
		d.Requests[x.class] = d.Prompts
		d.Streams = 3 * rate
		d.Context = 3 * rate * 8000
		x.now = x.now.Add(time.Second)
		x.Observe(x.now, time.Second, d, nil, decoder, x.colocated)
		prefill, decode := x.Replicas()
		advice = append(advice, [2]int{prefill, decode})
	}
	return slices.Compact(advice)
}

func last(advice [][2]int) [2]int { return advice[len(advice)-1] }

func TestReplicasRiseSoonFallLateAndDoNotFlap(t *testing.T) {
	x := &traffic{random: rand.New(rand.NewPCG(1, 0)), class: 1}
	if got := x.run(60, 0.2); len(got) != 1 || got[0] != [2]int{1, 1} {
		t.Errorf("a trickle needs %d", got)
	}
	// 6 workers' worth of prefill, and 6,000 tokens a second at some 2,100 for each decode worker.
	if got := last(x.run(60, 30)); got[0] < 8 || got[0] > 9 || got[1] != 4 {
		t.Errorf("a minute into the load, the advice is %d", got)
	}
	if got := x.run(3600, 30); len(got) > 2 {
		t.Errorf("an hour of steady load gave %d", got)
	}
	if got := last(x.run(240, 0.2)); got[0] < 8 {
		t.Errorf("a lull gave %d", got)
	}
	if got := last(x.run(300, 0.2)); got != [2]int{1, 1} {
		t.Errorf("after the load, the advice is %d", got)
	}
}

func TestReplicasFollowTheObjectivesAndTheLayout(t *testing.T) {
	advise := func(class int, colocated bool) [2]int {
		return last((&traffic{random: rand.New(rand.NewPCG(1, 0)), class: class, colocated: colocated}).run(300, 9))
	}
	realtime := advise(0, false)
	batch := advise(2, false)
	colocated := advise(2, true)
	if realtime[0] <= batch[0] || colocated[1] < batch[1]+2 {
		t.Errorf("realtime needs %d, batch %d, and colocated batch %d", realtime, batch, colocated)
	}
}

func TestOneLongPromptAsksForNoFleet(t *testing.T) {
	var a Advisor
	a.Observe(time.Unix(0, 0), time.Second, Demand{Prompts: 1, PrefillSeconds: 60}, nil, nil, false)
	for second := range int64(99) {
		a.Observe(time.Unix(1+second, 0), time.Second, Demand{}, nil, nil, false)
	}
	if prefill, _ := a.Replicas(); prefill > 2 {
		t.Errorf("it asks for %d", prefill)
	}
}
