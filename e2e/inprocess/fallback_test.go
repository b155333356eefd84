package inprocess

import (
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/baton/baton/gateway"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers"
	"github.com/baton/baton/workers/engine/llamacpp"
)

func of(model string) ask {
	return ask{both: hello + `, "model": "` + model + `"`, parameters: `"max_tokens": 2, "logit_bias": {}, "ignore_eos": true`}
}

func (o outcome) wantFrom(t *testing.T, model, by string, fallbacks ...string) {
	t.Helper()
	if o.Status != http.StatusOK || o.Model != model || o.record.GetAnsweredBy() != by || len(o.record.GetFallbacks()) != len(fallbacks) {
		t.Fatalf("%s answered %s with %v", o.Model, o.describe(), o.record)
	}
	testkit.WantText(t, strings.Join(o.record.GetFallbacks(), ""), fallbacks...)
}

func TestAliasesAndFallbacksBetweenModels(t *testing.T) {
	c := newCluster(t, testkit.Tiny{}.Write(t), gateway.Config{
		Aliases:   map[string]string{"gpt": "big"},
		Fallbacks: []gateway.Fallback{{For: "gpt", Model: "absent"}, {For: "big", Model: "small"}},
	})
	big := c.add(workers.Config{Role: roles.Decode, ID: "big", Model: "big"}, tiny(t))
	small := c.add(workers.Config{Role: roles.Decode, Model: "small"}, tiny(t))
	testkit.WantText(t, c.get("/v1/models").body, `"id":"big"`, `"id":"gpt"`, `"id":"small"`)
	onEveryFront(t, c, of("gpt"), nil, func(t *testing.T, got outcome) { got.wantFrom(t, "big", "big") })
	// A request that is itself at fault goes to no fallback.
	overGRPC(t, c, ask{both: `"model": "big", "prompt": "` + strings.Repeat("a", 2000) + `"`}, false).want(t, `400 prompt: [^;]*; shorten it`)

	c.remove(big)
	onEveryFront(t, c, of("gpt"), nil, func(t *testing.T, got outcome) { got.wantFrom(t, "small", "small", "big did not", "absent did not") })
	overGRPC(t, c, ask{both: `"model": "big", "prompt_token_ids": [1]`}, false).want(t, `503 : no decode worker.*decode.`)

	small.stop()
	onEveryFront(t, c, of("small"), nil, func(t *testing.T, got outcome) {
		if got.Status != http.StatusServiceUnavailable || !got.RetryAfter {
			t.Errorf("got %+v", got)
		}
	})
}

func TestAFullQueueFallsBack(t *testing.T) {
	c := newCluster(t, testkit.Tiny{}.Write(t), gateway.Config{Fallbacks: []gateway.Fallback{{For: gateway.EveryModel, Model: "spare"}}})
	w := c.add(workers.Config{Role: roles.Decode}, llamacpp.Config{Slots: 1})
	c.add(workers.Config{Role: roles.Decode, ID: "spare", Model: "spare"}, tiny(t))
	overGRPC(t, c, of(gateway.EveryModel), false).want(t, `404 .*`)
	g := w.holdAt(0)
	var calls []*call
	for _, count := range []int32{1, 128, 128} {
		request := greedy(seeded(3), 1)
		request.Model = "tiny"
		request.Parameters.N = &count
		calls = append(calls, c.begin(request))
		if count == 1 {
			g.await(t)
		}
	}
	c.awaitLoad(w, "is full", func(load *batonv1.Load) bool { return load.GetWaiting() == 256 })
	overOpenAI(t, c, of("tiny"), true).wantFrom(t, "spare", "spare", "already waiting")
	g.open()
	for _, call := range calls {
		call.result()
	}
}

func endpointAt(address string) gateway.Fallback {
	return gateway.Fallback{For: gateway.EveryModel, URL: testkit.Must(url.Parse(address + "/v1")), Key: "sesame"}
}

// The endpoint is a second Baton, so every feature must survive being written as OpenAI's API and read back.
func TestEveryFeatureThroughAFallbackEndpoint(t *testing.T) {
	far := newPairWith(t, gateway.Config{Keys: []gateway.Key{{Secret: "sesame"}}, KeepAlive: time.Millisecond},
		llamacpp.Config{Model: testkit.Tiny{Template: thinker}.Write(t)})
	near := newCluster(t, "", gateway.Config{Fallbacks: []gateway.Fallback{endpointAt(far.url)}})
	for _, feature := range features {
		if strings.HasPrefix(feature.want, "4") {
			continue
		}
		t.Run(feature.name, func(t *testing.T) {
			for _, front := range []func(*testing.T, *cluster, ask, bool) outcome{overGRPC, overOpenAI} {
				far.awaitIdle(far.decode)
				far.decode.set(hooks{})
				if feature.says != "" {
					far.decode.say(feature.says)
				}
				got := front(t, near, feature.seeded(), true)
				got.want(t, feature.want)
				got.wantFrom(t, "tiny", strings.TrimPrefix(far.url, "http://"), "no decode worker")
				if got.record.GetRoute() != "remote" || got.record.GetStagesMs() != nil {
					t.Errorf("the record is %v", got.record)
				}
			}
		})
	}
}

func scripted(t *testing.T, status int, reply string) (gateway.Fallback, <-chan string) {
	seen := make(chan string, 16)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		seen <- r.URL.Path + " " + r.Header.Get("Authorization") + " " + string(testkit.Must(io.ReadAll(r.Body)))
		w.Header().Set("Location", "/elsewhere")
		w.WriteHeader(status)
		_, _ = io.WriteString(w, reply)
	}))
	t.Cleanup(server.Close)
	return endpointAt(server.URL), seen
}

