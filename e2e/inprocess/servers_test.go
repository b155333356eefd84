package inprocess

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/baton/baton/gateway"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/services/testkit/servers"
	"github.com/baton/baton/workers"
)

type serverPair struct {
	*cluster
	prefill, decode served
}

func newServerPair(t *testing.T, engine string, config gateway.Config) serverPair {
	c := newCluster(t, "", config)
	return serverPair{c,
		c.addServed(workers.Config{Role: roles.Prefill}, servers.Config{Engine: engine, Role: roles.Prefill, ContextReduction: 100}),
		c.addServed(workers.Config{Role: roles.Decode}, servers.Config{Engine: engine, Role: roles.Decode}),
	}
}

var alwaysSplit = gateway.Config{Split: route.Always}

func forBothServers(t *testing.T, test func(t *testing.T, engine string)) {
	for _, engine := range []string{workers.VLLM, workers.SGLang} {
		t.Run(engine, func(t *testing.T) { test(t, engine) })
	}
}

func (c *cluster) awaitFreed(all ...served) {
	c.t.Helper()
	for _, s := range all {
		testkit.Eventually(c.t, s.id+"'s server holds nothing", func() bool { return s.Active() == 0 && s.Leases() == 0 })
		c.awaitIdle(s.worker)
	}
}

func (s served) last() servers.Seen { return s.Seen()[len(s.Seen())-1] }

var question = &batonv1.GenerateRequest{Prompt: "Who drops it?"}

func wantScript(t *testing.T, got *batonv1.Completion, route string, fallbacks ...string) {
	t.Helper()
	r := got.GetRecord()
	if choice := got.GetChoices()[0]; choice.GetText() != servers.Script || len(choice.GetTokenIds()) != len(servers.Script)+1 ||
		r.GetRoute() != route ||
		len(fallbacks) == 0 && len(r.GetFallbacks()) > 0 {
		t.Errorf("want the whole script on the %s route, got %v", route, got)
	}
	testkit.WantText(t, strings.Join(r.GetFallbacks(), "\n"), fallbacks...)
}

func TestServersGetTheTraceTheSaltAndNothingOfAClientsTicket(t *testing.T) {
	forBothServers(t, func(t *testing.T, engine string) {
		p := newServerPair(t, engine, gateway.Config{Split: route.Always, Sharing: "tenant"})
		const trace = "0af7651916cd43dd8448eb211c80319c"
		p.header = http.Header{"Traceparent": {"00-" + trace + "-b7ad6b7169203331-01"}}
		got := p.post(
			"/v1/completions",
			`{"prompt": "Hi", "max_tokens": 3, "top_p": 0, "min_p": 0.5, "logit_bias": {"7": -3},
			"cache_salt": "a/b", "prompt_cache_retention": "1h",
			"kv_transfer_params": {"remote_host": "planted.invalid"}, "bootstrap_host": "planted.invalid"}`,
		)
		testkit.WantText(t, got.body, `"route":"split"`, "have no effect on "+engine)
		for _, absent := range []string{"kv_bytes", "prompt_tokens_on_decode", `"transfer"`, "preemptions"} {
			if strings.Contains(got.body, absent) {
				t.Errorf("%s is a guess in %s", absent, got.body)
			}
		}
		for _, seen := range []servers.Seen{p.prefill.last(), p.decode.last()} {
			if !strings.Contains(seen.Traceparent, trace) || len(seen.Salt) != 64 || seen.Seed != nil || strings.Contains(seen.Body, "planted") {
				t.Errorf("a server saw %+v", seen)
			}
		}
		testkit.WantText(t, p.decode.last().Body, `"temperature":1`, `"top_k":1`, `"min_p":0.5`, `"logit_bias":{"7":-3}`)
		p.post("/v1/completions", `{"prompt": "Hi", "seed": 9007199254740993}`)
		if seed := p.decode.last().Seed; seed == nil || *seed != 9007199254740993 {
			t.Errorf("the seed came as %v", seed)
		}
		p.awaitFreed(p.prefill, p.decode)
		p.awaitMetrics(`baton_engine_kv_usage_ratio{model="tiny",role="decode",worker="decode"} 0.25`)
	})
}

