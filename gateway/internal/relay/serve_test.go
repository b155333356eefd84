package relay

import (
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/testkit"
)

var errCut = status.Error(codes.Unavailable, "the connection broke")

func TestAListsLaterPromptsAreDueFromWhenTheyStart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newFakeCluster(t, Config{}, "d1")
		c.ask(maxChoicesAtOnce + 1)
		first := c.allCalls()
		if len(first) != maxChoicesAtOnce {
			t.Fatalf("%d prompts run at once", len(first))
		}
		time.Sleep(time.Minute)
		first[0].messages <- lastToken(1)

		// Counted from the request's arrival, the prompt would be a minute overdue, and so ahead of any realtime request of that minute.
		objective := policy.Objectives{}.Of(policy.Interactive).TTFT
		if left := c.allCalls()[maxChoicesAtOnce].start.GetUrgency().GetTtftLeft().AsDuration(); left != objective {
			t.Errorf("the prompt is due in %s, want %s", left, objective)
		}
	})
}

func TestRetries(t *testing.T) {
	inBubble(t, map[string]func(*testing.T){
		"a stream resumes after its tokens, with a job that covers them": func(t *testing.T) {
			c := newFakeCluster(t, Config{}, "d1")
			request := c.ask(1)
			c.say(token(1))
			c.say(token(2))
			c.join("p1", "d2")
			c.cut(errCut)
			c.say(reserved())
			c.want("start local on d1, close d1, start split after [1 2] on d2, job 1 of 11 tokens to p1, lease of p1")
			c.say(lastToken(3))
			c.wantAnswer(request, []int32{1, 2, 3}, "decode on d1 failed: the connection broke")
		},
		"two dead workers end the request": func(t *testing.T) {
			c := newFakeCluster(t, Config{}, "d1", "d2", "d3")
			c.down = []string{"d1", "d2", "d3"}
			request := c.ask(1)
			c.cut(errCut)
			c.cut(errCut)
			if _, err := request.result(); api.AsError(err).Reason != api.TooManyFailures || len(c.allCalls()) != 2 {
				t.Errorf("after %d attempts the error is %v", len(c.allCalls()), err)
			}
			c.wantNoReservations()
		},
		"a second worker that dies early in the recomputation is not blamed on the request": func(t *testing.T) {
			c := newFakeCluster(t, Config{}, "d1")
			c.down = []string{"d1", "d2", "d3"}
			request := c.ask(1)
			c.say(token(1))
			c.join("d2", "d3")
			c.cut(errCut)
			c.cut(errCut)
			c.say(lastToken(2))
			completion, err := request.result()
			testkit.Check(t, err)
			if record := completion.GetRecord(); record.GetMigrations() != 1 || len(record.GetFallbacks()) != 2 {
				t.Errorf("the record is %v", record)
			}
		},
		"two broken links do not end the request": func(t *testing.T) {
			c := newFakeCluster(t, Config{}, "d1", "d2", "d3")
			request := c.ask(1)
			c.cut(errCut)
			c.cut(errCut)
			c.say(lastToken(1))
			_, err := request.result()
			testkit.Check(t, err)
		},
		"an invalid request is not retried": func(t *testing.T) {
			c := newFakeCluster(t, Config{}, "d1", "d2")
			request := c.ask(1)
			c.cut(status.Error(codes.InvalidArgument, "bad schema"))
			c.want("start local on d1, close d1")
			_, err := request.result()
			testkit.WantError(t, err, "bad schema")
		},
	})
}

func TestADrainingDecodeWorker(t *testing.T) {
	// awaitingKV brings a request on d1 to the state in which p1 has its job.
	awaitingKV := func(t *testing.T, config Config) (*fakeCluster, *client) {
		c := newFakeCluster(t, config, "p1", "d1")
		request := c.ask(1)
		c.say(reserved())
		c.want("start split on d1, job 1 of 9 tokens to p1, lease of p1")
		return c, request
	}
	inBubble(t, map[string]func(*testing.T){
		"a request that awaits its KV moves, through a whole rolling restart": func(t *testing.T) {
			c, request := awaitingKV(t, Config{})
			c.join("d2")
			c.say(leaving())
			c.say(reserved())
			c.want("cancel 1, close d1, start split on d2, job 2 of 9 tokens to p1, lease of p1")
			c.registry.Forget("d1")
			c.down = []string{"d1", "d2"}
			c.join("d3")
			c.say(leaving())
			c.say(reserved())
			c.want("cancel 2, close d2, start split on d3, job 3 of 9 tokens to p1, lease of p1")
			c.say(lastToken(1))
			c.wantAnswer(request, []int32{1}, "decode on d1 failed: it is draining", "decode on d2 failed: it is draining")
		},
		"it moves even if that makes it late, where late requests are refused": func(t *testing.T) {
			c, request := awaitingKV(t, Config{Objectives: policy.Objectives{policy.Interactive: {TTFT: time.Second, OnMiss: policy.Refuse}}})
			time.Sleep(2 * time.Second)
			c.join("d2")
			c.say(leaving())
			c.want("cancel 1, close d1, start split on d2")
			c.say(lastToken(1))
			c.wantAnswer(request, []int32{1}, "decode on d1 failed: it is draining")
		},
		"it stays, with its job, while no other worker answers": func(t *testing.T) {
			c, request := awaitingKV(t, Config{})
			c.say(leaving())
			c.want("")
			c.down = []string{"d2"}
			c.join("d2")
			c.say(leaving())
			c.want("")
			c.say(lastToken(1))
			c.wantAnswer(request, []int32{1})
		},
		"a request that had to stay is not blamed for the cuts that follow": func(t *testing.T) {
			c, request := awaitingKV(t, Config{})
			c.down = []string{"d1", "d2"}
			for _, next := range []string{"d2", "d3"} {
				c.say(leaving())
				c.registry.Forget(c.latestCall().worker)
				c.join(next)
				c.cut(errCut)
			}
			c.say(lastToken(1))
			c.wantAnswer(request, []int32{1}, "decode on d1 failed: the connection broke", "decode on d2 failed: the connection broke")
		},
		"a running stream takes its KV along": func(t *testing.T) {
			c, request := awaitingKV(t, Config{})
			c.say(token(1))
			c.join("d2")
			c.say(leaving())
			c.want("cancel 1, close d1, start local after [1] with KV from d1 on d2")
			c.say(lastToken(2))
			c.wantAnswer(request, []int32{1, 2}, "decode on d1 failed: it is draining")
		},
	})
}
