package cost

import (
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/testkit"
)

const fullContext = 128_000

// machine runs calls at a GPU's costs, give or take a tenth.
type machine struct {
	Learner
	random   *rand.Rand
	slowdown float64
}

func (m *machine) took(seconds float64) time.Duration {
	return Duration(seconds * m.slowdown * (0.9 + 0.2*m.random.Float64()))
}

func (m *machine) run(start, tokens, sequences int) {
	m.Chunk(tokens, Pairs(start, tokens), m.took(PrefillTime(testkit.DeviceCosts["gpu"], start, start+tokens, tokens)))
	m.Step(Step{Sequences: sequences, Context: start}, m.took(StepTime(testkit.DeviceCosts["gpu"], sequences, start)))
}

func calibrated(seed uint64) *machine {
	m := &machine{random: rand.New(rand.NewPCG(seed, 0)), slowdown: 1}
	for start := 0; start < 50_000; start += 2048 {
		m.run(start, 2048, 1)
		m.run(start, 64, 1+start%5*16)
	}
	return m
}

func (m *machine) wantRight(t *testing.T, when string) {
	t.Helper()
	for name, predict := range map[string]func(*batonv1.Costs) float64{
		"a short prompt":     func(c *batonv1.Costs) float64 { return PrefillTime(c, 0, 100, 2048) },
		"the full context":   func(c *batonv1.Costs) float64 { return PrefillTime(c, 0, fullContext, 2048) },
		"a step at that end": func(c *batonv1.Costs) float64 { return StepTime(c, 1, fullContext) },
	} {
		if got, want := predict(m.Costs(time.Time{})), m.slowdown*predict(testkit.DeviceCosts["gpu"]); math.Abs(got/want-1) > 0.25 {
			t.Errorf("%s, %s is predicted at %.4f s, and takes %.4f", when, name, got, want)
		}
	}
}

func TestCostsHoldAtTheFullContext(t *testing.T) {
	for seed := range uint64(10) {
		m := calibrated(seed)
		m.wantRight(t, "after calibration")
		for range 5000 {
			m.run(m.random.IntN(200), 64+m.random.IntN(64), 1)
		}
		m.wantRight(t, "after many short calls")
		m.slowdown = 2
		for range 100 {
			m.run(0, 100, 1)
		}
		m.wantRight(t, "after the machine slowed down")
	}
}

func TestNoSingleCallUpsetsTheCosts(t *testing.T) {
	for _, took := range []time.Duration{0, time.Microsecond, time.Hour} {
		for _, start := range []int{0, 3000, 45_000} {
			m := calibrated(1)
			m.Chunk(512, Pairs(start, 512), took)
			m.Step(Step{Sequences: 1, Context: start}, took)
			m.wantRight(t, "after a call of "+took.String())
		}
	}
}

func TestLinksAreLearnedApartAndForgotten(t *testing.T) {
	l, now := Learner{BlockBytes: 64_000}, time.Unix(1000, 0)
	l.Arrival(now, 64, kvtransfer.Arrival{Origin: kvtransfer.Peer, Address: "slow", Took: 64 * time.Millisecond})
	l.Arrival(now, 64, kvtransfer.Arrival{Origin: kvtransfer.Job, Address: "fast", Took: 64 * time.Microsecond})
	for _, c := range []struct {
		address string
		after   time.Duration
		want    float64
	}{{"slow", 0, 1}, {"fast", 0, 0.001}, {"new", 0, 0.5005}, {"slow", time.Hour, 0.001}} {
		if got := LinkTime(l.Costs(now.Add(c.after)), c.address, 1000); math.Abs(got-c.want) > 1e-9 {
			t.Errorf("%+v: got %g", c, got)
		}
	}
}

func TestAStepOverTheWholeCacheIsLearnedOnlyWhereTheEngineHasOne(t *testing.T) {
	truth := &batonv1.Costs{Step: 5e-3, StepSequence: 50e-6, StepContextToken: 50e-9, StepForeignPair: 20e-9}
	for _, wholeCache := range []bool{true, false} {
		l := Learner{AttendsWholeCache: wholeCache}
		for _, sequences := range []int{1, 4, 8} {
			for _, context := range []int{0, 2000, 16_000} {
				l.Step(Step{Sequences: sequences, Context: context}, Duration(StepTime(truth, sequences, context)))
			}
		}
		costs := l.Costs(time.Time{})
		ratio := StepTime(costs, 64, fullContext) / StepTime(truth, 64, fullContext)
		if wholeCache && math.Abs(ratio-1) > 0.05 || !wholeCache && costs.GetStepForeignPair() != 0 {
			t.Errorf("with a whole cache %t, a wide step is predicted at %g times its length", wholeCache, ratio)
		}
	}
}

// Taken as a cost for each token, a recurrent state would make every link look slow.
func TestCheckpointsAreTimedApartFromBlocks(t *testing.T) {
	var l Learner
	now := time.Now()
	l.Arrival(now, 64, kvtransfer.Arrival{Origin: kvtransfer.Peer, Took: 64 * time.Microsecond})
	l.Arrival(now, 0, kvtransfer.Arrival{Origin: kvtransfer.Peer, Took: time.Second})
	l.CheckpointCopy(10 * time.Millisecond)
	l.CheckpointCopy(time.Minute)
	c := l.Costs(now)
	if c.GetLinkToken() > 2e-6 || math.Abs(c.GetCheckpointLink()-1) > 1e-9 || c.GetCheckpointCopy() < 0.01 || c.GetCheckpointCopy() > 0.015 {
		t.Errorf("the costs are %v", c)
	}
}