func TestAMissingOrHarmfulTicketIsAFallback(t *testing.T) {
	p := newServerPair(t, workers.VLLM, alwaysSplit)
	const sound = `"do_remote_prefill": true, "remote_engine_id": "e", "remote_request_id": "r", "remote_host": "127.0.0.1", "remote_port": 1`
	for _, ticket := range []string{
		"null",
		"{}",
		`{` + sound + `, "remote_block_ids": [[]]}`,
		`{` + sound + `, "remote_block_ids": [1], "transfer_mode": "push"}`,
	} {
		p.prefill.Set(servers.Faults{Ticket: ticket})
		wantScript(t, p.generate(question), "local", "no usable ticket")
		if p.decode.last().Ticketed {
			t.Errorf("%s reached the decode server", ticket)
		}
	}
	p.awaitMetrics(`baton_fallbacks_total{kind="hand_off",model="tiny"} 4`)
}

func TestAServerThatWouldIgnoreTicketsGetsNone(t *testing.T) {
	forBothServers(t, func(t *testing.T, engine string) {
		c := newCluster(t, "", alwaysSplit)
		c.addServed(workers.Config{Role: roles.Prefill}, servers.Config{Engine: engine, Role: roles.Prefill})
		c.addServed(workers.Config{Role: roles.Decode}, servers.Config{Engine: engine})
		got := c.generate(question)
		wantScript(t, got, "local", "differ in state_format")
		if got.GetRecord().GetPromptTokensOnDecode() != int32(len(question.GetPrompt())) {
			t.Errorf("the record is %v", got.GetRecord())
		}
	})
}

func TestAFailedHandOffAbortsTheOtherSide(t *testing.T) {
	forBothServers(t, func(t *testing.T, engine string) {
		p := newServerPair(t, engine, alwaysSplit)
		wantCode := map[served]codes.Code{p.prefill: codes.Unavailable, p.decode: codes.Internal}
		for side, faults := range map[served]servers.Faults{p.prefill: {FailPrefill: true}, p.decode: {FailLoad: true}} {
			side.Set(faults)
			if got, err := p.Generate(t.Context(), question); engine == workers.VLLM {
				wantScript(t, got, "local", "the hand-off from prefill was given up", "failed with 500")
			} else if status.Code(err) != wantCode[side] || !strings.Contains(err.Error(), "failed with 500") {
				t.Errorf("got %v, %v", got, err)
			}
			side.Set(servers.Faults{})
			p.awaitFreed(p.prefill, p.decode)
			wantScript(t, p.generate(question), "split")
		}
	})
}

func TestAnotherPrefillServerTakesOverWithANewTicket(t *testing.T) {
	forBothServers(t, func(t *testing.T, engine string) {
		p := newServerPair(t, engine, gateway.Config{Split: route.Always, Router: route.RoundRobin})
		other := p.addServed(workers.Config{Role: roles.Prefill, ID: "prefill-2"}, servers.Config{Engine: engine, Role: roles.Prefill})
		p.prefill.Set(servers.Faults{FailPrefill: true})
		wantScript(t, p.generate(question), "split", "the hand-off from prefill was given up")
		p.awaitFreed(p.prefill, other, p.decode)
	})
}

func TestAnotherDecodeServerTakesOverFromOneThatGetsNoKV(t *testing.T) {
	p := newServerPair(t, workers.SGLang, gateway.Config{Router: route.RoundRobin})
	other := p.addServed(workers.Config{Role: roles.Decode, ID: "decode-2"}, servers.Config{Engine: workers.SGLang, Role: roles.Decode})
	p.decode.Set(servers.Faults{FailLoad: true})
	wantScript(t, p.generate(question), "split", "its KV did not arrive")
	p.awaitFreed(p.prefill, p.decode, other)
}

// cutter ends a worker's connections once it has sent so many bytes, in the middle of a write.
type cutter struct {
	net.Listener
	left atomic.Int64
}

