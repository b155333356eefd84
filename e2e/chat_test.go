package e2e

import (
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/baton/baton/services/testkit"
)

// upForClients serves the default model with a key, and tells clients so through their environment.
func upForClients(t *testing.T, args ...string) {
	t.Setenv("BATON_API_KEY", "sesame")
	model := testkit.DefaultModel(t, "q8_0")
	b, s := up(t, append(args, "--model", model, "--prefill-context=1024", "--decode-context=1024", "--split=always")...)
	t.Setenv("BATON_GRPC", b.await(`gRPC at (\S+)\n`))
	t.Setenv("BATON_HTTP", strings.TrimPrefix(s.url, "http://"))
}

func TestChatAndTheGoExample(t *testing.T) {
	upForClients(t)
	oneShot := start(t, "chat", "--temperature=0", "What is", "the capital of Japan?")
	testkit.WantText(t, oneShot.wantExit(0), "[TTFT ", " tokens/s, ", "split")
	if answer := oneShot.stdout.String(); !strings.Contains(answer, "Tokyo") || strings.Contains(answer, "TTFT") {
		t.Errorf("standard output is %q", answer)
	}
	piped := exec.CommandContext(t.Context(), binary(), "chat", "--temperature=0", "--max-tokens=12", "What is my dog called?")
	piped.Stdin = strings.NewReader("My dog is called Biscuit.\xff\n")
	testkit.WantText(t, launch(t, piped).wantExit(0), "Biscuit")
	t.Setenv("BATON_MODEL_NAME", "SmolLM2-135M-Instruct-q8_0")
	for want, args := range map[string][]string{
		"nothing to ask":   {},
		"another key":      {"--api-key=no", "a"},
		"not served here":  {"--model=gpt", "a"},
		"start `baton up`": {"--grpc", unusedAddress(t), "a"},
	} {
		testkit.WantText(t, start(t, append([]string{"chat"}, args...)...).wantExit(1), want)
	}
	testkit.WantText(t, launch(t, exec.CommandContext(t.Context(), "go", "run", "../docs/examples/go")).wantExit(0), "Tokyo", "TTFT: ")
}

func TestUpServesSeveralModelsWithTheirOwnTemplates(t *testing.T) {
	dir := testkit.Files{"short.jinja": []byte("{{ messages[0].content }}\r\n")}.Write(t, t.TempDir())
	other := filepath.Join(dir, "other.gguf")
	check(t, os.Rename(testkit.Tiny{Seed: 1}.Write(t), other))
	_, s := up(t, "--model", testkit.Tiny{}.Write(t), "--extra-model", other, "--alias=gpt=other", "--split=always",
		"--chat-template", filepath.Join(dir, "short.jinja"))
	for name, want := range map[string]string{"tiny": "tiny split 2", "gpt": "other split 21"} {
		body := `{"model": "` + name + `", "max_tokens": 1, "messages": [{"role": "user", "content": "hi"}]}`
		got := fetch[struct {
			Model string
			Baton struct{ Route string }
			Usage struct {
				Prompt json.Number `json:"prompt_tokens"`
			}
		}](s, http.MethodPost, "/v1/chat/completions", body)
		if got.Model+" "+got.Baton.Route+" "+got.Usage.Prompt.String() != want {
			t.Errorf("%s gave %+v", name, got)
		}
	}
}

func TestUpAnswersWhileItsModelDownloads(t *testing.T) {
	hub := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }))
	t.Cleanup(hub.Close)
	t.Setenv("HF_ENDPOINT", hub.URL)
	address := unusedAddress(t)
	start(t, "up", "--model=owner/slow:q8_0", "--http", address, "--grpc", freePort, "--cold-start-timeout=10ms")
	testkit.Eventually(t, "a request is told that the model is loading", func() bool {
		response, err := http.Post("http://"+address+"/v1/completions", "", strings.NewReader(`{"prompt": "a"}`))
		if err != nil {
			return false
		}
		defer func() { _ = response.Body.Close() }()
		return strings.Contains(string(testkit.Must(io.ReadAll(response.Body))), "owner/slow is still loading")
	})
}
