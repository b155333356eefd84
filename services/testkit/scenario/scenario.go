// Package scenario runs the text scenarios of the policies. A scenario file pairs commands with their expected
// output. With -rewrite, a test writes those outputs anew, so that a change in a policy can be reviewed as a diff.
package scenario

import (
	"cmp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/datadriven"

	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/testkit"
)

// Command is a command's implementation. args are on the command's own line, and lines follow it.
type Command func(args Line, lines []Line) (output string)

// Run runs every file in testdata. newCommands is called once for each file.
func Run(t *testing.T, newCommands func() map[string]Command) {
	datadriven.Walk(t, "testdata", func(t *testing.T, path string) {
		commands := newCommands()
		datadriven.RunTest(t, path, func(t *testing.T, d *datadriven.TestData) string {
			command := commands[d.Cmd]
			if command == nil {
				t.Fatalf("there is no command %q", d.Cmd)
			}
			args := Line{Name: d.Cmd, fields: map[string]string{}}
			for _, arg := range d.CmdArgs {
				args.fields[arg.Key] = strings.Join(arg.Vals, ",")
			}
			var lines []Line
			for text := range strings.Lines(d.Input) {
				lines = append(lines, Parse(text))
			}
			return command(args, lines)
		})
	})
}

// Line is a name, followed by fields of the form key or key=value.
type Line struct {
	Name   string
	fields map[string]string
}

// Parse reads one line of a scenario.
func Parse(text string) Line {
	words := strings.Fields(text)
	line := Line{Name: words[0], fields: map[string]string{}}
	for _, word := range words[1:] {
		key, value, _ := strings.Cut(word, "=")
		line.fields[key] = value
	}
	return line
}

// Has reports whether the line has a field.
func (l Line) Has(key string) bool {
	_, ok := l.fields[key]
	return ok
}

// Text returns a field's value, or "".
func (l Line) Text(key string) string { return l.fields[key] }

// Int returns a field's value, or a default.
func (l Line) Int(key string, absent int) int {
	return testkit.Must(strconv.Atoi(cmp.Or(l.fields[key], strconv.Itoa(absent))))
}

// Duration returns a field's value, or 0.
func (l Line) Duration(key string) time.Duration {
	return testkit.Must(time.ParseDuration(cmp.Or(l.fields[key], "0s")))
}

// Class returns the field "class", which is interactive by default.
func (l Line) Class() policy.Class {
	return cmp.Or(policy.Class(l.fields["class"]), policy.Interactive)
}

// Tokens reads a prompt such as "a2000+b50": runs of so many tokens, which are equal where their letters are.
func Tokens(prompt string) (tokens []int32) {
	for run := range strings.SplitSeq(prompt, "+") {
		tokens = append(tokens, testkit.Prompt(int(run[0]), testkit.Must(strconv.Atoi(run[1:])))...)
	}
	return tokens
}
