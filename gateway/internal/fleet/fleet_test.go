package fleet

import (
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/bus"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/testkit"
)

func newRegistry(expected ...string) *Registry {
	return NewRegistry(slog.New(slog.DiscardHandler), expected, func([]*batonv1.Worker) {})
}

// presence is that of a warm worker of the model "m", whose incarnation and address are its id.
func presence(id, role string) *batonv1.Presence {
	return &batonv1.Presence{Worker: &batonv1.Worker{Id: id, Incarnation: id, Address: id, Role: role, Model: "m"}}
}

func wantWorkers(t *testing.T, what string, workers []*batonv1.Worker, incarnations ...string) {
	t.Helper()
	var got []string
	for _, w := range workers {
		got = append(got, w.GetIncarnation())
	}
	if !slices.Equal(got, incarnations) {
		t.Errorf("%s: %q, want %q", what, got, incarnations)
	}
}

func TestAWorkerTakesWorkFromWhenItIsWarmUntilItDrains(t *testing.T) {
	r := newRegistry()
	p := presence("d", roles.Decode)
	p.Loading = true
	r.Update(p)
	wantWorkers(t, "while loading", r.Workers())
	if models := r.Models(); len(models) != 1 || !models[0].GetLoading() {
		t.Errorf("while loading, the models are %v", models)
	}

	r.Update(presence("d", roles.Decode))
	wantWorkers(t, "decoders when warm", r.Decoders("m"), "d")

	p = presence("d", roles.Decode)
	p.Worker.Draining = "SIGTERM"
	r.Update(p)
	wantWorkers(t, "decoders while draining", r.Decoders("m"))
	wantWorkers(t, "workers while draining", r.Workers(), "d")

	p.Leaving = true
	r.Update(p)
	wantWorkers(t, "after leaving", r.Workers())
	if !r.Knows("m") || len(r.Models()) > 0 {
		t.Errorf("after leaving, the known models are %q and the served ones %v", r.Known(), r.Models())
	}
}

func TestANewProcessReplacesTheOneAtItsAddress(t *testing.T) {
	r := newRegistry()
	r.Update(presence("d", roles.Decode))
	restarted := presence("d", roles.Decode)
	restarted.Worker.Incarnation = "again"
	r.Update(restarted)
	wantWorkers(t, "workers", r.Workers(), "again")
}

func TestPingsKeepAWorkerThatNATSDoesNotReach(t *testing.T) {
	r := newRegistry()
	r.Update(presence("answers", roles.Decode))
	r.Update(presence("silent", roles.Decode))
	wantWorkers(t, "new workers to ping", r.Tick(), "answers", "silent")
	r.Pinged("answers", nil)
	wantWorkers(t, "to ping before NATS counts as lost", r.Tick(), "silent")
	for range forgetTicks - 2 {
		wantWorkers(t, "to ping without NATS", r.Tick(), "answers", "silent")
		r.Pinged("answers", nil)
	}
	r.Tick()
	wantWorkers(t, "workers", r.Workers(), "answers")
}

func TestAWorkerIsSuspectUntilItAnswersAPing(t *testing.T) {
	r := newRegistry()
	r.Update(presence("d", roles.Decode))
	r.Pinged("d", nil)
	r.Suspect("d", errors.New("refused"))
	r.Update(presence("d", roles.Decode))
	if got := r.Suspects(); !slices.Equal(got, []string{"d"}) {
		t.Errorf("after a presence, the suspects are %q", got)
	}
	wantWorkers(t, "to ping", r.Tick(), "d")
	r.Pinged("d", nil)
	if got := r.Suspects(); len(got) > 0 {
		t.Errorf("after a ping, the suspects are %q", got)
	}
}

func TestAMissedCacheReportAsksForOneSnapshotInAHeartbeat(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRegistry()
		for _, step := range []struct {
			after     time.Duration
			number    uint64
			full, ask bool
		}{
			{number: 1, full: true},
			{number: 2},
			{number: 4, ask: true},
			{number: 5},
			{after: bus.Heartbeat, number: 6, ask: true},
			{after: bus.Heartbeat, number: 7, full: true},
		} {
			time.Sleep(step.after)
			p := presence("d", roles.Decode)
			p.Cache = &batonv1.CacheReport{Number: step.number, Snapshot: step.full}
			if got := r.Update(p); got != step.ask {
				t.Errorf("after report %d, asking is %t", step.number, got)
			}
		}
	})
}

