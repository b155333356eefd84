package e2e

import (
	"go/parser"
	"go/token"
	"path/filepath"
	"strings"
	"testing"

	"github.com/baton/baton/services/testkit"
)

func TestImportsRunOneWay(t *testing.T) {
	const module = "github.com/baton/baton/"
	levels := map[string]int{"e2e": 4, "docs": 4, "cmd": 4, "gateway": 3, "workers": 3, "benchmarks": 3, "services": 2, "kvtransfer": 2, "proto": 1}
	top := func(path string) string {
		folder, _, _ := strings.Cut(path, "/")
		return folder
	}
	if len(sources()) < 50 {
		t.Fatalf("found only %q", sources())
	}
	for _, source := range sources() {
		file := testkit.Must(parser.ParseFile(token.NewFileSet(), source, nil, parser.ImportsOnly))
		path := filepath.ToSlash(testkit.Must(filepath.Rel("..", source)))
		if levels[top(path)] == 0 {
			t.Errorf("%s is in no known top-level folder", path)
		}
		for _, spec := range file.Imports {
			imported, own := strings.CutPrefix(strings.Trim(spec.Path.Value, `"`), module)
			from, to := levels[top(path)], levels[top(imported)]
			switch {
			case own && (to > from || to == from && from == levels["gateway"] && top(imported) != top(path)):
				t.Errorf("%s imports %s", path, imported)
			case own && strings.HasPrefix(imported, "services/testkit") && !strings.HasSuffix(path, "_test.go"):
				t.Errorf("%s imports what is only for tests", path)
			case strings.Contains(imported, "/yzma/") && !strings.HasPrefix(path, "workers/engine/llamacpp/"):
				t.Errorf("%s calls llama.cpp past the engine's checks", path)
			}
		}
	}
}
