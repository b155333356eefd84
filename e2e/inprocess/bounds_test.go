package inprocess

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/encoding/gzip"
	"google.golang.org/grpc/status"

	"github.com/baton/baton/gateway"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers"
	"github.com/baton/baton/workers/engine/sim"
)

func TestOversizeInputIsRefusedForGoodOnEveryFront(t *testing.T) {
	c := newColocated(t, tiny(t))
	long := strings.Repeat("a ", 200_000)
	for name, want := range map[string]struct {
		ask
		pattern string
	}{
		"token ids": {ask{native: `"prompt_token_ids": ` + list("1", 20_000), openai: `"prompt": ` + list("1", 20_000)},
			`400 prompt: .*it has 20000 tokens.*`},
		"text":   {ask{both: `"prompt": "` + long + `"`}, `400 prompt: .*more than 1024 tokens.*`},
		"a chat": {ask{both: `"messages": [{"role": "user", "content": "` + long + `"}]`}, `400 .*more than 1024 tokens.*`},
		"a history": {ask{both: `"messages": [{"role": "assistant", "content": "` + long + `"}, {"role": "user", "content": "a"}]`},
			`400 .*more than 1024 tokens.*`},
		"a call's arguments": {ask{
			native: `"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "` + list("0", 140_000) + `"}]}]`,
			openai: `"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "` + list("0", 140_000) + `"}}]}]`,
		}, `400 .*arguments may hold 131072 values.*`},
		"template variables": {ask{both: hello + `, "chat_template_kwargs": {"a": ` + list("0", 20_000) + `}`},
			`400 .*chat_template_kwargs may hold 16384 values.*`},
	} {
		t.Run(name, func(t *testing.T) {
			onEveryFront(t, c, want.ask, nil, func(t *testing.T, got outcome) { got.want(t, want.pattern) })
		})
	}

	for path, body := range map[string]string{
		"/baton/v1/chat":       `{"messages": ` + list("{}", 400_000) + `}`,
		"/baton/v1/tokenize":   `{"chat": {"messages": ` + list("{}", 400_000) + `}}`,
		"/v1/chat/completions": `{"Messages": ` + list("{}", 400_000) + `}`,
		"/v1/responses":        `{"input": ` + list("{}", 400_000) + `}`,
		"/v1/messages":         `{"system": ` + list("{}", 400_000) + `}`,
		"/detokenize":          `{"tokens": ` + list("1", 400_000) + `}`,
	} {
		if reply := c.post(path, body); reply.status != http.StatusBadRequest || !strings.Contains(reply.body, " at most") {
			t.Errorf("%s answers %d %s", path, reply.status, reply.body)
		}
	}
	_, err := c.Chat(t.Context(), &batonv1.ChatRequest{Messages: slices.Repeat([]*batonv1.ChatMessage{{}}, 400_000)})
	testkit.WantError(t, err, "InvalidArgument", "messages may have 8192 items")

	live := testkit.Must(c.ChatAhead(t.Context()))
	start := &batonv1.ChatRequest{Tools: slices.Repeat([]*batonv1.Tool{{}}, 400_000)}
	check(t, live.Send(&batonv1.ChatUpdate{Kind: &batonv1.ChatUpdate_Start{Start: start}}))
	_, err = live.Recv()
	testkit.WantError(t, err, "tools may have 512 items")

	// Each byte that is not UTF-8 takes three once it is decoded.
	grown := c.post("/v1/completions", `{"prompt": "`+strings.Repeat("\xff", 3<<20)+`"}`)
	if grown.status != http.StatusRequestEntityTooLarge || grown.header.Get("Retry-After") != "" {
		t.Errorf("got %d %s", grown.status, grown.body)
	}
}

