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
