package inprocess

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/baton/baton/gateway"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/engine/llamacpp"
)

// pausingSpy is the spy of a prefill engine that shares its device.
type pausingSpy struct {
	*spy
	// inPause is set while the engine waits between two layers. beforePause, if set, runs first.
	inPause     atomic.Bool
	beforePause atomic.Pointer[func()]
}

func (s *pausingSpy) OnPause(pause func()) {
	pauser, _ := s.Engine.(engine.Pauser)
	pauser.OnPause(func() {
		if hook := s.beforePause.Load(); hook != nil {
			(*hook)()
		}
		s.inPause.Store(true)
		defer s.inPause.Store(false)
		pause()
	})
}

// sharing is a pair on one device.
type sharing struct {
	pair
	pauses *pausingSpy
}

// newSharing starts two workers in one loop. Nothing can reach the prefill worker's address, so every hand-off has to skip the socket.
func newSharing(t *testing.T, config gateway.Config, model string) sharing {
	config.Split = route.Always
	c := newCluster(t, model, config)
	s := sharing{pair: pair{cluster: c}}
	s.prefill = &worker{spy: &spy{ctx: t.Context()}, id: roles.Prefill}
	s.decode = &worker{spy: &spy{ctx: t.Context()}, id: roles.Decode}
	s.pauses = &pausingSpy{spy: s.prefill.spy}

	prefill := c.complete(workers.Config{Role: roles.Prefill, DrainLimit: testkit.Patience})
	link := testkit.NewLink(t, prefill.Listener.Addr().String())
	link.Set(testkit.Cut)
	prefill.Advertise = link.Address
	decode := c.complete(workers.Config{Role: roles.Decode, DrainLimit: testkit.Patience})
	e := llamacpp.Config{Model: model, Library: testkit.Library(t), CacheDir: t.TempDir(), GPUs: []int{}, Batch: 128}
	s.decode.stop = run(t, func(ctx context.Context) error {
		var opened *llamacpp.Pair
		err := workers.ServePair(ctx, func() (_ engine.Pauser, _ engine.Engine, err error) {
			opened, err = llamacpp.OpenPair(ctx, e, e)
			if err == nil {
				s.prefill.Engine = opened.Prefill()
				s.decode.Engine = opened.Decode()
			}
			return s.pauses, s.decode.spy, err
		}, prefill, decode)
		if opened != nil {
			opened.Close()
		}
		return err
	})
	testkit.Eventually(t, "both have joined", func() bool { return c.presenceOf(s.prefill) != nil && c.presenceOf(s.decode) != nil })
	s.prefill.forgetWarmUp()
	s.decode.forgetWarmUp()
	return s
}

func TestAHandOffOnOneDeviceEqualsOneOverASocket(t *testing.T) {
	for _, kind := range testkit.Kinds() {
		t.Run(string(kind), func(t *testing.T) {
			model := testkit.Tiny{Kind: kind}.Write(t)
			s := newSharing(t, gateway.Config{}, model)
			apart := newPair(t, llamacpp.Config{Model: model, Batch: 128})
			for _, length := range []int{2, 65, 300} {
				got := s.generate(greedy(seeded(length), 12))
				wantSplit(t, got)
				wantSameAnswer(t, got, apart.generate(greedy(seeded(length), 12)))
				if got.GetRecord().GetStagesMs().GetPrefill() <= 0 {
					t.Errorf("the record is %v", got.GetRecord())
				}
			}
			s.awaitIdle(s.prefill, s.decode)
		})
	}
}

