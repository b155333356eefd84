package servers_test

import (
	"slices"
	"testing"

	"github.com/baton/baton/benchmarks/internal/servers"
)

func TestACommandIsSplitAtSpacesOutsideQuotes(t *testing.T) {
	for line, want := range map[string][]string{
		" server\t-m  a.gguf\r\n--port {port} ": {"server", "-m", "a.gguf", "--port", "{port}"},
		`s "my model" my\ model --x='a "b"' ""`: {"s", "my model", "my model", `--x=a "b"`, ""},
		`s "a \"b\"" 'c\d' $HOME ~ *`:           {"s", `a "b"`, `c\d`, "$HOME", "~", "*"},
		"s a#b # it's a comment\n-v":            {"s", "a#b", "-v"},
	} {
		if got, ok := servers.SplitCommand(line); !ok || !slices.Equal(got, want) {
			t.Errorf("%q is split into %q, %t", line, got, ok)
		}
	}
	for _, line := range []string{"", " # nothing", `s "open`, `s 'open`, `s end\`} {
		if got, ok := servers.SplitCommand(line); ok {
			t.Errorf("%q is split into %q", line, got)
		}
	}
}
