package sim

import (
	"bytes"
	"embed"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/baton/baton/kvtransfer"
)

// DefaultProfile names the profile that a zero [Config] takes.
const DefaultProfile = "h100-8b"

const (
	profileVersion  = "1"
	maxProfileBytes = 1 << 20

	maxContext    = 1 << 26
	maxSlots      = 1 << 12
	maxBatch      = 1 << 15
	maxVocabulary = 1 << 20
	maxTokenBytes = 1 << 23
)

//go:embed profiles/*.yaml
var embedded embed.FS

// Profile is a model on a device. [LoadProfile] makes one.
type Profile struct {
	// Name is the embedded profile's, or the file's without its extension.
	Name string
	// Model is the name of the model that it stands for.
	Model string

	context, vocabulary, tokenBytes int
	agreement                       float64
	replay                          replay
	prefill, decode                 role
}

// role is what a worker of one role holds, and how fast it is.
type role struct {
	kvTokens, slots, batch int
	times
}

// LoadProfile returns the embedded profile of that name, or else reads a YAML file.
func LoadProfile(nameOrPath string) (Profile, error) {
	content, err := embeddedText(nameOrPath)
	name := nameOrPath
	if err != nil {
		name = strings.TrimSuffix(filepath.Base(nameOrPath), filepath.Ext(nameOrPath))
		content, err = readAtMost(nameOrPath, maxProfileBytes)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return Profile{}, fmt.Errorf("there is no sim profile %q; give a YAML file or one of %s", nameOrPath, embeddedNames())
	}
	p := Profile{vocabulary: leastVocabulary, agreement: 1}
	if err == nil {
		err = p.parse(content, filepath.Dir(nameOrPath))
	}
	if err != nil {
		return Profile{}, fmt.Errorf("sim profile %s: %w", nameOrPath, err)
	}
	p.Name = name
	return p, nil
}

func embeddedText(name string) ([]byte, error) {
	return embedded.ReadFile("profiles/" + name + ".yaml")
}

func embeddedNames() string {
	entries, _ := embedded.ReadDir("profiles")
	names := make([]string, len(entries))
	for i, entry := range entries {
		names[i] = strings.TrimSuffix(entry.Name(), ".yaml")
	}
	return strings.Join(names, ", ")
}

func readAtMost(path string, limit int) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	content, err := io.ReadAll(io.LimitReader(file, int64(limit)+1))
	if len(content) > limit {
		return nil, fmt.Errorf("%s is larger than %d MiB", path, limit>>20)
	}
	return content, err
}

// parse finds a replay file from dir.
func (p *Profile) parse(content []byte, dir string) error {
	var document, next yaml.Node
	decoder := yaml.NewDecoder(bytes.NewReader(content))
	if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
		return fmt.Errorf("it is empty; begin with version: %s", profileVersion)
	} else if err != nil {
		return err
	}
	if err := decoder.Decode(&next); err == nil && next.Content[0].Tag != "!!null" {
		return atLine(&next, "a second document begins; keep one profile in a file")
	} else if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	// The version comes first, because another one may have other keys.
	root := document.Content[0]
	var version string
	switch node := lookUp(root, "version"); {
	case node == nil:
		return atLine(root, "there is no version; begin with version: %s", profileVersion)
	case node.Value != profileVersion:
		return atLine(node, "this Baton reads version %s, not %q", profileVersion, node.Value)
	}
	hasBase := lookUp(root, "base") != nil
	return readMapping("a profile", root, hasBase, []field{
		{"version", true, text(&version)},
		{"base", false, p.readBase},
		{"model", true, text(&p.Model)},
		{"context", true, whole(&p.context, kvtransfer.BlockTokens, maxContext)},
		{"vocabulary", false, whole(&p.vocabulary, leastVocabulary, maxVocabulary)},
		{"kv_bytes_per_token", true, whole(&p.tokenBytes, idBytes, maxTokenBytes)},
		{"agreement", false, number(&p.agreement, 0, 1)},
		{"replay", false, func(key string, value *yaml.Node) error { return p.readReplay(key, value, dir) }},
		{"prefill", true, p.prefill.reader(hasBase)},
		{"decode", true, p.decode.reader(hasBase)},
	})
}

// readBase takes only embedded profiles, so that bases cannot form a ring.
func (p *Profile) readBase(key string, value *yaml.Node) error {
	content, err := embeddedText(value.Value)
	if err != nil {
		return atLine(value, "%s must be one of %s, not %q", key, embeddedNames(), value.Value)
	}
	return p.parse(content, "")
}

func (p *Profile) readReplay(key string, value *yaml.Node, dir string) error {
	var path string
	err := text(&path)(key, value)
	if err != nil {
		return err
	}
	if !filepath.IsAbs(path) {
		path = filepath.Join(dir, path)
	}
	p.replay, err = loadReplay(path, p.vocabulary)
	if err != nil {
		return atLine(value, "replay: %w", err)
	}
	return nil
}

func (r *role) reader(hasBase bool) func(string, *yaml.Node) error {
	const leastBandwidth, mostBandwidth = 1e6, 1e15
	batch := func(key string, value *yaml.Node) error {
		err := whole(&r.batch, kvtransfer.BlockTokens, maxBatch)(key, value)
		if err == nil && r.batch%kvtransfer.BlockTokens != 0 {
			return atLine(value, "%s must be a multiple of %d, not %d", key, kvtransfer.BlockTokens, r.batch)
		}
		return err
	}
	return func(key string, value *yaml.Node) error {
		return readMapping(key, value, hasBase, []field{
			{"kv_tokens", true, whole(&r.kvTokens, kvtransfer.BlockTokens, maxContext)},
			{"slots", true, whole(&r.slots, 1, maxSlots)},
			{"batch", true, batch},
			{"call_seconds", true, number(&r.call, 0, 60)},
			{"token_seconds", true, number(&r.token, 0, 1)},
			{"pair_seconds", true, number(&r.pair, 0, 1e-3)},
			{"context_token_seconds", true, number(&r.contextToken, 0, 1e-2)},
			{"import_bytes_per_second", false, number(&r.importRate, leastBandwidth, mostBandwidth)},
			{"export_bytes_per_second", false, number(&r.exportRate, leastBandwidth, mostBandwidth)},
		})
	}
}