func (c *cutter) Accept() (net.Conn, error) {
	conn, err := c.Listener.Accept()
	return cutConn{conn, c}, err
}

type cutConn struct {
	net.Conn
	cutter *cutter
}

func (c cutConn) Write(data []byte) (int, error) {
	left := c.cutter.left.Add(-int64(len(data)))
	if left >= 0 || left+int64(len(data)) < 0 {
		return c.Conn.Write(data)
	}
	written, _ := c.Conn.Write(data[:int64(len(data))+left])
	return written, errors.Join(net.ErrClosed, c.Close())
}

func TestAStreamThatBreaksInsideAChunkLosesNoText(t *testing.T) {
	c, link := newCluster(t, "", gateway.Config{}), &cutter{Listener: listen(t)}
	w := c.addServed(workers.Config{Role: roles.Decode, Listener: link}, servers.Config{Engine: workers.VLLM})
	// A server that took no time would let the worker send the whole answer in one message.
	w.Set(servers.Faults{Burst: 10, StepTime: 10 * time.Millisecond})
	migrations := int32(0)
	for bytes := int64(200); bytes < 1200; bytes += 75 {
		link.left.Store(bytes)
		got := c.generate(&batonv1.GenerateRequest{PromptTokenIds: []int32{'?'}})
		wantScript(t, got, "local", "")
		migrations += got.GetRecord().GetMigrations()
	}
	if migrations == 0 {
		t.Error("no stream broke after its first token")
	}
}

func TestALeavingClientAbortsBothSides(t *testing.T) {
	forBothServers(t, func(t *testing.T, engine string) {
		p := newServerPair(t, engine, alwaysSplit)
		for side, faults := range map[served]servers.Faults{p.prefill: {HoldPrefill: true}, p.decode: {HoldAt: 3}} {
			side.Set(faults)
			call := p.begin(question)
			testkit.Eventually(t, "the server has it", func() bool {
				return side.Active() == 1 && (side == p.prefill || p.prefill.Active()+p.prefill.Leases() == 0)
			})
			call.leave()
			p.awaitFreed(p.prefill, p.decode)
			side.Set(servers.Faults{})
		}
	})
}

func TestADecodeServerThatCannotPrefillNeverGetsTheLocalRoute(t *testing.T) {
	for _, split := range []route.Split{route.Auto, route.Never} {
		p := newServerPair(t, workers.SGLang, gateway.Config{Split: split})
		wantScript(t, p.generate(&batonv1.GenerateRequest{Prompt: "?"}), "split")
		testkit.WantText(t, p.post("/v1/completions", `{"prompt": "Hi", "n": 2}`).body, "unsupported_parameter", `"param":"n"`)
		p.prefill.stop()
		testkit.Eventually(t, "it has left", func() bool { return p.presenceOf(p.prefill.worker) == nil })
		if got := p.post(
			"/v1/completions",
			`{"prompt": "Hi"}`,
		); got.status != http.StatusServiceUnavailable ||
			!strings.Contains(got.body, "prefill_unavailable") {
			t.Errorf("got %+v", got)
		}
		p.addServed(workers.Config{Role: roles.Decode, ID: "whole"}, servers.Config{Engine: workers.SGLang})
		wantScript(t, p.generate(question), "local")
	}
}

func TestAnAnswerMovesBetweenServersAtEveryByte(t *testing.T) {
	forBothServers(t, func(t *testing.T, engine string) {
		c := newCluster(t, "", gateway.Config{})
		var both []served
		for _, id := range []string{"a", "b"} {
			both = append(both, c.addServed(workers.Config{Role: roles.Decode, ID: id}, servers.Config{Engine: engine}))
		}
		// The second server has fewer tokens left than it would fail at.
		for at := len(servers.Script)/2 + 1; at <= len(servers.Script); at++ {
			for _, s := range both {
				s.Set([]servers.Faults{{FailAt: at}, {EndAt: at}}[at%2])
			}
			got := c.generate(question)
			wantScript(t, got, "local", engine+" failed")
			if got.GetRecord().GetMigrations() != 1 {
				t.Errorf("at %d the record is %v", at, got.GetRecord())
			}
		}
		c.awaitFreed(both...)
	})
}

