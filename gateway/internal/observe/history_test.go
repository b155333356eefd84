package observe

import (
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/prometheus/client_golang/prometheus"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
)

func serve(t *testing.T, o *Observer, model, route string, ttftMS float64, gaps ...time.Duration) {
	_, r := o.Begin(t.Context(), Arrival{ID: fmt.Sprint(ttftMS), At: time.Now(), Operation: "chat"})
	r.Admitted(model, policy.Interactive)
	record := &batonv1.Record{Route: route, TtftMs: ttftMS}
	p := r.FirstToken(record, 10)
	for _, gap := range gaps {
		p.Gap(time.Now(), gap)
	}
	p.End(record, gaps)
	r.End(nil, nil)
}

func TestAWindowHasItsOwnRequests(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		o := New(Config{Registry: prometheus.NewRegistry()})
		serve(t, o, "m", "local", 9000)
		time.Sleep(2 * time.Minute)
		for ms := range 100 {
			serve(t, o, "m", "split", float64(ms+1), time.Millisecond)
		}
		serve(t, o, "n", "split", 500)
		_, stuck := o.Begin(t.Context(), Arrival{At: time.Now()})
		stuck.Admitted("m", policy.Interactive)
		time.Sleep(time.Second)

		a := o.Activity("m", "", time.Minute)
		if p := a.GetTtft().GetPercentilesMs(); p.GetP95() != 95 || p.GetMax() != 100 || a.GetItl().GetCount() != 100 ||
			a.GetWaiting() != 1 || a.GetLongestWaitMs() != 1000 ||
			a.GetSlowest()[0].GetRequestId() != "100" || a.GetRecent()[1].GetRequestId() != "99" || len(a.GetSlowest()) > listed {
			t.Errorf("a minute of one model is %v", a)
		}
		a = o.Activity("", "", DefaultWindow)
		sum := int32(0)
		for _, count := range a.GetTtft().GetBins() {
			sum += count
		}
		if sum != 102 || a.GetSlowest()[0].GetRequestId() != "9000" || a.GetSlowest()[1].GetRequestId() != "500" {
			t.Errorf("five minutes of all are %v", a)
		}
		a = o.Activity("", policy.Batch, DefaultWindow)
		if a.GetTtft().GetCount() != 0 || a.GetDiagnosis() != nil || a.GetItl().ObjectiveMs != nil || len(a.GetRecent())+len(a.GetSlowest()) > 0 {
			t.Errorf("another class has %v", a)
		}
	})
}

func TestAnObserverStaysBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		o := New(Config{Registry: prometheus.NewRegistry()})
		serve(t, o, "m", "local", 9000)
		for range 3 * keptFirsts {
			time.Sleep(time.Second / 10)
			serve(t, o, "m", "split", 1)
		}
		// The rare route's one request is older than the other route's oldest.
		if ttft := o.Activity("", "", LongestWindow).GetTtft(); ttft.GetCount() != keptFirsts || ttft.GetPercentilesMs().GetMax() != 1 {
			t.Errorf("the distribution is %v", ttft)
		}
		for i := range 2 * maxModels {
			time.Sleep(period)
			serve(t, o, fmt.Sprint(i), "split", 1)
		}
		serve(t, o, "m", "split", 1, append(slices.Repeat([]time.Duration{time.Millisecond}, 10*keptGaps), time.Second)...)
		a := o.Activity("m", "", time.Minute)
		gaps := a.GetRecent()[0].GetGapsMs()
		if len(gaps) > maxGapValues || gaps[len(gaps)-1] != 1000 || a.GetItl().GetCount() != keptGaps {
			t.Errorf("%d gaps are kept, and the request shows %v", a.GetItl().GetCount(), gaps)
		}
		periods := o.finished[labels{model: "m", class: "interactive"}].periods
		if len(o.series) > maxModels+2 || len(o.finished) > maxModels+2 || len(periods) > 100 || len(o.waiting) > 0 {
			t.Errorf("there are %d series and %d histories", len(o.series), len(o.finished))
		}
	})
}

func TestNoWaitIsHidden(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		o := New(Config{Registry: prometheus.NewRegistry()})
		begin := func() *Request {
			_, r := o.Begin(t.Context(), Arrival{At: time.Now()})
			r.Admitted("m", policy.Interactive)
			return r
		}
		end := func(after time.Duration, code codes.Code) *batonv1.Activity {
			r := begin()
			time.Sleep(after)
			r.End(nil, status.New(code, ""))
			return o.Activity("", "", time.Minute)
		}
		several := begin()
		for _, ms := range []float64{10, 900, 20} {
			record := &batonv1.Record{TtftMs: ms}
			several.FirstToken(record, 10).End(record, nil)
		}
		several.End(nil, nil)
		end(0, codes.InvalidArgument)
		a := end(time.Second/2, codes.Canceled)
		if !a.GetTtft().GetMet() || a.GetUnanswered() > 0 || a.GetSlowest()[0].GetRecord().GetTtftMs() != 900 {
			t.Errorf("before any token was overdue, the activity is %v", a)
		}
		end(0, codes.ResourceExhausted)
		a = end(3*time.Second, codes.Canceled)
		if a.GetTtft().GetMet() || a.GetUnanswered() != 2 || a.GetLongestUnansweredMs() != 3000 {
			t.Errorf("the activity is %v", a)
		}
	})
}
