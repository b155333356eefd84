package inprocess

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"

	"go.opentelemetry.io/otel/codes"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/baton/baton/gateway"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers"
	"github.com/baton/baton/workers/engine"
)

// holdAll holds every worker's calls, and returns once each has so many requests of its own. These outlast the test's faults.
func holdAll(c *cluster, all []linked, each int) (calls []*call, gates []gate) {
	for _, w := range all {
		gates = append(gates, w.holdAt(0))
	}
	for i := range each * len(all) {
		calls = append(calls, c.begin(greedy(testkit.Prompt(i, 20), 400)))
	}
	for i, w := range all {
		gates[i].await(c.t)
		c.awaitLoad(w.worker, "has its requests", holding(each))
	}
	return calls, gates
}

func TestWorkersThatDieOneAfterTheOtherEndNoRequest(t *testing.T) {
	c := newCluster(t, "", gateway.Config{Router: route.RoundRobin})
	all := c.addDecoders(3, workers.Config{})
	calls, gates := holdAll(c, all, 4)
	// No request gets a token between the two deaths.
	all[0].link.Set(testkit.Cut)
	testkit.Eventually(t, "all have moved", func() bool {
		second, third := c.presenceOf(all[1].worker).GetLoad(), c.presenceOf(all[2].worker).GetLoad()
		return second.GetRunning()+second.GetWaiting()+third.GetRunning()+third.GetWaiting() == 12
	})
	all[1].link.Set(testkit.Cut)
	for _, g := range gates {
		g.open()
	}
	twice := 0
	for _, one := range calls {
		twice += len(one.result().GetRecord().GetFallbacks()) / 2
	}
	if twice == 0 {
		t.Error("no request was on both workers")
	}
}

func TestARequestThatCrashesWorkersIsStoppedAndItsNeighboursAreNot(t *testing.T) {
	c := newCluster(t, "", gateway.Config{Router: route.RoundRobin})
	all := c.addDecoders(5, workers.Config{})
	poison := slices.Repeat([]int32{66}, 30)
	var stopped atomic.Bool
	var lost atomic.Int32
	for _, w := range all {
		w.set(hooks{compute: func(ctx context.Context, spans []engine.Span) error {
			if !slices.ContainsFunc(spans, func(s engine.Span) bool { return slices.Equal(s.Tokens, poison) }) {
				return nil
			}
			lost.Add(1)
			return harms["a crash"](ctx, w)
		}})
	}
	failures := make(chan error, 10)
	for range cap(failures) {
		go func() {
			var err error
			for err == nil && !stopped.Load() {
				_, err = c.Generate(t.Context(), greedy(seeded(20), 500))
			}
			failures <- err
		}()
	}
	for _, w := range all {
		c.awaitLoad(w.worker, "has a neighbour", func(load *batonv1.Load) bool { return load.GetRunning() > 0 })
	}
	testkit.WantError(t, c.begin(greedy(poison, 5)).failure(), "failed under this request")
	stopped.Store(true)
	for range cap(failures) {
		check(t, testkit.Receive(t, "a neighbour's end", failures))
	}
	if lost.Load() > 4 {
		t.Errorf("it took %d workers", lost.Load())
	}
}

func TestAFailedAttemptShowsInTheMetricsFromZeroAndInTheTraceWithoutOrphans(t *testing.T) {
	spans := tracetest.NewSpanRecorder()
	provider := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))
	c := newCluster(t, "", gateway.Config{Split: route.Always, Tracer: provider.Tracer("gateway")})
	c.addLinked(workers.Config{Role: roles.Prefill, Tracer: provider.Tracer("worker")})
	all := c.addDecoders(2, workers.Config{Tracer: provider.Tracer("worker")})
	c.awaitMetrics(`baton_fallbacks_total{kind="migration",model="tiny"} 0`, `baton_fallbacks_total{kind="hand_off",model="tiny"} 0`,
		`baton_attainment_total{class="interactive",model="tiny",result="failed"} 0`)
	strikeAtSteps(all, func(context.Context, linked) error { return errors.New("out of order") }, 5)
	wantMigrations(t, c.generate(greedy(seeded(100), 10)), 1, "out of order")
	testkit.Eventually(t, "every span has ended", func() bool { return len(spans.Started()) == len(spans.Ended()) })

	var attempts []codes.Code
	ended := spans.Ended()
	for _, span := range ended {
		if span.Name() == "attempt" {
			attempts = append(attempts, span.Status().Code)
		}
		// A worker that is killed loses its spans, so none of those may be a parent.
		parent := slices.IndexFunc(ended, func(s sdktrace.ReadOnlySpan) bool { return s.SpanContext().SpanID() == span.Parent().SpanID() })
		if parent >= 0 && (ended[parent].Name() == "pull KV" || ended[parent].Name() == "baton.v1.DecodeService/Decode") {
			t.Errorf("%s would be an orphan", span.Name())
		}
	}
	if !slices.Equal(attempts, []codes.Code{codes.Error, codes.Unset}) {
		t.Errorf("the attempts have the statuses %v", attempts)
	}
}
