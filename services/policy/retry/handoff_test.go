package retry

import "testing"

func TestHandOffsAreRetriedOnlyWhileAnotherCouldSucceed(t *testing.T) {
	for name, c := range map[string]struct {
		// Every end but the last must lead to another hand-off.
		ends  []HandOffEnd
		again bool
	}{
		"one failed pull":                    {[]HandOffEnd{PullFailed}, true},
		"two failed pulls":                   {[]HandOffEnd{PullFailed, PullFailed}, false},
		"a failed pull between preemptions":  {[]HandOffEnd{Preempted, PullFailed, Preempted}, true},
		"four preemptions":                   {[]HandOffEnd{Preempted, Preempted, Preempted, Preempted}, false},
		"a first failure at the fourth try":  {[]HandOffEnd{Preempted, Preempted, Preempted, PullFailed}, false},
		"no prefill worker":                  {[]HandOffEnd{NoPrefillWorker}, false},
		"KV that the engine refuses":         {[]HandOffEnd{UnusableKV}, false},
		"no prefill worker for a second try": {[]HandOffEnd{PullFailed, NoPrefillWorker}, false},
	} {
		var h HandOffs
		for i, end := range c.ends {
			if got, want := h.Ended(end), c.again || i < len(c.ends)-1; got != want {
				t.Errorf("%s: after hand-off %d, asking again is %t", name, h.Count(), got)
			}
		}
	}
}