func TestACompressedMessageCountsAtItsFullSize(t *testing.T) {
	c := newColocated(t, tiny(t))
	testkit.Must(c.Generate(t.Context(), greedy(seeded(100), 1), grpc.UseCompressor(gzip.Name)))
	_, err := c.Generate(t.Context(), &batonv1.GenerateRequest{Prompt: strings.Repeat("a", 9<<20)}, grpc.UseCompressor(gzip.Name))
	testkit.WantError(t, err, "larger than max")
}

// statusLine returns the first line of the reply to a request that has only its header so far.
func (c *cluster) statusLine(path, key string, length int, header string) (line string, conn io.ReadWriteCloser) {
	const format = "POST %s HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer %s\r\nContent-Length: %d\r\n%s\r\n"
	conn = c.raw(fmt.Sprintf(format, path, key, length, header))
	return testkit.Must(bufio.NewReader(conn).ReadString('\n')), conn
}

// expectContinue makes the gateway say when it begins to read a body.
const expectContinue = "Expect: 100-continue\r\n"

func TestAKeyIsAdmittedBeforeItsBodyIsRead(t *testing.T) {
	c := newCluster(t, "", gateway.Config{OpenLimits: gateway.Limits{Concurrency: 1}})
	line, _ := c.statusLine("/v1/completions", "", 1<<20, expectContinue)
	testkit.WantText(t, line, " 100 ")
	for _, path := range []string{"/v1/completions", "/v1/responses", "/v1/messages", "/tokenize", "/baton/v1/chat", "/baton/v1/prefill"} {
		line, conn := c.statusLine(path, "", 8<<20, "")
		testkit.WantText(t, line, " 429 ")
		// A client that sends its whole body before it reads must not be cut off.
		testkit.Must(conn.Write(make([]byte, 8<<20)))
	}
	silent := testkit.Must(c.conn.NewStream(t.Context(), &grpc.StreamDesc{ClientStreams: true}, batonv1.InferenceService_Chat_FullMethodName))
	if err := silent.RecvMsg(new(batonv1.Completion)); status.Code(err) != codes.ResourceExhausted {
		t.Errorf("a call without its request gave %v", err)
	}
}

func TestBodiesWaitForMemoryWhichOneTenantCannotUseUp(t *testing.T) {
	c := newCluster(t, "", gateway.Config{Keys: twoTenants, RequestMemory: 16 << 20})
	c.addSim(workers.Config{Role: roles.Decode}, sim.Config{Speed: 1000})
	line, upload := c.statusLine("/v1/completions", "flood", 8<<20, expectContinue)
	testkit.WantText(t, line, " 100 ")

	large := &batonv1.TokenizeRequest{Prompt: strings.Repeat("a", 300<<10)}
	waiting := make(chan error, 2)
	go func() {
		_, err := c.Tokenize(withKey(t.Context(), "flood"), large)
		waiting <- err
	}()
	go func() {
		_, err := c.try(t.Context(), http.MethodPost, "/tokenize", `{"prompt": "`+large.GetPrompt()+`"}`, "flood")
		waiting <- err
	}()
	testkit.Eventually(t, "both are admitted", func() bool {
		return strings.Contains(c.send(http.MethodGet, "/metrics", "", "flood").body, `result="admitted"} 3`)
	})
	testkit.Must(c.Tokenize(withKey(t.Context(), "light"), large))
	testkit.Must(c.Generate(withKey(t.Context(), "flood"), greedy(seeded(100), 1)))
	if len(waiting) > 0 {
		t.Fatal("a large body was read beyond the tenant's memory")
	}
	check(t, upload.Close())
	check(t, testkit.Receive(t, "a reply", waiting))
	check(t, testkit.Receive(t, "a reply", waiting))

	c = newCluster(t, "", gateway.Config{RequestMemory: 16 << 20, Timeouts: gateway.Timeouts{Body: 200 * time.Millisecond}})
	c.addSim(workers.Config{Role: roles.Decode}, sim.Config{})
	// A request keeps the memory of whatever its prompt does not account for.
	padded := `{"prompt": "a", "max_tokens": 99999, "ignore_eos": true, "stream": true, "padding": "` + strings.Repeat("a", 5<<20) + `"}`
	testkit.WantText(t, testkit.Must(bufio.NewReader(c.raw(postOf("/v1/completions", padded, len(padded)))).ReadString('\n')), " 200 ")
	line, _ = c.statusLine("/v1/completions", "", 1<<20, "")
	testkit.WantText(t, line, " 429 ")
}

