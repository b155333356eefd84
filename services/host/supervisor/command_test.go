package supervisor

import (
	"slices"
	"testing"
)

func TestSplitCommand(t *testing.T) {
	for line, want := range map[string][]string{
		" server\t--port {port}\r\n":        {"server", "--port", "{port}"},
		`a '{"b": "\"}' "c 'd' \"e\"" f\ g`: {"a", `{"b": "\"}`, `c 'd' "e"`, "f g"},
		`a''b "" c"d e"f`:                   {"ab", "", "cd ef"},
		"a#b '#c' # it's a comment\nd":      {"a#b", "#c", "d"},
		"$HOME ~ * a|b;c":                   {"$HOME", "~", "*", "a|b;c"},
		"# only a comment":                  nil,
	} {
		if got, err := SplitCommand(line); err != nil || !slices.Equal(got, want) {
			t.Errorf("%q gave %q, %v", line, got, err)
		}
	}
	for _, line := range []string{`a 'b`, `a "b`, `a "b\"`, `a \`} {
		if got, err := SplitCommand(line); err == nil {
			t.Errorf("%q gave %q", line, got)
		}
	}
}
