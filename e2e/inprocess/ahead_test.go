package inprocess

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/baton/baton/gateway"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers"
	"github.com/baton/baton/workers/engine/llamacpp"
	"github.com/baton/baton/workers/engine/sim"
)

func (c *cluster) prefillAhead(ctx context.Context, tokens []int32) <-chan *batonv1.PrefillResponse {
	done := make(chan *batonv1.PrefillResponse, 1)
	go func() {
		response, err := c.Prefill(ctx, &batonv1.PrefillRequest{PromptTokenIds: tokens})
		if err != nil {
			response = &batonv1.PrefillResponse{Dropped: "error: " + err.Error()}
		}
		done <- response
	}()
	return done
}

func (c *cluster) awaitPrefilled(count int) {
	c.t.Helper()
	testkit.Eventually(c.t, "a prefill ahead", func() bool {
		return strings.Contains(c.get("/metrics").body, fmt.Sprintf(`baton_prefill_ahead_total{model="tiny",result="prefilled"} %d`, count))
	})
}

func TestAPrefilledChatComputesOnlyWhatCameLater(t *testing.T) {
	for _, kind := range []testkit.Kind{testkit.Dense, testkit.Hybrid} {
		for _, split := range []route.Split{route.Never, route.Always} {
			c := newCaching(t, gateway.Config{Split: split})
			e := checkpointModel(t, kind)
			all := []*worker{c.addSlow(workers.Config{Role: roles.Prefill}, e), c.addSlow(workers.Config{Role: roles.Decode}, e)}
			begun := numbered("a", 400)
			testkit.WantText(t, c.post("/baton/v1/prefill", `{"messages": [{"role": "user", "content": "`+begun+`"}]}`).body, "true")
			c.awaitReported(all...)
			got := overGRPC(t, c, ask{both: `"messages": [{"role": "user", "content": "` + begun + ` and more"}]`, parameters: `"max_tokens": 1`},
				false)
			if hits := got.record.GetCache(); hits.GetMemoryTokens()+hits.GetPeerTokens() < int32(len(begun)) {
				t.Errorf("%s, split %s: %v of %d tokens were cached", kind, split, hits, got.Prompt)
			}
			// A prefill ahead is no request.
			testkit.WantText(t, c.get("/metrics").body, `baton_requests_total{class="interactive",model="tiny",outcome="ok"} 1`)
		}
	}
}

func TestAPrefillAheadYieldsToRealRequests(t *testing.T) {
	c := newCaching(t, gateway.Config{})
	w := c.add(workers.Config{Role: roles.Decode}, tiny(t))

	held := w.holdAt(0)
	ahead := c.prefillAhead(t.Context(), testkit.Prompt(1, 500))
	engineCall := held.await(t)
	request := c.begin(greedy(testkit.Prompt(2, 100), 2))
	testkit.WantText(t, testkit.Receive(t, "the response", ahead).GetDropped(), "no idle capacity")
	testkit.Receive(t, "the end of the engine's call", engineCall.Done())
	held.open()
	request.result()

	held = w.holdAt(0)
	request = c.begin(greedy(testkit.Prompt(3, 100), 2))
	held.await(t)
	testkit.WantText(t, testkit.Receive(t, "the response", c.prefillAhead(t.Context(), testkit.Prompt(4, 100))).GetDropped(),
		"no idle capacity")
	held.open()
	request.result()
	c.awaitIdle(w)
}

func TestAPrefillAheadCountsTowardItsKeysLimits(t *testing.T) {
	c := newCaching(t, gateway.Config{Keys: []gateway.Key{
		{Secret: "tokens", Limits: gateway.Limits{TokensPerMinute: 5}},
		{Secret: "requests", Limits: gateway.Limits{RequestsPerMinute: 1}},
		{Secret: "one", Limits: gateway.Limits{Concurrency: 1}},
	}})
	w := c.add(workers.Config{Role: roles.Decode}, tiny(t))
	for _, key := range []string{"tokens", "requests"} {
		for _, want := range []int{http.StatusOK, http.StatusTooManyRequests} {
			if got := c.send(http.MethodPost, "/baton/v1/prefill", "{"+hello+"}", key); got.status != want {
				t.Errorf("the key %s got %s", key, got.body)
			}
		}
	}

	c.awaitIdle(w)
	ctx := metadata.AppendToOutgoingContext(t.Context(), "x-api-key", "one")
	held := w.holdAt(0)
	ahead := c.prefillAhead(ctx, testkit.Prompt(1, 100))
	held.await(t)
	testkit.WantText(t, testkit.Receive(t, "the response", c.prefillAhead(ctx, testkit.Prompt(2, 100))).GetDropped(), "1 requests at once")
	// This needs no engine, and so ends while the engine is held.
	testkit.Must(c.Tokenize(ctx, &batonv1.TokenizeRequest{Prompt: "a"}))
	testkit.WantText(t, testkit.Receive(t, "the response", ahead).GetDropped(), "the same key needed its place")
	held.open()
}

