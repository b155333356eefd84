package inprocess

import (
	"errors"
	"io"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	reflectionpb "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/baton/baton/gateway"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/bus"
	"github.com/baton/baton/services/fixtures"
	"github.com/baton/baton/workers"
	"github.com/baton/baton/workers/engine/llamacpp"
)

// join puts a stream's events together.
func join(t *testing.T, next func() (*batonv1.Event, error)) *batonv1.Completion {
	t.Helper()
	choice := new(batonv1.Choice)
	joined := &batonv1.Completion{Choices: []*batonv1.Choice{choice}}
	for {
		event, err := next()
		if errors.Is(err, io.EOF) {
			return joined
		}
		check(t, err)
		choice.Text += event.GetDelta().GetText()
		choice.TokenIds = append(choice.TokenIds, event.GetDelta().GetTokenIds()...)
		choice.FinishReason, joined.Usage, joined.Record = event.GetFinish().GetReason(), event.GetFinish().GetUsage(), event.GetFinish().GetRecord()
	}
}

func (c *cluster) overREST(path, body string) *batonv1.Completion {
	reply := c.post(path, body)
	if !strings.HasSuffix(path, "/stream") {
		completion := new(batonv1.Completion)
		check(c.t, protojson.Unmarshal([]byte(reply.body), completion))
		return completion
	}
	lines := slices.Collect(strings.Lines(reply.body))
	return join(c.t, func() (*batonv1.Event, error) {
		if len(lines) == 0 {
			return nil, io.EOF
		}
		event, result := new(batonv1.Event), strings.TrimSuffix(strings.TrimPrefix(lines[0], `{"result":`), "}\n")
		lines = lines[1:]
		return event, protojson.Unmarshal([]byte(result), event)
	})
}

func TestEveryFormOfARequestGivesOneAnswer(t *testing.T) {
	p := newPair(t, tiny(t))
	parameters := &batonv1.Parameters{MaxTokens: new(int32(40)), Seed: new(int64(9)), IgnoreEos: true}
	chat := &batonv1.ChatRequest{Messages: []*batonv1.ChatMessage{{Role: "developer", Content: "é"}, {Role: "user", Content: "hi"}}, Parameters: parameters}
	text := &batonv1.GenerateRequest{Prompt: "<|im_start|>system\né<|im_end|>\n<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n", Parameters: parameters}
	tokens := fixtures.Must(p.Tokenize(t.Context(), &batonv1.TokenizeRequest{Messages: chat.GetMessages()})).GetTokenIds()

	want := p.generate(&batonv1.GenerateRequest{Model: "tiny", PromptTokenIds: tokens, Parameters: parameters})
	for name, got := range map[string]*batonv1.Completion{
		"Generate":             p.generate(text),
		"GenerateStream":       join(t, fixtures.Must(p.GenerateStream(t.Context(), text)).Recv),
		"Chat":                 fixtures.Must(p.Chat(t.Context(), chat)),
		"ChatStream":           join(t, fixtures.Must(p.ChatStream(t.Context(), chat)).Recv),
		"REST generate":        p.overREST("/baton/v1/generate", protojson.Format(text)),
		"REST generate stream": p.overREST("/baton/v1/generate/stream", protojson.Format(text)),
		"REST chat":            p.overREST("/baton/v1/chat", protojson.Format(chat)),
		"REST chat stream":     p.overREST("/baton/v1/chat/stream", protojson.Format(chat)),
	} {
		t.Run(name, func(t *testing.T) {
			wantSameAnswer(t, got, want)
			wantSplit(t, got)
		})
	}
}

func TestRESTListsAndRefuses(t *testing.T) {
	p := newPair(t, tiny(t))
	type listed struct {
		ID, Role string
		PID      int
	}
	got := decode[struct{ Workers []listed }](t, p.get("/baton/v1/workers").body).Workers
	if want := []listed{{"decode", "decode", os.Getpid()}, {"prefill", "prefill", os.Getpid()}}; !slices.Equal(got, want) {
		t.Errorf("the workers are %v", got)
	}
	fixtures.WantText(t, strings.ReplaceAll(p.get("/baton/v1/models").body, " ", ""), `"id":"tiny"`, `"context_tokens":1024`, `"prefill_workers":1`)
	fixtures.WantText(t, strings.ReplaceAll(p.post("/baton/v1/tokenize", `{"prompt": "the"}`).body, " ", ""), `"token_ids":[256,101]`)
	for body, want := range map[string]int{`{"promt": "a"}`: 400, `{"prompt": "a", "prompt_token_ids": [1]}`: 400, `{"prompt": "a", "model": "x"}`: 404} {
		for _, path := range []string{"/baton/v1/generate", "/baton/v1/generate/stream"} {
			if reply := p.post(path, body); reply.status != want {
				t.Errorf("%s %s: got %d %s", path, body, reply.status, reply.body)
			}
		}
	}
}

