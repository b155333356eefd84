package inprocess

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	oldopenai "github.com/openai/openai-go"
	oldoption "github.com/openai/openai-go/option"
	"github.com/openai/openai-go/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/baton/baton/gateway"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/engine/llamacpp"
)

func TestAStreamSurvivesASilentPrefill(t *testing.T) {
	p := newPairWith(t, gateway.Config{KeepAlive: time.Millisecond}, tiny(t))
	// silence holds the prefill up until end is called. A client's call returns once it has the status, which only a keep-alive can bring.
	silence := func(t *testing.T) (end func()) {
		p.awaitIdle(p.decode)
		p.decode.say("ok")
		g := p.prefill.holdAt(0)
		return func() {
			g.await(t)
			g.open()
		}
	}
	t.Run("openai-go", func(t *testing.T) {
		end := silence(t)
		stream := p.sdk().Chat.Completions.NewStreaming(t.Context(), chatParams{Messages: turns{openai.UserMessage("a")}})
		end()
		if !stream.Next() || stream.Current().Choices[0].Delta.Role != "assistant" || stream.Current().Choices[0].Delta.Content != "o" {
			t.Errorf("the first chunk is %s, %v", stream.Current().RawJSON(), stream.Err())
		}
		check(t, stream.Close())
	})
	t.Run("an old openai-go", func(t *testing.T) {
		end := silence(t)
		client := oldopenai.NewClient(oldoption.WithBaseURL(p.url + "/v1"))
		text := ""
		messages := []oldopenai.ChatCompletionMessageParamUnion{oldopenai.UserMessage("a")}
		stream := client.Chat.Completions.NewStreaming(t.Context(), oldopenai.ChatCompletionNewParams{Messages: messages})
		end()
		for stream.Next() {
			text += stream.Current().Choices[0].Delta.Content
		}
		check(t, stream.Err())
		if text != "ok" {
			t.Errorf("got %q", text)
		}
	})
	t.Run("a reader that cuts at blank lines", func(t *testing.T) {
		end := silence(t)
		asked := strings.NewReader(object(hello, `"stream": true`))
		request := testkit.Must(http.NewRequestWithContext(t.Context(), http.MethodPost, p.url+"/v1/chat/completions", asked))
		request.Header.Set("Sec-Fetch-Mode", "cors")
		response, err := http.DefaultClient.Do(request)
		check(t, err)
		defer func() { _ = response.Body.Close() }()
		end()
		body := string(testkit.Must(io.ReadAll(response.Body)))
		if !strings.HasPrefix(body, ": keep-alive\n\n") || strings.Contains(body, "alive\ndata") {
			t.Errorf("got %q", body)
		}
	})
	t.Run("gRPC", func(t *testing.T) {
		end := silence(t)
		stream := testkit.Must(p.GenerateStream(t.Context(), &batonv1.GenerateRequest{Prompt: "abc"}))
		if first := testkit.Must(stream.Recv()); first.GetKeepAlive() == nil {
			t.Errorf("the first event is %v", first)
		}
		var last *batonv1.Event
		var elapsed float64
		end()
		for last.GetFinish() == nil {
			last = testkit.Must(stream.Recv())
			if elapsed == 0 {
				elapsed = last.GetDelta().GetElapsedMs()
			}
		}
		finish := last.GetFinish()
		if !finish.GetLast() || finish.GetUsage().GetCompletionTokens() != 3 || finish.GetRecord().GetTtftMs() != elapsed {
			t.Errorf("the first token came at %g ms, and the last event is %v", elapsed, last)
		}
	})
}

