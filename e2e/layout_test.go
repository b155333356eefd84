package e2e

import (
	"go/ast"
	"go/parser"
	"go/token"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/baton/baton/services/testkit"
)

// parsedModule has the syntax of every Go file, whatever its build tags, by its path from the module's root.
type parsedModule struct {
	positions *token.FileSet
	files     map[string]*ast.File
}

func parseModule(t *testing.T) parsedModule {
	if len(sources()) < 50 {
		t.Fatalf("found only %q", sources())
	}
	m := parsedModule{positions: token.NewFileSet(), files: map[string]*ast.File{}}
	for _, source := range sources() {
		path := filepath.ToSlash(testkit.Must(filepath.Rel("..", source)))
		content := testkit.Must(os.ReadFile(source))
		m.files[path] = testkit.Must(parser.ParseFile(m.positions, path, content, parser.ParseComments|parser.SkipObjectResolution))
	}
	return m
}

func TestImportsRunOneWay(t *testing.T) {
	const module = "github.com/baton/baton/"
	// A folder may import its own level and those below, except that the folders on the gateway's level may not import each other.
	levels := map[string]int{
		"e2e": 4, "docs": 4, "cmd": 4,
		"gateway": 3, "workers": 3, "benchmarks": 3,
		"services": 2, "kvtransfer": 2,
		"proto": 1,
	}
	top := func(path string) string {
		folder, _, _ := strings.Cut(path, "/")
		return folder
	}
	for path, file := range parseModule(t).files {
		if levels[top(path)] == 0 {
			t.Errorf("%s is in no known top-level folder", path)
		}
		for _, spec := range file.Imports {
			imported, own := strings.CutPrefix(strings.Trim(spec.Path.Value, `"`), module)
			from, to := levels[top(path)], levels[top(imported)]
			acrossPeers := to == from && from == levels["gateway"] && top(imported) != top(path)
			switch {
			case own && (to > from || acrossPeers):
				t.Errorf("%s imports %s", path, imported)
			case own && onlyForTests(imported) && !onlyForTests(path):
				t.Errorf("%s imports what is only for tests", path)
			case strings.Contains(imported, "/yzma/") && !strings.HasPrefix(path, "workers/engine/llamacpp/"):
				t.Errorf("%s calls llama.cpp past the engine's checks", path)
			}
		}
	}
}

// onlyForTests reports whether a file or a package is a test, or exists to support tests.
func onlyForTests(path string) bool {
	return strings.HasSuffix(path, "_test.go") || strings.HasPrefix(path, "services/testkit") || strings.HasPrefix(path, "e2e/compat")
}

// A reader takes the header of an if or a switch for a question, and overlooks an assignment or a call that hides there.
func TestConditionHeadersOnlyDeclare(t *testing.T) {
	module := parseModule(t)
	for _, file := range module.files {
		if ast.IsGenerated(file) {
			continue
		}
		for node := range ast.Preorder(file) {
			var init ast.Stmt
			switch node := node.(type) {
			case *ast.IfStmt:
				init = node.Init
			case *ast.SwitchStmt:
				init = node.Init
			case *ast.TypeSwitchStmt:
				init = node.Init
			}
			assignment, isAssignment := init.(*ast.AssignStmt)
			declares := isAssignment && assignment.Tok == token.DEFINE
			if init != nil && !declares {
				t.Errorf("%s: move this statement out of the header, which may only declare with :=", module.positions.Position(init.Pos()))
			}
		}
	}
}

// Policy takes state and returns a decision, so that the servers, the simulator and text scenarios can all drive the same code.
func TestPolicyIsPure(t *testing.T) {
	ioPackages := []string{"os", "net", "syscall"}
	clockFunctions := map[string][]string{
		"time":    {"Now", "Since", "Until", "After", "AfterFunc", "Sleep", "Tick", "NewTicker", "NewTimer"},
		"context": {"WithTimeout", "WithTimeoutCause", "WithDeadline", "WithDeadlineCause"},
	}
	module := parseModule(t)
	checked := 0
	for path, file := range module.files {
		if !strings.HasPrefix(path, "services/policy/") || strings.HasSuffix(path, "_test.go") {
			continue
		}
		checked++
		// forbidden has the clock functions by the name under which this file imports their package.
		forbidden := map[string][]string{}
		for _, spec := range file.Imports {
			imported := strings.Trim(spec.Path.Value, `"`)
			if root, _, _ := strings.Cut(imported, "/"); slices.Contains(ioPackages, root) {
				t.Errorf("%s imports %s", path, imported)
			}
			name := imported
			if spec.Name != nil {
				name = spec.Name.Name
			}
			forbidden[name] = clockFunctions[imported]
		}
		for node := range ast.Preorder(file) {
			if problem := impurity(node, forbidden); problem != "" {
				t.Errorf("%s: policy %s", module.positions.Position(node.Pos()), problem)
			}
		}
	}
	if checked == 0 {
		t.Error("found no file of services/policy")
	}
}

// impurity says what a node does that policy must not do, or returns the empty string.
func impurity(node ast.Node, forbidden map[string][]string) string {
	switch node := node.(type) {
	case *ast.GoStmt:
		return "starts a goroutine"
	case *ast.SelectorExpr:
		// WaitGroup and errgroup start goroutines by this name.
		if node.Sel.Name == "Go" {
			return "starts a goroutine"
		}
		if pkg, ok := node.X.(*ast.Ident); ok && slices.Contains(forbidden[pkg.Name], node.Sel.Name) {
			return "reads the clock through " + pkg.Name + "." + node.Sel.Name + "; take the time as an argument"
		}
	}
	return ""
}
