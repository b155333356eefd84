package relay

import (
	"errors"
	"testing"

	"github.com/baton/baton/services/cluster/bus"
	"github.com/baton/baton/services/policy/retry"
	"github.com/baton/baton/services/testkit"
)

func TestHandOff(t *testing.T) {
	// prefilling brings a request on d1 to the state in which p1 has its job. The other workers join only after it is routed.
	prefilling := func(t *testing.T, others ...string) (*fakeCluster, *client) {
		c := newFakeCluster(t, Config{}, "p1", "d1")
		request := c.ask(1)
		c.want("start split on d1")
		c.join(others...)
		c.say(reserved())
		c.want("job 1 of 9 tokens to p1, lease of p1")
		return c, request
	}
	inBubble(t, map[string]func(*testing.T){
		"the first token ends the job": func(t *testing.T) {
			c, request := prefilling(t)
			c.say(token(1))
			c.want("cancel 1")
			c.say(lastToken(2))
			c.want("close d1")
			c.wantAnswer(request, []int32{1, 2})
		},
		"the local route has no job": func(t *testing.T) {
			c := newFakeCluster(t, Config{}, "d1")
			request := c.ask(1)
			c.say(reserved())
			c.say(lastToken(1))
			c.want("start local on d1, close d1")
			c.wantAnswer(request, []int32{1})
		},
		"a client that leaves cancels the job": func(t *testing.T) {
			c, request := prefilling(t)
			request.leave()
			c.want("cancel 1, close d1")
			_, err := request.result()
			testkit.WantError(t, err, "canceled")
			c.wantNoReservations()
		},
		"a refused job goes to another worker": func(t *testing.T) {
			c := newFakeCluster(t, Config{}, "p1", "p2", "d1")
			c.refusals = map[string]error{"p1": errors.New("it is full")}
			request := c.ask(1)
			c.say(reserved())
			c.want("start split on d1, job 1 of 9 tokens to p1, cancel 1, job 2 of 9 tokens to p2, lease of p2")
			c.say(lastToken(1))
			c.wantAnswer(request, []int32{1}, "p1 did not take the job: it is full")
		},
		"offers are bounded": func(t *testing.T) {
			c := newFakeCluster(t, Config{}, "p1", "p2", "p3", "p4", "d1")
			full := errors.New("it is full")
			c.refusals = map[string]error{"p1": full, "p2": full, "p3": full, "p4": full}
			request := c.ask(1)
			c.say(reserved())
			c.say(lastToken(1))
			completion := testkit.Must(request.result())
			if got := completion.GetRecord().GetFallbacks(); len(got) != retry.MaxJobOffers {
				t.Errorf("the fallbacks are %q", got)
			}
			c.wantNoReservations()
		},
		"a worker that NATS does not reach gets no further job": func(t *testing.T) {
			c := newFakeCluster(t, Config{}, "p1", "d1")
			c.refusals = map[string]error{"p1": bus.ErrNoAnswer}
			c.ask(1)
			c.say(reserved())
			c.want("start split on d1, job 1 of 9 tokens to p1, cancel 1, no lease")
			c.ask(1)
			c.want("start local on d1")
		},
		"a preempted request may use the same worker again": func(t *testing.T) {
			c, request := prefilling(t)
			c.say(released(""))
			c.want("cancel 1")
			c.say(reserved())
			c.want("job 2 of 9 tokens to p1, lease of p1")
			c.say(lastToken(1))
			c.wantAnswer(request, []int32{1})
		},
		"a failed pull goes to another worker": func(t *testing.T) {
			c, request := prefilling(t, "p2")
			c.say(released("bad checksum"))
			c.say(reserved())
			c.want("cancel 1, job 2 of 9 tokens to p2, lease of p2")
			c.say(lastToken(1))
			c.wantAnswer(request, []int32{1}, "the hand-off from p1 was given up: bad checksum")
		},
		"a failed pull with no other worker leaves the prefill to decode": func(t *testing.T) {
			c, _ := prefilling(t)
			c.say(released("bad checksum"))
			c.say(reserved())
			c.want("cancel 1, no lease")
		},
		"after two failed pulls the next attempt is local": func(t *testing.T) {
			c, _ := prefilling(t, "p2")
			c.say(released("cut"))
			c.say(reserved())
			c.say(released("cut"))
			c.want("cancel 1, job 2 of 9 tokens to p2, lease of p2, cancel 2")
			c.join("p3", "d2")
			c.cut(errCut)
			c.want("close d1, start local on d2")
		},
	})
}