func TestADeadlineReachesBothWorkers(t *testing.T) {
	p := newPair(t, tiny(t))
	deadline := time.Now().Add(time.Hour)
	ctx, cancel := context.WithDeadline(t.Context(), deadline)
	defer cancel()
	for _, w := range []*worker{p.prefill, p.decode} {
		g := w.holdAt(0)
		stream := testkit.Must(p.GenerateStream(ctx, greedy(seeded(100), 1)))
		if got, _ := g.await(t).Deadline(); got.Sub(deadline).Abs() > testkit.Patience {
			t.Errorf("the deadline on %s is %s", w.id, got)
		}
		g.open()
		testkit.Must(stream.Recv())
		// Without a prefill worker, the decode worker computes the prompt under the request's own context.
		p.prefill.stop()
	}
}

func TestAPassedDeadlineFreesBothWorkers(t *testing.T) {
	p := newPair(t, tiny(t))
	untilDone := hooks{compute: func(ctx context.Context, _ []engine.Span) error {
		<-ctx.Done()
		return ctx.Err()
	}}
	p.prefill.set(untilDone)
	p.decode.set(untilDone)
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	if _, err := p.Generate(ctx, greedy(seeded(100), 1)); status.Code(err) != codes.DeadlineExceeded {
		t.Errorf("got %v", err)
	}
	p.awaitIdle(p.prefill, p.decode)
}

func TestAnErrorAfterTheFirstTokenIsAnEvent(t *testing.T) {
	p := newPair(t, tiny(t))
	p.decode.set(hooks{compute: func(_ context.Context, spans []engine.Span) error {
		if spans[0].Start > 21 {
			return errors.New("the engine broke")
		}
		return nil
	}})
	a := ask{both: hello, parameters: `"logit_bias": {"97": 100}`}
	for _, got := range []outcome{overREST(t, p.cluster, a, true), overOpenAI(t, p.cluster, a, true)} {
		got.want(t, `0\+0 aa \|decode on decode failed: .*the engine broke`)
	}
	stream := p.sdk().Chat.Completions.NewStreaming(t.Context(), chatParams{Messages: turns{openai.UserMessage("hi")}}, ignoreEOS)
	for stream.Next() {
		if reason := stream.Current().Choices[0].FinishReason; reason != "" {
			t.Errorf("a cut-off answer ends in %s", reason)
		}
	}
	testkit.WantError(t, stream.Err(), "the engine broke")
}

// flood's reply has many megabytes, more than any socket's buffers hold.
var flood = ask{both: hello, parameters: `"n": 12, "max_tokens": 450, "ignore_eos": true, "logprobs": true, "top_logprobs": 20`}

// bulky makes a request's events large: it asks for several choices, each with the most log probabilities.
func bulky(request *batonv1.GenerateRequest, choices int32) *batonv1.GenerateRequest {
	request.Parameters.N = &choices
	request.Parameters.Logprobs = true
	request.Parameters.TopLogprobs = 20
	return request
}

// narrowClient has a small, fixed flow-control window, so a stream that it does not read soon blocks the gateway's writes.
func (c *cluster) narrowClient() batonv1.InferenceServiceClient {
	conn := testkit.Must(grpc.NewClient(c.conn.Target(),
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy(), grpc.WithStaticStreamWindowSize(64<<10)))
	c.t.Cleanup(func() { _ = conn.Close() })
	return batonv1.NewInferenceServiceClient(conn)
}

// raw opens a connection and writes text, reading nothing.
func (c *cluster) raw(text string) net.Conn {
	conn := testkit.Must(new(net.Dialer).DialContext(c.t.Context(), "tcp", strings.TrimPrefix(c.url, "http://")))
	c.t.Cleanup(func() { _ = conn.Close() })
	check(c.t, conn.SetDeadline(time.Now().Add(testkit.Patience)))
	testkit.Must(io.WriteString(conn, text))
	return conn
}

func postOf(path, body string, length int) string {
	return fmt.Sprintf("POST %s HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer slow\r\nContent-Length: %d\r\n\r\n%s", path, length, body)
}

