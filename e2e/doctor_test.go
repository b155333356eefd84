package e2e

import (
	"encoding/json"
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"github.com/baton/baton/services/testkit"
)

func TestTheDoctorPassesASoundMachine(t *testing.T) {
	b := start(t, "doctor", "--json", "--model", testkit.Tiny{}.Write(t))
	b.wantExit(0)
	var report struct {
		Passed bool
		Checks []struct{ Name, Outcome string }
		Times  []struct {
			Streams []struct {
				Streams int
				Step    float64 `json:"step_ms"`
			}
		}
	}
	check(t, json.Unmarshal([]byte(b.stdout.String()), &report))
	outcomes := map[string]string{}
	for _, c := range report.Checks {
		outcomes[c.Name] = c.Outcome
	}
	if !report.Passed || outcomes["engine"] != "pass" || outcomes["hand-off to CPU"] != "pass" || outcomes["NVML"] == "" {
		t.Errorf("the checks are %v", outcomes)
	}
	if times := report.Times[0].Streams; len(times) != 3 || times[2].Streams != 64 || times[2].Step <= 0 {
		t.Errorf("the times are %+v", times)
	}
}

func TestTheDoctorReportsAFaultyEngineAndFails(t *testing.T) {
	model := testkit.Tiny{}.Write(t)
	// This library reports success for an import of KV but zeroes part of the KV, which only the logits can show.
	// It spares imports of the size of its first, so that the engine's own check at start-up passes.
	const losesKV = `#define _GNU_SOURCE
		#include <dlfcn.h>
		#include <stdlib.h>
		#include <string.h>
		size_t llama_state_seq_set_data_ext(void *context, const char *state, size_t size, int sequence, unsigned flags) {
			static size_t first;
			first = first ? first : size;
			size_t (*real)(void *, const char *, size_t, int, unsigned) = dlsym(RTLD_NEXT, "llama_state_seq_set_data_ext");
			char *damaged = memcpy(malloc(size), state, size);
			if (size != first) memset(damaged + size - size / 5, 0, size / 5);
			size_t read = real(context, damaged, size, sequence, flags);
			free(damaged);
			return read;
		}`
	for want, source := range map[string]string{
		"FAIL  hand-off to CPU": losesKV,
		"FAIL  prefill on CPU":  `int llama_decode(void) { __builtin_trap(); }`,
		"FAIL  engine":          versioned("2.0.0"),
	} {
		said := start(t, "doctor", "--model", model, "--llama-lib", libraryFrom(t, source, true)).wantExit(1)
		testkit.WantText(t, said, want, "Some checks failed", "NVML")
	}
}

func TestRandomWeightsServeAndAreLabelled(t *testing.T) {
	b, s := up(t, "--model=random:smollm2-135m", "--model-name=other", "--split=always", "--prefill-context=1024", "--decode-context=1024")
	testkit.WantText(t, b.all.String(), "The model has random weights")
	s.wantRoute("split")
	chat := fetch[struct {
		Choices []struct{ Message struct{ Content string } }
	}](s, http.MethodPost, "/v1/chat/completions", `{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8, "ignore_eos": true}`)
	if chat.Choices[0].Message.Content == "" {
		t.Error("a chat has no text")
	}
	out := t.TempDir()
	said := start(t, "bench", "--url", s.url, "--requests=2", "--input-tokens=8", "--output-tokens=2", "--out", out).wantExit(0)
	testkit.WantText(t, said, "(random weights)")
	testkit.WantText(t, string(testkit.Must(os.ReadFile(filepath.Join(out, "result.json")))), `"random_weights"`)

	testkit.WantText(t, start(t, "model", "pull", "random:llama-9").wantExit(1), "no shape", "llama-3.1-8b")
}