func TestAPrefillAheadSaysWhyItCannotWork(t *testing.T) {
	c := newCluster(t, "", gateway.Config{Sharing: "off"})
	c.add(workers.Config{Role: roles.Decode}, tiny(t))
	testkit.WantText(t, c.post("/baton/v1/prefill", `{"prompt": "a"}`).body, "the prefix cache is off")
	c = newCaching(t, gateway.Config{})
	c.add(workers.Config{Role: roles.Decode}, tiny(t))
	for _, fields := range []string{"", `"prompt": "a", ` + hello, `"prompt": "` + strings.Repeat("a", 1025) + `"`} {
		if got := c.post("/baton/v1/prefill", "{"+fields+"}"); got.status != http.StatusBadRequest {
			t.Errorf("%.40s got %s", fields, got.body)
		}
	}
}

type liveChat = grpc.BidiStreamingClient[batonv1.ChatUpdate, batonv1.Event]

func (c *cluster) chatAhead(updates ...string) liveChat {
	stream := testkit.Must(c.ChatAhead(c.t.Context()))
	update(c.t, stream, updates...)
	return stream
}

func update(t *testing.T, stream liveChat, updates ...string) {
	for _, text := range updates {
		u := new(batonv1.ChatUpdate)
		check(t, protojson.Unmarshal([]byte("{"+text+"}"), u))
		// If the send fails, the next receive says why.
		_ = stream.Send(u)
	}
}

func TestALiveChatIsPrefilledAsItIsTypedAndAnsweredAtItsCommit(t *testing.T) {
	const parameters = `"max_tokens": 8, "temperature": 0, "ignore_eos": true`
	c := newCaching(t, gateway.Config{})
	w := c.addSim(workers.Config{Role: roles.Decode}, sim.Config{})
	first, wrong, second := numbered("a", 200), numbered("b", 100), numbered("c", 100)
	stream := c.chatAhead(`"start": {"messages": [{"role": "user", "content": "` + first + `"}], "parameters": {` + parameters + "}}")
	c.awaitPrefilled(1)
	update(t, stream, `"append": "`+wrong+`"`)
	c.awaitPrefilled(2)
	update(t, stream, `"revise": "`+first+second+`"`)
	c.awaitPrefilled(3)
	c.awaitIdle(w)
	committed := time.Now()
	update(t, stream, `"append": "?"`, `"commit": {}`)

	got := outcome{Status: http.StatusOK}
	for got.record == nil {
		got.addEvent(t, testkit.Must(stream.Recv()))
	}
	want := overGRPC(t, coldAnswers(t),
		ask{both: `"messages": [{"role": "user", "content": "` + first + second + `?"}]`, parameters: parameters}, true)
	if got.describe() != want.describe() || got.record.GetCache().GetMemoryTokens() < got.Prompt-15 {
		t.Errorf("got %s with %v, and want %s", got.describe(), got.record, want.describe())
	}
	if got.record.GetTtftMs() > time.Since(committed).Seconds()*1000 {
		t.Errorf("a TTFT of %g ms began before the commit", got.record.GetTtftMs())
	}
}

