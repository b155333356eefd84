package observe

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/testkit"
)

func join(o *Observer, id, role string) *batonv1.Worker {
	w := &batonv1.Worker{Id: id, Incarnation: id + "/1", Role: role, Model: "m"}
	o.Fleet().Joined(w, role == roles.Decode)
	return w
}

func changed(w, changes *batonv1.Worker) *batonv1.Worker {
	w = proto.CloneOf(w)
	proto.Merge(w, changes)
	return w
}

func routed(t *testing.T, o *Observer, id string, to *batonv1.Worker) (*Request, *Path) {
	_, r := o.Begin(t.Context(), Arrival{ID: id, At: time.Now()})
	r.Admitted("m", policy.Batch)
	path := r.Path()
	path.Routed(to)
	return r, &path
}

// wantEvents compares all events but joins, the earliest first.
func wantEvents(t *testing.T, o *Observer, want ...string) {
	t.Helper()
	var got []string
	for _, e := range slices.Backward(o.Activity("m", "", DefaultWindow).GetWorkerEvents()) {
		lasted := "on"
		if e.GetEnded() != nil {
			lasted = e.GetEnded().AsTime().Sub(e.GetAt().AsTime()).String()
		}
		if e.GetKind() != joined {
			got = append(got, fmt.Sprintf("%s %s %s %d+%d%s %s",
				e.GetWorker(), e.GetKind(), lasted, e.GetMovedRequests(), e.GetFailedRequests(), e.GetRequestIds(), e.GetCause()))
		}
	}
	if !slices.EqualFunc(got, want, strings.HasPrefix) {
		t.Errorf("the events are\n%s", strings.Join(got, "\n"))
	}
}

func TestADeathHasItsCauseAndItsRequests(t *testing.T) {
	observed(t, func(t *testing.T, o *Observer) {
		f, a, b := o.Fleet(), join(o, "a", roles.Decode), join(o, "b", roles.Decode)
		early, earlyPath := routed(t, o, "early", a)
		_, latePath := routed(t, o, "late", a)
		_, preemptedPath := routed(t, o, "preempted", a)
		broken, _ := routed(t, o, "broken", a)
		preemptedPath.Preempted()
		preemptedPath.Routed(b)
		earlyPath.Routed(b)
		f.Unreachable(a, errors.New("connection reset"))
		f.Left(a, Died, "its process ended")
		f.Joined(a, true)
		latePath.Routed(b)
		broken.End(nil, status.New(codes.Unavailable, ""))
		early.End(nil, nil)
		wantEvents(t, o, "a died on 2+1[early late broken] its process ended")

		time.Sleep(3 * time.Second)
		f.Joined(changed(a, &batonv1.Worker{Incarnation: "a/2", Restarts: 1, LastError: "signal: killed"}), true)
		wantEvents(t, o, "a died 3s 2+1[early late broken] signal: killed", "a restarted 0s 0+0[] restart 1, after signal: killed")
		testkit.WantText(t, findingsOf(o.Activity("", "", time.Minute)), "warning: Worker a died.")
		if found := o.Requests(&batonv1.ListRequestsRequest{Result: moved}); found.GetMatched() != 1 {
			t.Errorf("the requests that moved are %v", found)
		}
		time.Sleep(DefaultWindow + period)
		wantEvents(t, o)
	})
}

func TestAFreezeADrainAndAnOutageShow(t *testing.T) {
	observed(t, func(t *testing.T, o *Observer) {
		f, a := o.Fleet(), join(o, "a", roles.Decode)
		join(o, "p", roles.Prefill)
		step := func(change func(), served bool) {
			t.Helper()
			time.Sleep(time.Second)
			change()
			if got := findingsOf(o.Activity("", "", time.Minute)); strings.Contains(got, "critical: No worker can serve m.") == served {
				t.Errorf("the findings are %s", got)
			}
		}
		step(func() { f.Unreachable(a, context.DeadlineExceeded) }, false)
		step(func() { f.Reachable(a) }, true)
		step(func() { f.Left(a, Lost, "it fell silent") }, false)
		step(func() { f.Joined(a, true) }, true)
		step(func() { f.Reported(changed(a, &batonv1.Worker{Draining: "XID 79"}), nil) }, false)
		step(func() { f.Left(a, Stopped, "it shut down") }, false)
		wantEvents(t, o, "a unresponsive 1s 0+0[] it does not answer pings", "a recovered", "a lost 1s", "a recovered",
			"a draining 1s 0+0[] XID 79", "a stopped")
	})
}

func TestFrequentBorrowingIsOneEventAndPushesNoDeathOut(t *testing.T) {
	observed(t, func(t *testing.T, o *Observer) {
		f, p := o.Fleet(), join(o, "p", roles.Prefill)
		f.Left(join(o, "d", roles.Decode), Died, "")
		for _, id := range []string{"one", "two"} {
			time.Sleep(time.Second)
			_, path := routed(t, o, id, p)
			time.Sleep(time.Second)
			path.MovedBack()
			f.Reported(p, nil)
		}
		wantEvents(t, o, "d died", "p borrowed 3s 2+0[one two] it took streams")
		for i := range 2 * keptEvents {
			w := &batonv1.Worker{Incarnation: fmt.Sprint(i), Model: "m", Load: &batonv1.Load{Borrowed: 1}}
			f.live[w.GetIncarnation()] = &watchedWorker{Worker: w, model: f.byModel["m"]}
			f.Reported(w, nil)
		}
		testkit.WantText(t, findingsOf(o.Activity("", "", time.Minute)), "Worker d died.")
	})
}

func TestADiagnosisUsesTheQueuesOfTheRequestsOwnWait(t *testing.T) {
	observed(t, func(t *testing.T, o *Observer) {
		full := changed(join(o, "d", roles.Decode),
			&batonv1.Worker{Capacity: &batonv1.Capacity{Slots: 2}, Load: &batonv1.Load{Running: 2, Waiting: 1}})
		pending := []*batonv1.Pending{{Class: int32(batonv1.Class_CLASS_BATCH)}}
		o.Fleet().Reported(full, &batonv1.Work{Streams: 2, Pending: pending})
		time.Sleep(time.Minute)
		o.Fleet().Reported(full, &batonv1.Work{AwaitedTokens: 100, Pending: pending})
		r, _ := routed(t, o, "waits", full)
		time.Sleep(2 * time.Second)
		r.FirstToken(&batonv1.Record{TtftMs: 2000, StagesMs: &batonv1.Stages{Queue: new(2000.0)}}, 10)
		if d := o.Activity("", "", time.Minute).GetDiagnosis(); d.GetCause() != "prefill_backlog" {
			t.Errorf("the diagnosis is %v", d)
		}
	})
}
