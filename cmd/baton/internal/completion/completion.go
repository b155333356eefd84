// Package completion completes a command line in a shell. The shell's script asks
// the program itself, so the script never goes out of date.
package completion

import (
	"slices"
	"strings"

	"github.com/alecthomas/kong"
)

// Argument is the first argument when a shell's script asks for suggestions. The words up to the cursor follow it.
const Argument = "__complete"

// Where there is no suggestion, each script offers file names.
var scripts = map[string]string{
	"bash": `_baton() {
  local IFS=$'\n'
  COMPREPLY=($("$1" ` + Argument + ` "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null))
}
complete -o default -F _baton baton
`,
	"zsh": `_baton() {
  local -a found
  found=(${(f)"$("${words[1]}" ` + Argument + ` "${(@)words[2,CURRENT]}" 2>/dev/null)"})
  if (( $#found )); then compadd -a found; else _files; fi
}
compdef _baton baton
`,
	"fish": `function __baton_complete
    set -l words (commandline -opc)
    set -l current (commandline -ct)
    $words[1] ` + Argument + ` $words[2..] "$current" 2>/dev/null | string match -r '.+'; or __fish_complete_path "$current"
end
complete -c baton -f -a '(__baton_complete)'
`,
}

// Script returns the completion script for a shell.
func Script(shell string) string { return scripts[shell] }

// Suggest returns what the last word could become.
func Suggest(root *kong.Node, words []string) []string {
	// Bash makes a word of the = in --flag=value.
	if len(words) == 0 || words[len(words)-1] == "=" {
		words = append(words, "")
	}
	words = slices.DeleteFunc(words, func(word string) bool { return word == "=" })
	node := root
	flags := slices.Clone(root.Flags)
	// awaiting is the flag whose value the next word is, if any.
	var awaiting *kong.Flag
	find := func(word string) *kong.Flag {
		if i := slices.IndexFunc(flags, func(f *kong.Flag) bool { return word == "--"+f.Name && !f.IsBool() }); i >= 0 {
			return flags[i]
		}
		return nil
	}
	for _, word := range words[:len(words)-1] {
		if awaiting != nil {
			awaiting = nil
		} else if i := slices.IndexFunc(node.Children, func(c *kong.Node) bool { return c.Name == word }); i >= 0 {
			node = node.Children[i]
			flags = append(flags, node.Flags...)
		} else {
			awaiting = find(word)
		}
	}

	current := words[len(words)-1]
	var all []string
	name, _, hasValue := strings.Cut(current, "=")
	switch {
	case awaiting != nil:
		all = awaiting.EnumSlice()
	case hasValue && find(name) != nil:
		for _, value := range find(name).EnumSlice() {
			all = append(all, name+"="+value)
		}
	case strings.HasPrefix(current, "-"):
		for _, flag := range flags {
			if !flag.Hidden {
				all = append(all, "--"+flag.Name)
			}
		}
	case len(node.Positional) > 0:
		all = node.Positional[0].EnumSlice()
	default:
		for _, child := range node.Children {
			if !child.Hidden {
				all = append(all, child.Name)
			}
		}
	}
	return slices.DeleteFunc(all, func(word string) bool {
		return word == "" || strings.HasSuffix(word, "=") || !strings.HasPrefix(word, current)
	})
}