func TestReadinessFollowsTheDecodeWorkers(t *testing.T) {
	c := newCluster(t, fixtures.Tiny{}.Write(t), gateway.Config{})
	await := func(ready int, serving healthpb.HealthCheckResponse_ServingStatus) {
		fixtures.Eventually(t, "the gateway is "+serving.String(), func() bool {
			health := fixtures.Must(healthpb.NewHealthClient(c.conn).Check(t.Context(), &healthpb.HealthCheckRequest{Service: "baton.v1.InferenceService"}))
			return c.get("/healthz").status == http.StatusOK && c.get("/readyz").status == ready && health.GetStatus() == serving
		})
	}
	c.add(workers.Config{Role: bus.Prefill}, tiny(t))
	await(http.StatusServiceUnavailable, healthpb.HealthCheckResponse_NOT_SERVING)
	if reply := c.post("/v1/completions", `{"prompt": "a"}`); reply.status != http.StatusServiceUnavailable || reply.header.Get("Retry-After") == "" {
		t.Errorf("without a decode worker: %d %s", reply.status, reply.body)
	}
	w := c.add(workers.Config{Role: bus.Decode}, tiny(t))
	await(http.StatusOK, healthpb.HealthCheckResponse_SERVING)
	w.stop()
	await(http.StatusServiceUnavailable, healthpb.HealthCheckResponse_NOT_SERVING)
}

func TestReflectionDescribesTheService(t *testing.T) {
	stream := fixtures.Must(reflectionpb.NewServerReflectionClient(newCluster(t, "", gateway.Config{}).conn).ServerReflectionInfo(t.Context()))
	check(t, stream.Send(&reflectionpb.ServerReflectionRequest{
		MessageRequest: &reflectionpb.ServerReflectionRequest_FileContainingSymbol{FileContainingSymbol: "baton.v1.InferenceService"},
	}))
	fixtures.WantText(t, fixtures.Must(stream.Recv()).String(), "ChatStream")
}

func TestEveryFrontWantsTheKey(t *testing.T) {
	c := newCluster(t, "", gateway.Config{APIKey: "sesame"})
	for key, allowed := range map[string]bool{"": false, "sesam": false, "sesame": true} {
		for _, path := range []string{"/v1/models", "/baton/v1/models"} {
			if reply := c.send(http.MethodGet, path, "", key); reply.status != map[bool]int{true: 200, false: 401}[allowed] {
				t.Errorf("%s with %q: got %d", path, key, reply.status)
			}
		}
		_, err := c.ListModels(metadata.AppendToOutgoingContext(t.Context(), "authorization", "Bearer "+key), &batonv1.ListModelsRequest{})
		if status.Code(err) != map[bool]codes.Code{true: codes.OK, false: codes.Unauthenticated}[allowed] {
			t.Errorf("gRPC with %q: got %v", key, err)
		}
	}
	if reply := c.get("/healthz"); reply.status != http.StatusOK {
		t.Errorf("health needs no key, but got %d", reply.status)
	}
}

func TestTwoModelsStayApart(t *testing.T) {
	p, other := newPair(t, tiny(t)), llamacpp.Config{Model: fixtures.Tiny{Seed: 1}.Write(t)}
	p.add(workers.Config{Role: bus.Decode, ID: "other", Model: "other"}, other)
	request := greedy(seeded(50), 4)
	fixtures.WantError(t, p.begin(request).failure(), "must be one of: other, tiny")
	request = greedy(seeded(50), 4)
	request.Model = "other"
	if record := p.generate(request).GetRecord(); record.GetDecodeWorker() != "other" || p.prefill.counts().calls > 0 {
		t.Errorf("the other model was served as %v", record)
	}
}

func TestAFaultyChatTemplateLeavesPlainPromptsWorking(t *testing.T) {
	for template, want := range map[string]string{
		"{% for m in %}": "chat template is unusable",
		`{{ raise_exception("roles must alternate") }}`: "roles must alternate",
	} {
		c := newColocated(t, llamacpp.Config{Model: fixtures.Tiny{Template: template}.Write(t)})
		_, err := c.Chat(t.Context(), &batonv1.ChatRequest{Messages: []*batonv1.ChatMessage{{Role: "user", Content: "a"}}})
		fixtures.WantError(t, err, "InvalidArgument", want)
		c.generate(greedy(seeded(5), 1))
	}
}