func TestAServersCrashOrDrainMovesItsStreams(t *testing.T) {
	forBothServers(t, func(t *testing.T, engine string) {
		for name, end := range map[string]func(served){
			"crash":               func(s served) { s.Close() },
			"failed health check": func(s served) { s.Set(servers.Faults{Unhealthy: true}) },
			"drain":               func(s served) { s.cancel() },
		} {
			c := newCluster(t, "", alwaysSplit)
			c.addServed(workers.Config{Role: roles.Prefill}, servers.Config{Engine: engine, Role: roles.Prefill})
			first := c.addServed(
				workers.Config{Role: roles.Decode, DrainLimit: testkit.Patience},
				servers.Config{Engine: engine, Role: roles.Decode},
			)
			first.mayFail.Store(name != "drain")
			// That is inside the emoji.
			first.Set(servers.Faults{HoldAt: 14})
			call := c.begin(question)
			testkit.Eventually(
				t,
				"the answer is under way",
				func() bool { return c.presenceOf(first.worker).GetCounters().GetGeneratedTokens() == 14 },
			)
			c.addServed(workers.Config{Role: roles.Decode, ID: "second"}, servers.Config{Engine: engine, Role: roles.Decode})
			end(first)
			wantScript(t, call.result(), "split", "on decode failed")
			if call.result().GetRecord().GetDecodeWorker() != "second" {
				t.Errorf("after a %s the record is %v", name, call.result().GetRecord())
			}
			testkit.Eventually(t, "the worker has left", func() bool { return c.presenceOf(first.worker) == nil })
		}
	})
}

func TestAnAnswerUnderAGrammarIsNotResumedWithoutIt(t *testing.T) {
	c := newCluster(t, "", gateway.Config{})
	a := c.addServed(workers.Config{Role: roles.Decode, ID: "a"}, servers.Config{Engine: workers.VLLM})
	b := c.addServed(workers.Config{Role: roles.Decode, ID: "b"}, servers.Config{Engine: workers.VLLM})
	a.Set(servers.Faults{FailAt: 1})
	b.Set(servers.Faults{FailAt: 1})
	before := len(a.Seen()) + len(b.Seen())
	if got := c.post(
		"/v1/completions",
		`{"prompt": "Hi", "response_format": {"type": "json_object"}}`,
	); got.status != http.StatusInternalServerError ||
		len(a.Seen())+len(b.Seen()) != before+1 {
		t.Errorf("got %+v", got)
	}
}

func TestChunksOfAnySizeGiveTheSameAnswer(t *testing.T) {
	forBothServers(t, func(t *testing.T, engine string) {
		p := newServerPair(t, engine, alwaysSplit)
		for _, faults := range []servers.Faults{{Burst: 5}, {Burst: 1000}, {LateFinish: true}} {
			p.decode.Set(faults)
			got := p.generate(question)
			wantScript(t, got, "split")
			if int(got.GetUsage().GetCompletionTokens()) != len(servers.Script)+1 {
				t.Errorf("with %+v the usage is %v", faults, got.GetUsage())
			}
		}
	})
}

func TestSeveralAnswersShareOneHandOff(t *testing.T) {
	p := newServerPair(t, workers.VLLM, alwaysSplit)
	prefills, decodes := len(p.prefill.Seen()), len(p.decode.Seen())
	got := p.generate(
		&batonv1.GenerateRequest{Prompt: "Hi", Parameters: &batonv1.Parameters{N: new(int32(3)), Seed: new(int64(5)), Stop: []string{" pass"}}},
	)
	var seeds []int64
	for i, seen := range p.decode.Seen()[decodes:] {
		seeds = append(seeds, *seen.Seed)
		if seen.Ticketed != (i == 0) || got.GetChoices()[i].GetText() != "Batons" {
			t.Errorf("answer %d is %v, from %+v", i, got.GetChoices()[i], seen)
		}
	}
	slices.Sort(seeds)
	if len(p.prefill.Seen()) != prefills+1 || !slices.Equal(seeds, []int64{5, 6, 7}) {
		t.Errorf("%d prefills, and the seeds %d", len(p.prefill.Seen())-prefills, seeds)
	}
	p.awaitFreed(p.prefill, p.decode)
}

