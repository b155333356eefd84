package policy

import (
	"testing"
	"time"
)

func TestAllowance(t *testing.T) {
	at := func(seconds int) time.Time { return time.Unix(int64(1000+seconds), 0) }
	a := Allowance{PerMinute: 60}
	for _, step := range []struct{ second, spend, wait int }{
		{0, 59, 0}, {0, 1, 1}, {1, 0, 0}, // a minute's worth at once, then one each second
		{1, 31, 31}, {1, -30, 1}, // overdrawn, and given back
		{1000, 60, 1}, // idling saves up no more than a minute's worth
		{999, 0, 1},   // a clock that goes back gives nothing
	} {
		a.Spend(at(step.second), step.spend)
		if got := a.Wait(at(step.second)).Round(time.Millisecond); got != time.Duration(step.wait)*time.Second {
			t.Errorf("%+v: the wait is %s", step, got)
		}
	}
}

func TestDeepDebtSlowsToTheRateAndGrowsNoFurther(t *testing.T) {
	a := Allowance{PerMinute: 1200}
	var start time.Time
	now := start
	for spent := 1; spent <= 2400+1200; spent++ {
		pause := a.SpendPaced(now, 1)
		if spent <= 2400 && pause > 0 {
			t.Fatalf("token %d pauses for %s", spent, pause)
		}
		now = now.Add(pause)
	}
	if took := now.Sub(start); took < 59*time.Second || took > time.Minute || a.Wait(now) > 61*time.Second {
		t.Errorf("a minute's tokens took %s, and the debt lasts %s", took, a.Wait(now))
	}
}