func TestAwaitLoaded(t *testing.T) {
	for name, c := range map[string]struct {
		event func(*Registry)
		want  bool
	}{
		"a decode worker joins":    {func(r *Registry) { r.Update(presence("d", roles.Decode)) }, true},
		"its start is given up":    {func(r *Registry) { r.Expect("m", false) }, true},
		"only a prefill one joins": {func(r *Registry) { r.Update(presence("p", roles.Prefill)) }, false},
	} {
		synctest.Test(t, func(t *testing.T) {
			r := newRegistry("m")
			time.AfterFunc(time.Second, func() { c.event(r) })
			if got := r.AwaitLoaded(t.Context(), time.Minute, "m"); got != c.want {
				t.Errorf("%s: got %t", name, got)
			}
		})
	}
}

// loadsOf describes the router's view as "id:requests/unreported" for each worker.
func loadsOf(r *Reservations) (loads string) {
	_, _ = r.Reserve("m", 0, func(view route.View) (route.Plan, error) {
		for _, c := range slices.Concat(view.Prefillers, view.Decoders) {
			loads += fmt.Sprintf("%s:%d/%d ", c.GetId(), c.Requests, len(c.Unreported))
		}
		loads += fmt.Sprintf("peers:%d", view.PeerGateways)
		return route.Plan{}, errors.New("only looking")
	})
	return loads
}

func TestAReservationCountsUntilItIsReportedOrReleased(t *testing.T) {
	registry := newRegistry()
	r := NewReservations(registry)
	registry.Update(presence("p", roles.Prefill))
	registry.Update(presence("d", roles.Decode))
	split := func(view route.View) (route.Plan, error) {
		return route.Plan{Prefill: route.Assignment{Candidate: view.Prefillers[0]}, Decode: route.Assignment{Candidate: view.Decoders[0]}}, nil
	}
	first := testkit.Must(r.Reserve("m", 1, split))
	second := testkit.Must(r.Reserve("m", 2, split))
	reportsFirst := presence("d", roles.Decode)
	reportsFirst.Work = &batonv1.Work{Pending: []*batonv1.Pending{{Ticket: 1}}}

	for _, step := range []struct {
		name string
		do   func()
		want string
	}{
		{"reserving", func() {}, "p:2/2 d:2/2 peers:0"},
		{"a report of the first", func() { registry.Update(reportsFirst) }, "p:2/2 d:2/1 peers:0"},
		{"the second's first token", second.PrefillDone, "p:1/1 d:2/0 peers:0"},
		{"the second's next token", second.PrefillDone, "p:1/1 d:2/0 peers:0"},
		{"the first's end", first.Release, "p:0/0 d:1/0 peers:0"},
		{"the first's end again", first.Release, "p:0/0 d:1/0 peers:0"},
		{"a job that NATS lost", func() { registry.MarkOffBus("p") }, "d:1/0 peers:0"},
		{"the decode worker's end", func() { registry.Forget("d") }, "peers:0"},
		{"the second's end", second.Release, "peers:0"},
	} {
		step.do()
		if got := loadsOf(r); got != step.want {
			t.Errorf("after %s the view is %q, want %q", step.name, got, step.want)
		}
	}
	if len(r.loads) > 0 {
		t.Errorf("%d loads are left", len(r.loads))
	}
}

func TestAPeerGatewayCountsUntilItFallsSilent(t *testing.T) {
	r := NewReservations(newRegistry())
	r.SeePeer("other")
	for range forgetTicks {
		r.Tick()
	}
	testkit.WantText(t, loadsOf(r), "peers:1")
	r.Tick()
	testkit.WantText(t, loadsOf(r), "peers:0")
}

func TestReplicaAdviceFollowsTheWorkersTotals(t *testing.T) {
	// The load is four seconds of prefill each second. A fleet that does not split needs that many more decode workers instead.
	for split, want := range map[route.Split]string{route.Auto: "prefill 1/5 decode 1/1 ", route.Never: "prefill 1/0 decode 1/5 "} {
		registry := newRegistry()
		a := NewAutoscaler(registry, split, nil)
		registry.Update(presence("d", roles.Decode))
		for second := range 100 {
			p := presence("p", roles.Prefill)
			// The totals from before this gateway's first report are not recent load.
			p.Work = &batonv1.Work{Totals: &batonv1.Totals{Prompts: 100 * int64(second), PrefillSeconds: 1e6 + 4*float64(second)}}
			registry.Update(p)
			a.Tick(time.Unix(int64(second), 0))
		}
		got := ""
		for _, r := range a.Replicas() {
			got += fmt.Sprintf("%s %d/%d ", r.GetRole(), r.GetReady(), r.GetDesired())
		}
		if got != want {
			t.Errorf("with --split %s, ready/desired are %q, want %q", split, got, want)
		}
	}
}
