package main

// e2e/compat/record.sh compiles this file into a release, so it may use nothing of this package but newParser and commands.

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/alecthomas/kong"

	"github.com/baton/baton/e2e/compat"
)

func TestCompatCommandsAndFlags(t *testing.T) {
	parser, err := newParser(new(commands))
	if err != nil {
		t.Fatal(err)
	}
	current := compat.Inventory{}
	settingsKeys := compat.Inventory{}
	for _, command := range append(parser.Model.Leaves(true), parser.Model.Node) {
		current.Add(command.FullPath())
		for _, argument := range command.Positional {
			current.Add(command.FullPath()+" <"+argument.Name+">", describeValue(argument)...)
		}
		for _, flag := range command.Flags {
			if flag.Hidden {
				continue
			}
			current.Add(command.FullPath()+" --"+flag.Name, append(describeValue(flag.Value), flag.Envs...)...)
			if flag.Name != "help" && flag.Name != "config" {
				settingsKeys.Add(flag.Name)
			}
		}
	}
	for _, release := range compat.Releases(t, "../../e2e/compat") {
		release.Check(t, "flags", current)
		release.Check(t, "settings-keys", settingsKeys)

		path := filepath.Join(t.TempDir(), "baton.yaml")
		everyKey := strings.Join(release.Read(t, "settings-keys").Subjects(), ":\n") + ":\n"
		if err := os.WriteFile(path, []byte(everyKey), 0o600); err != nil {
			t.Fatal(err)
		}
		// A parser reads its settings file only once.
		parser, err := newParser(new(commands))
		if err == nil {
			_, err = parser.Parse([]string{"version", "--config", path})
		}
		if err != nil {
			t.Errorf("a settings file with every key of %s is refused: %v", release, err)
		}
	}
}

// describeValue says how a flag or an argument may be written.
func describeValue(value *kong.Value) []string {
	facts := []string{"value"}
	if value.IsBool() {
		facts = []string{"switch"}
	}
	if value.IsSlice() {
		facts = append(facts, "repeatable")
	}
	if value.Tag.Negatable != "" {
		facts = append(facts, "negatable")
	}
	if !value.Required {
		facts = append(facts, "optional")
	}
	for _, choice := range value.EnumSlice() {
		if choice != "" {
			facts = append(facts, "="+choice)
		}
	}
	return facts
}