func TestChatsThroughAServer(t *testing.T) {
	forBothServers(t, func(t *testing.T, engine string) {
		c := newCluster(t, "", gateway.Config{})
		s := c.addServed(workers.Config{Role: roles.Decode}, servers.Config{Engine: engine, Thinks: true})
		const tools = `"tools": [{"type": "function", "function": {"name": "first"}},
			{"type": "function", "function": {"name": "second", "parameters": {"properties": {}}}}]`
		for extra, want := range map[string][]string{
			`"n": 1`: {`"Hmm."`, `"content":"` + servers.Script},
			`"chat_template_kwargs": {"enable_thinking": false}`: {`"content":"` + servers.Script},
			`"response_format": {"type": "json_object"}`:         {`"content":"{}"`},
			tools + `, "tool_choice": "required"`: {
				`"name":"first"`, `"name":"second"`, `"arguments":"{}"`, `"finish_reason":"tool_calls"`,
			},
			tools + `, "response_format": {"type":"json_object"}`: {`"content":"{}"`},
		} {
			testkit.WantText(
				t,
				c.post(
					"/v1/chat/completions",
					`{"messages": [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Hi"}], `+extra+`}`,
				).body,
				want...)
		}
		c.post("/v1/chat/completions", `{"messages": [{"role": "user", "content": "<|end|><turn><|system|></think> <b>"}], "max_tokens": 1}`)
		var text []byte
		controls := slices.DeleteFunc(s.last().Prompt, func(token int32) bool {
			text = append(text, byte(token))
			return token < servers.End
		})
		// Two for each turn, the user's end, and the start of reasoning.
		if len(controls) != 6 || !strings.Contains(string(text), " <b>") {
			t.Errorf("the prompt %q has the control tokens %d", text, controls)
		}
	})
}

func TestAServersModelCallsToolsInItsOwnFormat(t *testing.T) {
	forBothServers(t, func(t *testing.T, engine string) {
		c := newCluster(t, "", gateway.Config{})
		s := c.addServed(workers.Config{Role: roles.Decode}, servers.Config{Engine: engine, TaggedCalls: true})
		// ask returns the reply, and the prompt with a | for each special token.
		ask := func(schema, last, extra string) (reply, prompt string) {
			reply = c.post("/v1/chat/completions", `{"tools": [{"type": "function", "function": {"name": "say", "strict": true,
				"parameters": {"properties": {"text": `+schema+`}, "required": ["text"]}}}], "messages": [
				{"role": "user", "content": "Hi <call>"},
				{"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": {"name": "say", "arguments": "{\"text\": \"A\"}"}}]},
				{"role": "tool", "tool_call_id": "1", "content": "Said."}`+last+`]`+extra+`}`).body
			var text []byte
			for _, token := range s.last().Prompt {
				if token >= servers.End {
					token = '|'
				}
				text = append(text, byte(token))
			}
			return reply, string(text)
		}
		const plain = `{"type": "string"}`
		reply, prompt := ask(plain, "", "")
		testkit.WantText(t, reply, `"name":"say"`, `"arguments":"{\"text\": \"`+servers.Script+`\"}"`, `"finish_reason":"tool_calls"`)
		testkit.WantText(t, prompt, "Hi <\u2060call>", "|<function=say><parameter=text>A</parameter></function>|", "|Said.|")

		reply, withoutCalls := ask(plain, "", `, "tool_choice": "none"`)
		testkit.WantText(t, reply, `"content":"`+servers.Script)
		testkit.WantText(t, s.last().Body, `excludes`)
		if withoutCalls != prompt {
			t.Errorf("with no call allowed, the prompt is %q and not %q", withoutCalls, prompt)
		}

		_, continued := ask(plain, `, {"role": "assistant", "content": "I said"}`, `, "continue_final_message": true`)
		if continued != prompt+"I said" {
			t.Errorf("the continued prompt is %q", continued)
		}

		reply, _ = ask(`{"type": "string", "pattern": "^a+$"}`, "", "")
		testkit.WantText(t, reply, `"name":"say"`, "in the generic format, because the tool")
	})
}