func TestALiveChatRefusesUpdatesOutOfOrder(t *testing.T) {
	c := newCaching(t, gateway.Config{OpenLimits: gateway.Limits{Concurrency: 1}})
	w := c.addSim(workers.Config{Role: roles.Decode}, sim.Config{})
	const start = `"start": {` + hello + "}"
	for _, row := range []struct {
		updates []string
		want    codes.Code
	}{
		{[]string{`"commit": {}`}, codes.InvalidArgument},
		{[]string{`"start": {}`}, codes.InvalidArgument},
		{[]string{`"start": {"model": "gpt", ` + hello + "}"}, codes.NotFound},
		{[]string{start, start}, codes.InvalidArgument},
		{[]string{start, `"append": "a"`}, codes.Aborted},
	} {
		stream := c.chatAhead(row.updates...)
		check(t, stream.CloseSend())
		if _, err := stream.Recv(); status.Code(err) != row.want {
			t.Errorf("%s: got %v", row.updates, err)
		}
	}
	c.awaitIdle(w)
}

func TestTheNextTurnIsPrefilledWhereTheTemplateRewritesTheReply(t *testing.T) {
	c := newCaching(t, gateway.Config{PrefillNextTurn: true})
	// This template leaves out the reasoning of earlier turns.
	w := c.add(workers.Config{Role: roles.Decode}, llamacpp.Config{Model: testkit.Tiny{Template: thinker}.Write(t)})
	question, answer := numbered("q", 100), numbered("a", 200)
	const parameters = `"max_tokens": 300`
	first := `{"role": "user", "content": "` + question + `"}`
	w.say("<think>why</think>" + answer)
	got := overOpenAI(t, c, ask{both: `"messages": [` + first + "]", parameters: parameters}, true)
	c.awaitPrefilled(1)
	c.awaitIdle(w)

	w.say("ok")
	history := `"messages": [` + first + `, {"role": "assistant", "content": "` + got.Answers[0].Text + `"},
		{"role": "user", "content": "and"}]`
	next := overOpenAI(t, c, ask{both: history, parameters: parameters}, true)
	if cached := next.record.GetCache().GetMemoryTokens(); cached < next.Prompt-20 {
		t.Errorf("%d of %d tokens were cached", cached, next.Prompt)
	}
	// That reply had no reasoning, so its next turn is cached as it is.
	c.awaitIdle(w)
	c.awaitPrefilled(1)
}

func TestATurnThatEndsInACallKeepsItsPrefixThroughAFlood(t *testing.T) {
	const blockBytes = 64 << 10
	for says, wantKept := range map[string]bool{calling(nopCall): true, "Hello.": false} {
		c := newCaching(t, gateway.Config{})
		w := c.add(workers.Config{Role: roles.Decode, Cache: workers.Cache{Bytes: 64 * blockBytes, RetainShare: 0.5}}, tiny(t))
		w.say(says)
		turn := withTools(ask{})
		overGRPC(t, c, turn, false)
		c.awaitReported(w)
		w.set(hooks{})
		for i := range 8 {
			c.generate(greedy(testkit.Prompt(i, 1000), 1))
		}
		w.say("ok")
		got := overGRPC(t, c, turn, false)
		if cached := got.record.GetCache().GetMemoryTokens(); (cached > got.Prompt-64) != wantKept {
			t.Errorf("after %q, %d of %d tokens were kept", says, cached, got.Prompt)
		}
	}
}

func TestALiveChatsPrefillNeverCostsItItsAnswer(t *testing.T) {
	c := newCaching(t, gateway.Config{OpenLimits: gateway.Limits{TokensPerMinute: 100}})
	c.addSim(workers.Config{Role: roles.Decode}, sim.Config{})
	stream := c.chatAhead(`"start": {"messages": [{"role": "user", "content": "` + numbered("a", 200) + `"}]}`)
	testkit.Eventually(t, "the prefill is dropped", func() bool { return strings.Contains(c.get("/metrics").body, `result="dropped"} 1`) })
	update(t, stream, `"commit": {}`)
	testkit.Must(stream.Recv())
}

func TestASplitPrefillAheadThatIsDroppedDoesNotMoveToTheDecodeWorker(t *testing.T) {
	p := newPairWith(t, gateway.Config{Sharing: "tenant", Split: route.Always}, tiny(t))
	held := p.prefill.holdAt(0)
	request := p.begin(greedy(testkit.Prompt(1, 100), 1))
	held.await(t)
	response := testkit.Receive(t, "the response", p.prefillAhead(t.Context(), testkit.Prompt(2, 100)))
	testkit.WantText(t, response.GetDropped(), "no idle capacity")
	if computed := p.decode.counts().computed; computed > 0 {
		t.Errorf("the decode worker computed %d tokens", computed)
	}
	held.open()
	request.result()
}
