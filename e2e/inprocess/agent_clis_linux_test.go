//go:build agents

package inprocess

import (
	"flag"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/baton/baton/gateway"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers"
	"github.com/baton/baton/workers/engine/llamacpp"
)

var agentPrograms = flag.String("agents", "", "the folder with the programs codex and claude")

const codexSettings = `model = "tiny"
model_provider = "baton"
model_context_window = 98304

[model_providers.baton]
name = "Baton"
base_url = "URL/v1"
env_key = "BATON_API_KEY"
`

// Each agent has the model read a file with one of its own tools. The agents are other people's programs, so they get no network.
func TestCodexAndClaudeCodeFinishAToolLoop(t *testing.T) {
	if len(testkit.Must(net.Interfaces())) != 1 {
		t.Fatal("this test needs a network namespace that has only loopback; give go test -exec 'unshare --map-current-user --keep-caps --net'")
	}
	check(t, exec.CommandContext(t.Context(), "ip", "link", "set", "lo", "up").Run())
	c := newCaching(t, gateway.Config{Keys: []gateway.Key{{Secret: "made-up"}}, KeepAlive: 5 * time.Second, StallLimit: 10 * time.Minute})
	w := c.add(workers.Config{Role: roles.Decode}, llamacpp.Config{
		Model: testkit.Tiny{Template: showsReasoning, Context: 96 << 10}.Write(t), Context: 96 << 10, Batch: 512, Slots: 2,
	})
	for command, call := range map[string]string{
		"codex exec --skip-git-repo-check --sandbox danger-full-access": `{"name": "exec_command", "arguments": {"cmd": "cat FILE"}}`,
		"claude -p": `{"name": "Read", "arguments": {"file_path": "FILE"}}`,
	} {
		home := t.TempDir()
		file := filepath.Join(home, "note.txt")
		check(t, os.WriteFile(file, []byte("The word is quokka."), 0o600))
		check(t, os.Mkdir(filepath.Join(home, ".codex"), 0o700))
		check(t, os.WriteFile(filepath.Join(home, ".codex", "config.toml"), []byte(strings.Replace(codexSettings, "URL", c.url, 1)), 0o600))
		called := false
		w.reply(func(computed string) string {
			t.Logf("%s: %d bytes of a prompt were computed", command, len(computed))
			if strings.Contains(computed, "quokka") {
				return "<think>Got it.</think>The note says quokka."
			}
			if called {
				return "The result is missing."
			}
			called = true
			return "<think>I will read it.</think>" + calling(strings.Replace(call, "FILE", file, 1))
		})

		words := append(strings.Fields(command), "What does note.txt say?")
		agent := exec.CommandContext(t.Context(), filepath.Join(*agentPrograms, words[0]), words[1:]...)
		agent.Dir = home
		agent.Env = []string{
			"HOME=" + home, "PATH=" + os.Getenv("PATH"), "BATON_API_KEY=made-up",
			"ANTHROPIC_BASE_URL=" + c.url, "ANTHROPIC_API_KEY=made-up", "ANTHROPIC_MODEL=tiny", "CLAUDE_CODE_MAX_CONTEXT_TOKENS=98304",
		}
		output, err := agent.CombinedOutput()
		t.Logf("%s", output)
		check(t, err)
		testkit.WantText(t, string(output), "The note says quokka.")
	}
}
