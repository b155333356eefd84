//go:build clients

package inprocess

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/baton/baton/gateway"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/workers"
)

// This test needs the libraries that need_clients in .ci/tools.sh installs.
func TestClientLibrariesFinishAToolLoop(t *testing.T) {
	c := newCluster(t, "", gateway.Config{Keys: []gateway.Key{{Secret: "made-up"}}})
	w := c.add(workers.Config{Role: roles.Decode}, agentModel(t))
	w.reply(func(prompt string) string {
		if strings.Contains(prompt, "sunny in Paris") {
			return "<think>Done.</think>It is sunny."
		}
		return "<think>I need the tool.</think>One moment." + calling(`{"name": "get_weather", "arguments": {"city": "Paris"}}`)
	})
	for _, command := range []string{
		"python tool_loops.py openai", "python tool_loops.py agents", "python tool_loops.py pydantic", "python tool_loops.py anthropic",
		"node tool_loops.cjs openai", "node tool_loops.cjs anthropic",
	} {
		words := strings.Fields(command)
		client := exec.CommandContext(t.Context(), words[0], filepath.Join("testdata", words[1]), words[2], c.url)
		client.Env = []string{"PATH=" + os.Getenv("PATH"), "NODE_PATH=" + os.Getenv("NODE_PATH"), "PYTHONDONTWRITEBYTECODE=1"}
		// Each client runs its loop twice: plain, and streamed.
		if output, err := client.CombinedOutput(); err != nil || strings.Count(string(output), "answer: It is sunny.\n") != 2 {
			t.Errorf("%s: %v\n%s", command, err, output)
		}
	}
}