func TestAnUnreadReplyKeepsItsMemoryUntilItsClientReadsOrLeaves(t *testing.T) {
	c := newCluster(t, "", gateway.Config{RequestMemory: 8 << 20, Timeouts: gateway.Timeouts{Body: time.Second}})
	c.addSim(workers.Config{Role: roles.Decode}, sim.Config{})
	large := &batonv1.TokenizeRequest{Prompt: strings.Repeat("a", 1<<20)}
	testkit.Must(c.Tokenize(t.Context(), large))
	ctx, leave := context.WithCancel(t.Context())
	defer leave()
	narrow := testkit.Must(grpc.NewClient(c.conn.Target(),
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy(), grpc.WithStaticStreamWindowSize(64<<10)))
	defer func() { _ = narrow.Close() }()
	unread := testkit.Must(narrow.NewStream(ctx, &grpc.StreamDesc{}, batonv1.InferenceService_Tokenize_FullMethodName))
	check(t, unread.SendMsg(large))
	testkit.Must(unread.Header())
	_, err := c.Tokenize(t.Context(), large)
	testkit.WantError(t, err, "--request-memory")
	leave()
	testkit.Eventually(t, "the memory is free", func() bool {
		_, err := c.Tokenize(t.Context(), large)
		return err == nil
	})
}

func TestAReplyThatIsNotStreamedHasABoundOnEveryFront(t *testing.T) {
	c := newCluster(t, "", gateway.Config{RequestMemory: 1 << 20})
	w := c.addSim(workers.Config{Role: roles.Decode}, sim.Config{Speed: 1000})
	request := ask{both: hello, parameters: `"max_tokens": 150, "ignore_eos": true, "logprobs": true, "top_logprobs": 20`}
	for _, front := range []func(*testing.T, *cluster, ask, bool) outcome{overGRPC, overREST, overOpenAI} {
		front(t, c, request, false).want(t, `400 : .*ask for a stream.*--request-memory`)
		front(t, c, request, true).want(t, `\d+\+150 .*`)
	}
	overResponses(t, c, request, false).want(t, `400 : .*ask for a stream.*`)
	c.awaitIdle(w)
}

func TestAStreamThatIsNotReadPausesGivesUpItsSlotsAndLosesNothing(t *testing.T) {
	request := bulky(greedy(seeded(70), 1000), 4)
	c := newCluster(t, "", gateway.Config{})
	w := c.addSim(workers.Config{Role: roles.Decode}, sim.Config{Speed: 1000})
	want := c.generate(request)
	c.awaitIdle(w)
	w.forgetWarmUp()

	stream := testkit.Must(c.narrowClient().GenerateStream(t.Context(), request))
	testkit.Eventually(t, "the request has given up its slots", func() bool { return w.counts().calls > 0 && w.counts().resident == 0 })
	if computed := w.counts().computed; computed > 1500 {
		t.Errorf("%d tokens were generated for a client that reads none", computed)
	}
	tokens := make([][]int32, 4)
	for event := new(batonv1.Event); !event.GetFinish().GetLast(); {
		event = testkit.Must(stream.Recv())
		tokens[event.GetDelta().GetIndex()] = append(tokens[event.GetDelta().GetIndex()], event.GetDelta().GetTokenIds()...)
	}
	for i, choice := range want.GetChoices() {
		if !slices.Equal(tokens[i], choice.GetTokenIds()) {
			t.Errorf("answer %d has changed", i)
		}
	}
}
