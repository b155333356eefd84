// Package settings reads what operators write: the settings file, API key files, chat templates, secrets,
// and flag values such as sizes and lists of GPUs.
package settings

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/alecthomas/kong"
	"go.yaml.in/yaml/v3"
)

// formatVersion is what a file's optional "version" key may say.
const formatVersion = "1"

// Resolver gives a flag its value from the file, unless the command line or the environment has one.
type Resolver struct {
	pathFlag string
	loaded   bool
	path     string
	values   map[string][]string
	// emptyLines has the credentials without a value. Each is refused only by the commands that would use it.
	emptyLines map[string]int
}

// FileError is an error in the settings file as a whole. Callers unwrap it, since kong blames whichever flag it was resolving.
type FileError struct{ error }

// NewResolver returns a resolver for the file that the flag called pathFlag names.
func NewResolver(pathFlag string) *Resolver {
	return &Resolver{pathFlag: pathFlag, emptyLines: map[string]int{}}
}

// Validate implements kong.Resolver.
func (*Resolver) Validate(*kong.Application) error { return nil }

// Resolve implements kong.Resolver.
func (r *Resolver) Resolve(ctx *kong.Context, _ *kong.Path, flag *kong.Flag) (any, error) {
	if !r.loaded {
		r.loaded = true
		if err := r.load(ctx); err != nil {
			return nil, err
		}
	}
	if slices.ContainsFunc(flag.Envs, func(name string) bool { return os.Getenv(name) != "" }) {
		return nil, nil
	}
	if line, isEmpty := r.emptyLines[flag.Name]; isEmpty {
		const remedy = "give it a value, in quotes if that starts with #, or remove the line"
		return nil, FileError{fmt.Errorf("settings file %s: line %d: %s is empty; %s", r.path, line, flag.Name, remedy)}
	}
	value, inFile := r.values[flag.Name]
	if !inFile {
		return nil, nil
	}
	// A gateway takes all of a list of keys, and a client that shares its file sends the first.
	if !flag.IsSlice() && (flag.Name == "api-key" || flag.Name == "operator-key") {
		return value[0], nil
	}
	if !flag.IsSlice() || flag.Tag.Sep >= 0 {
		return strings.Join(value, ","), nil
	}
	// This flag has no separator because its values may hold commas, so kong gets them as a list.
	items := make([]any, len(value))
	for i := range value {
		items[i] = value[i]
	}
	return items, nil
}

func (r *Resolver) load(ctx *kong.Context) error {
	var known []string
	_ = kong.Visit(ctx.Model, func(node kong.Visitable, next kong.Next) error {
		if flag, ok := node.(*kong.Flag); ok {
			if flag.Name == r.pathFlag {
				r.path, _ = ctx.FlagValue(flag).(string)
			} else if flag.Name != "help" {
				known = append(known, flag.Name)
			}
		}
		return next(nil)
	})
	if r.path == "" {
		return nil
	}
	content, err := os.ReadFile(r.path)
	if err == nil {
		r.values, err = parse(content, known, r.emptyLines)
	}
	if err != nil {
		return FileError{fmt.Errorf("settings file %s: %w", r.path, err)}
	}
	return nil
}

// oneDocument parses YAML that must be a single document. It returns the root: a mapping, or null for an empty file.
func oneDocument(content []byte) (*yaml.Node, error) {
	var document, second yaml.Node
	decoder := yaml.NewDecoder(bytes.NewReader(content))
	if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
		return &yaml.Node{Tag: "!!null"}, nil
	} else if err != nil {
		return nil, err
	}
	root := document.Content[0]
	if root.Kind != yaml.MappingNode && root.Tag != "!!null" {
		return nil, fmt.Errorf("line %d: expected lines of the form `name: value`, with a plain space after the colon", root.Line)
	}
	if err := decoder.Decode(&second); err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	} else if err == nil && second.Content[0].Tag != "!!null" {
		return nil, errors.New("it must hold one YAML document")
	}
	return root, nil
}

// keyName normalizes a key, so that KV_Type means kv-type.
func keyName(node *yaml.Node) string {
	return strings.ReplaceAll(strings.ToLower(node.Value), "_", "-")
}

// parse returns the values for each key. known has the flags of every command, so that one file can serve all commands.
// emptyLines gets the line of each credential that is empty.
func parse(content []byte, known []string, emptyLines map[string]int) (map[string][]string, error) {
	root, err := oneDocument(content)
	if err != nil {
		return nil, err
	}
	values := map[string][]string{}
	for pair := range slices.Chunk(root.Content, 2) {
		name := keyName(pair[0])
		items, ok := itemsOf(pair[1])
		value := strings.Join(items, ",")
		_, repeated := values[name]
		switch line := pair[0].Line; {
		case name == "version" && value != formatVersion:
			return nil, fmt.Errorf("line %d: this Baton reads version %s, not %q", line, formatVersion, value)
		case name != "version" && !slices.Contains(known, name):
			return nil, fmt.Errorf("line %d: no flag is called %q", line, pair[0].Value)
		case repeated:
			return nil, fmt.Errorf("line %d: %s is set twice", line, name)
		case !ok:
			return nil, fmt.Errorf("line %d: %s takes a value or a list of values", line, name)
		case IsCredential(name) && isEmpty(pair[1]):
			emptyLines[name] = line
		case pair[1].Tag != "!!null":
			values[name] = items
		}
	}
	return values, nil
}

var credentialName = regexp.MustCompile(`^(api-key|operator-key|engine-key|key-|cluster-|tls-|nats-c)`)

// IsCredential reports whether a flag is a key, a key's limit, a secret or a certificate. Such a flag must not be empty, since that
// would turn a protection off that the operator meant to have.
func IsCredential(flag string) bool { return credentialName.MatchString(flag) }

// isEmpty reports whether a value is missing or blank, or is a list with no item or with such a one.
func isEmpty(node *yaml.Node) bool {
	switch node.Kind {
	case yaml.AliasNode:
		return isEmpty(node.Alias)
	case yaml.SequenceNode:
		return len(node.Content) == 0 || slices.ContainsFunc(node.Content, isEmpty)
	default:
		return node.Tag == "!!null" || strings.TrimSpace(node.Value) == ""
	}
}

// itemsOf returns a scalar as one item, or the items of a list of scalars. For anything else ok is false.
func itemsOf(node *yaml.Node) (items []string, ok bool) {
	if node.Kind == yaml.AliasNode {
		node = node.Alias
	}
	if node.Kind != yaml.SequenceNode {
		return []string{node.Value}, node.Kind == yaml.ScalarNode
	}
	items = make([]string, len(node.Content))
	for i, item := range node.Content {
		if item.Kind != yaml.ScalarNode {
			return nil, false
		}
		items[i] = item.Value
	}
	return items, true
}
