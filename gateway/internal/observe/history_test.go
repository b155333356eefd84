package observe

import (
	"fmt"
	"math"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/prometheus/client_golang/prometheus"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/testkit"
)

// observed runs a test on a new observer, with a fake clock.
func observed(t *testing.T, test func(*testing.T, *Observer)) {
	synctest.Test(t, func(t *testing.T) { test(t, New(Config{Registry: prometheus.NewRegistry()})) })
}

// outcome describes a request. It is not admitted if it has no class, and gets no token if it has no TTFT.
type outcome struct {
	id, key, model string
	class          policy.Class
	ttftMs         float64
	gaps           []time.Duration
	code           codes.Code
}

func (c outcome) play(t *testing.T, o *Observer) {
	_, r := o.Begin(t.Context(), Arrival{ID: c.id, Key: c.key, At: time.Now(), Operation: "chat"})
	if c.class != "" {
		r.Admitted(c.model, c.class)
	}
	if c.ttftMs > 0 {
		record := &batonv1.Record{Route: "split", TtftMs: c.ttftMs}
		p := r.FirstToken(record, 10)
		for _, gap := range c.gaps {
			p.Gap(time.Now(), gap)
		}
		p.End(record, c.gaps)
	}
	r.End(nil, status.New(c.code, ""))
}

func serve(t *testing.T, o *Observer, model string, ttftMs float64, gaps ...time.Duration) {
	outcome{id: fmt.Sprint(ttftMs), model: model, class: policy.Interactive, ttftMs: ttftMs, gaps: gaps}.play(t, o)
}

func findingsOf(a *batonv1.Activity) (text string) {
	for _, f := range a.GetFindings() {
		text += f.GetSeverity() + ": " + f.GetText() + "\n"
	}
	return text
}

