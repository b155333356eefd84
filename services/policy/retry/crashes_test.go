package retry

import (
	"fmt"
	"strings"
	"testing"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

func TestARequestIsBlamedOnlyIfItStandsOut(t *testing.T) {
	// Each word is a crash: the request's tokens so far, and a letter for each neighbour. A * means that the request was isolated,
	// and a ? that the worker had requests of another gateway.
	for crashes, want := range map[string]string{
		"5 5":                     "blamed",
		"5ab 5a":                  "suspect",
		"5ab 5":                   "suspect",
		"5? 5?":                   "suspect",
		"5ab 5a 5c":               "suspect",
		"5ab 5a 5*a":              "suspect",
		"5ab 5a 5*a 5*b":          "blamed",
		"5ab 5a 9b":               "retried",
		"1ab 2ab 3a 4b":           "retried",
		"1 2 3a 4 5":              "blamed",
		strings.Repeat("5a ", 12): "suspect",
		strings.Repeat("5a ", 13): "blamed",
	} {
		var log CrashLog
		var h History
		for i, word := range strings.Fields(crashes) {
			worker := fmt.Sprint(i)
			for _, neighbour := range strings.Trim(word[1:], "*?") {
				log.Add(start, worker, uint64(neighbour), false)
			}
			h.Add(start, Attempt{
				Worker: &batonv1.Worker{Incarnation: worker}, Failure: EngineError, Generated: int(word[0] - '0'),
				Crash: log.Add(start, worker, 0, strings.Contains(word, "?")), Isolated: strings.Contains(word, "*"),
			})
		}
		got := "retried"
		if h.Decide(Limits{Migrations: 3}) == Quarantine {
			got = "blamed"
		} else if h.IsSuspect() {
			got = "suspect"
		}
		if got != want {
			t.Errorf("after %s the request is %s, want %s", crashes, got, want)
		}
	}
}
