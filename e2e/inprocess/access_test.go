package inprocess

import (
	"net/http"
	"strings"
	"testing"

	"google.golang.org/grpc/metadata"

	"github.com/baton/baton/gateway"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/testkit"
)

func TestEachKeyHasItsOwnLimits(t *testing.T) {
	p := newPairWith(t, gateway.Config{Keys: []gateway.Key{
		{Secret: "free"},
		{Secret: "requests", Limits: gateway.Limits{RequestsPerMinute: 1}},
		{Secret: "tokens", Limits: gateway.Limits{TokensPerMinute: 22}},
		{Secret: "one", Limits: gateway.Limits{Concurrency: 1}},
	}}, tiny(t))
	with := func(key string) ask {
		return ask{both: hello, parameters: `"max_tokens": 50, "ignore_eos": true`, key: key}
	}
	refused := func(key, pattern string) {
		onEveryFront(t, p.cluster, with(key), nil, func(t *testing.T, got outcome) {
			got.want(t, pattern)
			if got.RetryAfter != (got.Status == http.StatusTooManyRequests) {
				t.Errorf("Retry-After is wrong for %d", got.Status)
			}
		})
	}
	const served = `21\+50 .*`
	refused("wrong", `401 : the API key.*`)

	// The prompt alone is within the limit, so the output must have counted.
	overOpenAI(t, p.cluster, with("tokens"), false).want(t, served)
	refused("tokens", `429 : .*22 tokens a minute; retry in 2m\d+s`)
	overOpenAI(t, p.cluster, with("requests"), false).want(t, served)
	refused("requests", `429 : .*1 requests a minute.*`)

	g := p.prefill.holdAt(0)
	ctx := metadata.AppendToOutgoingContext(t.Context(), "authorization", "bearer one")
	stream := testkit.Must(p.GenerateStream(ctx, greedy(seeded(9), 1)))
	g.await(t)
	refused("one", `429 : .*1 requests at once.*`)
	g.open()
	var err error
	for err == nil {
		_, err = stream.Recv()
	}
	for _, key := range []string{"one", "free"} {
		overGRPC(t, p.cluster, with(key), false).want(t, served)
	}
}

func (c *cluster) withHeaders(method, path string, pairs ...string) http.Header {
	request := testkit.Must(http.NewRequestWithContext(c.t.Context(), method, c.url+path, strings.NewReader(`{"prompt": "a"}`)))
	for i := 0; i < len(pairs); i += 2 {
		request.Header.Set(pairs[i], pairs[i+1])
	}
	response, err := http.DefaultClient.Do(request)
	check(c.t, err)
	check(c.t, response.Body.Close())
	return response.Header
}

func TestOnlyTheChosenOriginsAreLetIn(t *testing.T) {
	const page = "https://app.example"
	for origins, want := range map[string]string{"": "", "https://other.example": "", page: page, "*": "*"} {
		c := newCluster(t, "", gateway.Config{Origins: strings.Fields(origins), Keys: []gateway.Key{{Secret: "a"}}})
		preflight := c.withHeaders(http.MethodOptions, "/v1/completions", "Origin", page,
			"Access-Control-Request-Method", "POST", "Access-Control-Request-Headers", "authorization,x-stainless-os")
		refusal := c.withHeaders(http.MethodPost, "/baton/v1/generate", "Origin", page)
		if preflight.Get("Access-Control-Allow-Origin") != want || refusal.Get("Access-Control-Allow-Origin") != want {
			t.Errorf("with %q: got %v and %v", origins, preflight, refusal)
		}
	}
}

func TestAClientsRequestIDIsKeptIfItIsSafe(t *testing.T) {
	c := newColocated(t, tiny(t))
	for id, kept := range map[string]bool{"trace-1": true, "<b>": false, strings.Repeat("a", 129): false} {
		completion := testkit.Must(c.Generate(metadata.AppendToOutgoingContext(t.Context(), "x-request-id", id), greedy(seeded(3), 1)))
		for _, got := range []string{
			completion.GetRequestId(),
			c.withHeaders(http.MethodPost, "/v1/completions", "X-Request-Id", id).Get("X-Request-Id"),
			c.withHeaders(http.MethodGet, "/baton/v1/models", "X-Request-Id", id).Get("X-Request-Id"),
		} {
			if got == "" || (got == id) != kept {
				t.Errorf("%q became %q", id, got)
			}
		}
	}
	reply := c.post("/baton/v1/generate", `{"prompt": "a", "parameters": {"max_tokens": 1}}`)
	testkit.WantText(t, reply.body, `"`+reply.header.Get("X-Request-Id")+`"`)
}

func TestTheOpenAPIFileHasEveryMethod(t *testing.T) {
	document := decode[struct{ Paths map[string]struct{} }](t, newCluster(t, "", gateway.Config{}).get("/openapi.json").body)
	service := batonv1.InferenceService_ServiceDesc
	operator := batonv1.OperatorService_ServiceDesc
	// ChatAhead has no REST form, since its client streams too.
	if len(document.Paths) != len(service.Methods)+len(service.Streams)-1+len(operator.Methods)+len(operator.Streams) {
		t.Errorf("its paths are %v", document.Paths)
	}
}