func TestAWindowHasItsOwnRequests(t *testing.T) {
	observed(t, func(t *testing.T, o *Observer) {
		serve(t, o, "m", 9000)
		time.Sleep(2 * time.Minute)
		for ms := range 100 {
			serve(t, o, "m", float64(ms+1), time.Millisecond)
		}
		serve(t, o, "n", 500)
		_, stuck := o.Begin(t.Context(), Arrival{At: time.Now()})
		stuck.Admitted("m", policy.Interactive)
		time.Sleep(time.Second)

		a := o.Activity("m", "", time.Minute)
		if p := a.GetTtft().GetPercentilesMs(); math.Abs(p.GetP95()-95) > 0.5 || p.GetMax() != 100 || a.GetItl().GetCount() != 100 ||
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

func TestCalmTrafficDoesNotHideAnOverloadInTheSameWindow(t *testing.T) {
	observed(t, func(t *testing.T, o *Observer) {
		for range 500 {
			serve(t, o, "m", 3000, slices.Repeat([]time.Duration{112 * time.Millisecond}, 10)...)
		}
		time.Sleep(14 * time.Minute)
		for range 5000 {
			serve(t, o, "m", 20, slices.Repeat([]time.Duration{9 * time.Millisecond}, 10)...)
		}
		a := o.Activity("", "", LongestWindow)
		itl := a.GetItl()
		if itl.GetCount() != 55_000 || math.Abs(itl.GetPercentilesMs().GetP95()-112) > 0.6 || itl.GetMet() || a.GetTtft().GetMet() ||
			a.GetDiagnosis().GetRequests() != 275 {
			t.Errorf("the gaps are %v, and the diagnosis is %v", itl, a.GetDiagnosis())
		}
		parts := a.GetClasses()[0].GetIntervals()
		first, last := parts[0], parts[len(parts)-1]
		if len(parts) > wholeIntervals+1 || first.GetItlMs().GetP95() != 112 || first.GetRequests().GetLate() != 500 ||
			parts[1].GetItlMs() != nil || last.GetTtftMs().GetP50() != 20 || last.GetRequests().GetArrived() != 5000 {
			t.Errorf("the intervals are %v", parts)
		}
		if calm := o.Activity("", "", DefaultWindow); !calm.GetItl().GetMet() || len(calm.GetFindings()) > 0 {
			t.Errorf("five minutes have %s", findingsOf(calm))
		}
		// The overload's period is used again.
		time.Sleep(time.Minute + period)
		serve(t, o, "m", 20)
		a = o.Activity("", "", LongestWindow)
		if a.GetTtft().GetCount() != 5001 || len(a.GetFindings()) > 0 || a.GetUntil().AsTime().Sub(a.GetSince().AsTime()) != LongestWindow {
			t.Errorf("once the overload is too old, there are %d requests and %s", a.GetTtft().GetCount(), findingsOf(a))
		}
	})
}

func TestFindingsCoverEveryClassModelAndOutcome(t *testing.T) {
	const usual = 1000
	good := outcome{model: "m", class: policy.Interactive, ttftMs: 10}
	for want, c := range map[string]struct {
		count int
		outcome
	}{
		"":                                      {9, outcome{model: "m", class: policy.Interactive, ttftMs: 10, code: codes.Canceled}},
		"critical: 80 of 1,080 requests failed": {80, outcome{model: "m", class: policy.Interactive, ttftMs: 10, code: codes.Unavailable}},
		"warning: 1 of 1,001 requests failed":   {1, outcome{model: "m", class: policy.Interactive, ttftMs: 10, code: codes.Internal}},
		"critical: 2 of 1,002 requests failed":  {2, outcome{model: "m", class: policy.Batch, ttftMs: 10, code: codes.Internal}},

		"critical: 90 of 1,090 requests refused": {90, outcome{code: codes.ResourceExhausted}},
		"warning: 3 of 1,003 requests refused":   {3, outcome{code: codes.ResourceExhausted}},
		"warning: 99 of 1,099 requests invalid":  {99, outcome{code: codes.Unauthenticated}},

		"critical: The realtime class of m misses its TTFT objective of 200ms, with 3 of 3": {
			3, outcome{model: "m", class: policy.Realtime, ttftMs: 300},
		},
		"critical: The interactive class of n misses its ITL": {
			3, outcome{model: "n", class: policy.Interactive, ttftMs: 10, gaps: []time.Duration{time.Second}},
		},
	} {
		observed(t, func(t *testing.T, o *Observer) {
			for _, each := range append(slices.Repeat([]outcome{c.outcome}, c.count), slices.Repeat([]outcome{good}, usual)...) {
				each.play(t, o)
			}
			for _, class := range []policy.Class{"", policy.Interactive} {
				got := findingsOf(o.Activity("", class, DefaultWindow))
				testkit.WantText(t, got, want)
				if want == "" && got != "" {
					t.Errorf("clients that left gave %s", got)
				}
			}
		})
	}
}

func TestRequestsStayFindableInBoundedMemory(t *testing.T) {
	observed(t, func(t *testing.T, o *Observer) {
		started := time.Now()
		outcome{id: "broken", key: "a", model: "m", class: policy.Realtime, ttftMs: 5, code: codes.Unavailable}.play(t, o)
		outcome{id: "slowest", key: "b", model: "m", class: policy.Interactive, ttftMs: 900}.play(t, o)
		for i := range keptOK + 500 {
			time.Sleep(time.Millisecond)
			outcome{id: fmt.Sprint("ok-", i), key: "b", model: "m", class: policy.Interactive, ttftMs: 1}.play(t, o)
			if i < 2*keptOthers {
				outcome{id: "turned away", code: codes.ResourceExhausted}.play(t, o)
			}
		}
		for _, c := range []struct {
			query   *batonv1.ListRequestsRequest
			first   string
			matched int32
		}{
			{&batonv1.ListRequestsRequest{Result: "failed"}, "broken", 1},
			{&batonv1.ListRequestsRequest{Key: "a"}, "broken", 1},
			{&batonv1.ListRequestsRequest{Class: "realtime"}, "broken", 1},
			{&batonv1.ListRequestsRequest{Id: "roke"}, "broken", 1},
			{&batonv1.ListRequestsRequest{Id: "slowest"}, "slowest", 1},
			{&batonv1.ListRequestsRequest{Id: "ok-1000"}, "ok-1000", 1},
			{&batonv1.ListRequestsRequest{Id: "k-1000"}, "ok-10009", 11},
			{&batonv1.ListRequestsRequest{Id: "ok-100"}, "ok-10099", 110},
			{&batonv1.ListRequestsRequest{WindowSeconds: 1}, "ok-10499", 1001},
			{&batonv1.ListRequestsRequest{Result: "refused", Model: "n"}, "turned away", keptOthers + listed},
		} {
			if got := o.Requests(c.query); got.GetMatched() != c.matched || got.GetRequests()[0].GetRequestId() != c.first {
				t.Errorf("%v matches %d, from %s", c.query, got.GetMatched(), got.GetRequests()[0].GetRequestId())
			}
		}
		for result, want := range map[string]time.Duration{"failed": 0, "ok": 500 * time.Millisecond, "": time.Second} {
			if got := o.Requests(&batonv1.ListRequestsRequest{Result: result}).GetCompleteSince().AsTime().Sub(started); got != want {
				t.Errorf("the history of %q is complete after %s", result, got)
			}
		}

		for i := range 2 * maxModels {
			serve(t, o, fmt.Sprint(i), 1)
		}
		time.Sleep(time.Second)
		serve(t, o, "m", 1, append(slices.Repeat([]time.Duration{time.Millisecond}, 10*maxGapValues), time.Second)...)
		if gaps := o.Activity("m", "", time.Minute).GetRecent()[0].GetGapsMs(); len(gaps) > maxGapValues || gaps[len(gaps)-1] != 1000 {
			t.Errorf("the request shows %v", gaps)
		}
		if len(o.series) > maxModels+2 || len(o.timeSeries) > maxModels+3 || len(o.waiting) > 0 {
			t.Errorf("there are %d series of metrics and %d of figures", len(o.series), len(o.timeSeries))
		}
	})
}

func TestNoWaitIsHidden(t *testing.T) {
	observed(t, func(t *testing.T, o *Observer) {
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