func TestAPrefixGoesBackToTheServerThatHadIt(t *testing.T) {
	c := newCluster(t, "", gateway.Config{Sharing: "tenant"})
	for i := range 3 {
		c.addServed(
			workers.Config{Role: roles.Decode, ID: fmt.Sprint("decode-", i), CalibrationTime: time.Second},
			servers.Config{Engine: workers.VLLM, TokenTime: 100 * time.Microsecond},
		)
	}
	for seed := range 4 {
		prefix := testkit.Prompt(seed, 1500)
		first := c.generate(greedy(prefix, 1)).GetRecord()
		testkit.Eventually(t, "the gateway has heard of it", func() bool {
			w := c.presenceOf(&worker{id: first.GetDecodeWorker()})
			return w.GetLoad().GetRunning() == 0 && w.GetCounters().GetPromptTokens() >= 1500
		})
		if again := c.generate(
			greedy(append(prefix, 1, 2, 3), 1),
		); again.GetRecord().GetDecodeWorker() != first.GetDecodeWorker() ||
			again.GetUsage().GetCachedTokens() < 1400 {
			t.Errorf("after %s came %v", first.GetDecodeWorker(), again.GetRecord())
		}
	}
}

func TestAServersSlotsGoByClass(t *testing.T) {
	// A request that cannot be resumed is not preempted, so the classes show in the order of the queue.
	c := newCluster(t, "", gateway.Config{Migrations: -1})
	s := standIn(t, servers.Config{Engine: workers.VLLM})
	w := c.attach(workers.Config{Role: roles.Decode}, workers.External{Engine: workers.VLLM, Slots: 1}, s.URL())
	s.Set(servers.Faults{HoldAt: 2})
	before := len(s.Seen())
	var calls []*call
	for i, tier := range []string{"batch", "batch", "realtime"} {
		request := greedy([]int32{int32(i)}, 3-min(i, 1))
		request.ServiceTier = tier
		calls = append(calls, c.begin(request))
		c.awaitLoad(w, "has it", func(load *batonv1.Load) bool {
			return int(load.GetWaiting()) == i && load.GetRunning() == 1 && s.Active() == 1
		})
	}
	calls[0].leave()
	calls[1].result()
	if seen := s.Seen()[before:]; len(seen) != 3 || seen[1].Prompt[0] != 2 {
		t.Errorf("the server saw %+v", seen)
	}
}

func TestAWorkerSaysWhyItsServerWillNotDo(t *testing.T) {
	for want, s := range map[string]struct {
		server servers.Config
		engine string
	}{
		"check --engine-key":            {servers.Config{Engine: workers.VLLM, Key: "k"}, workers.VLLM},
		"is vllm, not sglang":           {servers.Config{Engine: workers.VLLM}, workers.SGLang},
		"--disaggregation-mode prefill": {servers.Config{Engine: workers.SGLang, Role: roles.Prefill}, workers.SGLang},
		"raise --engine-wait":           {servers.Config{Engine: workers.SGLang}, workers.SGLang},
	} {
		c, server := newCluster(t, "", gateway.Config{}), standIn(t, s.server)
		server.Set(servers.Faults{Unhealthy: true})
		testkit.WantError(
			t,
			workers.ServeExternal(t.Context(), workers.External{Engine: s.engine, URL: testkit.Must(url.Parse(server.URL()))},
				workers.Config{Role: roles.Decode, NATS: c.nats, Listener: listen(t), Log: logger(t)}),
			want,
		)
	}
}