func TestStreamsStepBetweenTheLayersOfAPrefill(t *testing.T) {
	// No step can meet this objective, so one is due whenever prefill has had as much time as a step.
	objectives := policy.Objectives{policy.Interactive: {TTFT: time.Second, ITL: time.Microsecond}}
	s := newSharing(t, gateway.Config{Objectives: objectives}, testkit.Tiny{Context: 8192}.Write(t))
	var stepsInPauses atomic.Int64
	s.decode.set(hooks{compute: func(context.Context, []engine.Span) error {
		if s.pauses.inPause.Load() {
			stepsInPauses.Add(1)
		}
		return nil
	}})
	stream := s.begin(greedy(seeded(10), 7000))
	testkit.Eventually(t, "the stream steps between two layers", func() bool {
		wantSplit(t, s.generate(greedy(seeded(500), 1)))
		return stepsInPauses.Load() > 0
	})
	stream.leave()
	s.awaitIdle(s.prefill, s.decode)
}

// holdInPause stops the pair's loop at the start of the prefill's next pause, until the result is called.
func (s sharing) holdInPause(request *batonv1.GenerateRequest) (long *call, resume func()) {
	reached, resumed := make(chan struct{}), make(chan struct{})
	s.pauses.beforePause.Store(new(func() {
		s.pauses.beforePause.Store(nil)
		close(reached)
		select {
		case <-resumed:
		case <-s.t.Context().Done():
		}
	}))
	long = s.begin(request)
	testkit.Receive(s.t, "a pause", reached)
	return long, func() { close(resumed) }
}

func TestAShortPromptGetsInBetweenTheLayersOfALongOne(t *testing.T) {
	s := newSharing(t, gateway.Config{}, testkit.Tiny{}.Write(t))
	relaxed := greedy(seeded(900), 2)
	relaxed.ServiceTier = "batch"
	long, resume := s.holdInPause(relaxed)
	var computedAtFirstCall atomic.Int64
	s.decode.set(hooks{compute: func(context.Context, []engine.Span) error {
		if s.pauses.inPause.Load() {
			computedAtFirstCall.CompareAndSwap(0, int64(s.prefill.counts().computed))
		}
		return nil
	}})
	// One token needs no prefill job, so this prompt stays on the decode worker.
	short := s.begin(greedy(seeded(1), 1))
	s.awaitLoad(s.decode, "has both", holding(2))
	resume()
	short.result()
	wantSplit(t, long.result())
	if computed := computedAtFirstCall.Load(); computed != 128 {
		t.Errorf("the short prompt ran after %d tokens of the long one had begun, and not inside its first chunk", computed)
	}
}

func TestWorkersOnOneDeviceReportTheSameSpeed(t *testing.T) {
	s := newSharing(t, gateway.Config{}, testkit.Tiny{}.Write(t))
	wantSplit(t, s.generate(greedy(seeded(900), 2)))
	testkit.Eventually(t, "the costs agree", func() bool {
		prefill, decode := s.presenceOf(s.prefill).GetCosts(), s.presenceOf(s.decode).GetCosts()
		return prefill.GetChunkToken() > 0 && prefill.GetChunkToken() == decode.GetChunkToken()
	})
}

func TestAPrefillOnOneDeviceEndsWhenItsClientLeaves(t *testing.T) {
	s := newSharing(t, gateway.Config{}, testkit.Tiny{}.Write(t))
	long, resume := s.holdInPause(greedy(seeded(900), 2))
	s.awaitLoad(s.prefill, "has the job", holding(1))
	long.leave()
	s.awaitLoad(s.prefill, "has dropped the job", holding(0))
	resume()
	s.awaitIdle(s.prefill, s.decode)
	if computed := s.prefill.counts().computed; computed > 128 {
		t.Errorf("%d tokens were computed", computed)
	}
	wantSplit(t, s.generate(greedy(seeded(200), 2)))
}

func TestADrainingPairFinishesItsRequests(t *testing.T) {
	s := newSharing(t, gateway.Config{}, testkit.Tiny{}.Write(t))
	long, resume := s.holdInPause(greedy(seeded(900), 50))
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		s.decode.stop()
	}()
	testkit.Eventually(t, "both drain", func() bool {
		return s.presenceOf(s.prefill).GetDraining() != "" && s.presenceOf(s.decode).GetDraining() != ""
	})
	resume()
	wantSplit(t, long.result())
	testkit.Receive(t, "the pair to stop", stopped)
}