func TestASlowReaderCostsOnlyItsOwnStream(t *testing.T) {
	for name, stall := range map[string]func(*testing.T, *cluster){
		"OpenAI": func(_ *testing.T, c *cluster) {
			body := object(flood.both, flood.parameters, `"stream": true`)
			c.raw(postOf("/v1/chat/completions", body, len(body)))
		},
		"REST": func(_ *testing.T, c *cluster) {
			c.raw(postOf("/baton/v1/chat/stream", flood.nativeBody(), len(flood.nativeBody())))
		},
		"gRPC": func(t *testing.T, c *cluster) {
			ctx := metadata.AppendToOutgoingContext(t.Context(), "authorization", "Bearer slow")
			testkit.Must(c.narrowClient().GenerateStream(ctx, bulky(greedy(seeded(5), 450), 4)))
		},
	} {
		// held reports whether the gateway still has the slow reader's request.
		start := func(t *testing.T, limit time.Duration) (c *cluster, w *worker, held func() bool) {
			c = newCluster(t, testkit.Tiny{}.Write(t), gateway.Config{
				Timeouts: gateway.Timeouts{Write: limit}, Keys: []gateway.Key{
					{Secret: "slow", Limits: gateway.Limits{Concurrency: 1}}, {Secret: "other"},
				},
			})
			w = c.add(workers.Config{Role: roles.Decode}, llamacpp.Config{Context: 512})
			stall(t, c)
			testkit.Eventually(t, "the answers have begun", func() bool { return w.counts().calls > 0 })
			return c, w, func() bool {
				// A unary gRPC call, since the short write limit would hold for an HTTP reply too.
				ctx := metadata.AppendToOutgoingContext(t.Context(), "authorization", "Bearer slow")
				_, err := c.Tokenize(ctx, &batonv1.TokenizeRequest{Prompt: "a"})
				if status.Code(err) == codes.ResourceExhausted {
					return true
				}
				check(t, err)
				return false
			}
		}
		t.Run(name+" holds no slot", func(t *testing.T) {
			// The worker has room for one of these answers at a time, and serves in order.
			c, w, held := start(t, time.Hour)
			overREST(t, c, ask{both: hello, parameters: `"max_tokens": 450, "ignore_eos": true`, key: "other"}, true).want(t, `21\+450 .*`)
			c.awaitIdle(w)
			if !held() {
				t.Error("the slow reader's stream never stalled")
			}
		})
		t.Run(name+" is dropped", func(t *testing.T) {
			_, _, held := start(t, 100*time.Millisecond)
			testkit.Eventually(t, "the request has ended", func() bool { return !held() })
		})
	}
}

func TestASlowOrHugeRequestIsRefused(t *testing.T) {
	c := newCluster(t, "", gateway.Config{Timeouts: gateway.Timeouts{Body: 100 * time.Millisecond}})
	for _, path := range []string{"/v1/completions", "/baton/v1/generate"} {
		for length, want := range map[int]string{100: " 408 ", 1 << 30: " 413 "} {
			testkit.WantText(t, testkit.Must(bufio.NewReader(c.raw(postOf(path, "{", length))).ReadString('\n')), want)
		}
	}
	silent := testkit.Must(c.conn.NewStream(t.Context(), &grpc.StreamDesc{ClientStreams: true},
		batonv1.InferenceService_Generate_FullMethodName))
	if err := silent.RecvMsg(new(batonv1.Completion)); status.Code(err) != codes.Canceled {
		t.Errorf("a call without its request gave %v", err)
	}

	// The client marshals its message after the call has begun, which can take longer than the timeout above.
	c = newCluster(t, "", gateway.Config{})
	_, err := c.Generate(t.Context(), &batonv1.GenerateRequest{Prompt: strings.Repeat("a", 9<<20)})
	testkit.WantError(t, err, "larger than max")

	c = newCluster(t, "", gateway.Config{Timeouts: gateway.Timeouts{Header: 100 * time.Millisecond}})
	if reply, err := io.ReadAll(c.raw("POST /v1/completions HTTP/1.1\r\n")); err != nil || strings.Contains(string(reply), " 200 ") {
		t.Errorf("half a header gave %q, %v", reply, err)
	}
}