const (
	roleChunk   = `data: {"model": "far", "choices": [{"delta": {"role": "assistant", "content": ""}}]}` + "\r\n\r\n"
	textChunk   = `data:{"choices": [{"delta": {"content": "a"}}]}` + "\n\n"
	finishChunk = `data: {"choices": [{"delta": {}, "finish_reason": "content_filter"}]}` + "\n\ndata: [DONE]\n\n"
)

func TestAnEndpointGetsCacheHintsAndItsOwnKeyOnly(t *testing.T) {
	endpoint, seen := scripted(t, http.StatusOK, roleChunk+textChunk+finishChunk)
	endpoint.Model = "theirs"
	c := newCluster(t, "", gateway.Config{Fallbacks: []gateway.Fallback{endpoint}, Keys: []gateway.Key{{Secret: "private"}}})
	const body = `"model": "ours", "prompt_cache_key": "k", "prompt_cache_retention": "24h", "kv_transfer_params": {},
		"messages": [{"role": "user", "content": [{"type": "text", "text": "hi", "cache_control": {"type": "ephemeral", "ttl": "1h"}}]}]`
	overOpenAI(t, c, ask{key: "private", both: body}, false).want(t, `0\+0 a \|content_filter`)
	got := <-seen
	testkit.WantText(t, got, "/v1/chat/completions Bearer sesame ", `"model":"theirs"`,
		`"prompt_cache_key":"k"`, `"prompt_cache_retention":"24h"`, `"cache_control":{"type":"ephemeral","ttl":"1h"}`)
	if strings.Contains(got, "kv_transfer") || strings.Contains(got, "private") || strings.Contains(got, "temperature") {
		t.Errorf("the endpoint got %s", got)
	}
}

func TestAFailingEndpointGivesWayOnlyBeforeItsFirstToken(t *testing.T) {
	good, _ := scripted(t, http.StatusOK, roleChunk+textChunk+finishChunk)
	with := func(fallbacks ...gateway.Fallback) *cluster {
		return newCluster(t, "", gateway.Config{Fallbacks: fallbacks})
	}
	for _, c := range []struct {
		status      int
		reply, want string
	}{
		{401, `{"error": {"message": "sesame is wrong"}}`, "401 [key] is wrong"},
		{307, "", "307"},
		{200, "<html>", "ended before"},
		{200, roleChunk + `data: {"error": {"message": "busy"}}` + "\n\n", "busy"},
		{200, `data: {"choices": [{"index": 7}]}` + "\n\n", "answer 7"},
		{200, `data: {"choices": [{"delta": {"tool_calls": [{"index": 3}]}}]}` + "\n\n", "call 3"},
	} {
		bad, _ := scripted(t, c.status, c.reply)
		testkit.WantText(t, with(bad).post("/v1/completions", `{"model": "a", "prompt": "a"}`).body, c.want)
		overGRPC(t, with(bad, good), of("a"), false).wantFrom(t, "far", good.URL.Host, "no decode worker", "endpoint failed")
	}
	cut, _ := scripted(t, http.StatusOK, roleChunk+textChunk+"data: [DONE]\n\n")
	overOpenAI(t, with(cut, good), of("a"), true).want(t, `0\+0 a \|the fallback endpoint failed.*ended before.*`)
}

func TestARequestWaitsForALoadingModel(t *testing.T) {
	// With a concurrency limit of 1, the refusal of one request shows that the other has been admitted.
	c := newCluster(t, testkit.Tiny{}.Write(t), gateway.Config{ColdStartLimit: testkit.Patience, OpenLimits: gateway.Limits{Concurrency: 1}})
	_, load := c.addLoading(workers.Config{Role: roles.Decode}, tiny(t))
	testkit.Eventually(t, "the model is listed", func() bool { return strings.Contains(c.get("/v1/models").body, "tiny") })
	if c.get("/readyz").status == http.StatusOK {
		t.Error("a loading worker made the gateway ready")
	}
	first, second := c.begin(greedy(seeded(3), 1)), c.begin(greedy(seeded(3), 1))
	select {
	case <-first.ended:
		first = second
	case <-second.ended:
	}
	load()
	if r := first.result().GetRecord(); r.GetColdStartMs() <= 0 || r.GetColdStartMs() > r.GetStagesMs().GetQueue() {
		t.Errorf("the record is %v", r)
	}
	if r := c.generate(greedy(seeded(3), 1)).GetRecord(); r.ColdStartMs != nil {
		t.Errorf("a warm model's record is %v", r)
	}
}

func TestTheWaitForALoadingModelIsBoundedAndAFallbackSparesIt(t *testing.T) {
	config := gateway.Config{Expected: []string{"slow"}, ColdStartLimit: 10 * time.Millisecond}
	onEveryFront(t, newCluster(t, "", config), of("slow"), nil, func(t *testing.T, got outcome) {
		got.want(t, `503 : slow is still loading after 10ms.*`)
	})
	good, _ := scripted(t, http.StatusOK, roleChunk+textChunk+finishChunk)
	config.ColdStartLimit = time.Hour
	config.Fallbacks = []gateway.Fallback{good}
	overGRPC(t, newCluster(t, "", config), of("slow"), true).wantFrom(t, "far", good.URL.Host, "slow did not")
}
