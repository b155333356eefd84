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

// DefaultProfile is the profile that is used if a [Config] names none.
const DefaultProfile = "h100-8b"

const (
	profileVersion  = "1"
	maxProfileBytes = 1 << 20

	maxContext    = 1 << 26
	maxGPUs       = 1 << 10
	maxSlots      = 1 << 12
	maxBatch      = 1 << 15
	maxVocabulary = 1 << 20
	maxTokenBytes = 1 << 23
)

//go:embed profiles/*.yaml
var embedded embed.FS

// Profile describes a model on a device: its sizes and its speed. [LoadProfile] returns one.
type Profile struct {
	// Name is the embedded profile's name, or the file's name without its extension.
	Name string
	// Model is the name of the model that is simulated.
	Model string

	// context is the length of the longest sequence.
	context int
	// vocabulary is the number of tokens.
	vocabulary int
	// tokenBytes is the size of one token's KV in f16.
	tokenBytes int
	// agreement and replay configure the predictor.
	agreement float64
	replay    replay

	prefill, decode role
}

// role is the capacity and the speed of a worker in one role.
type role struct {
	// device names what the worker runs on, and gpus counts its GPUs. Both are optional.
	device                 string
	gpus                   int
	kvTokens, slots, batch int
	times
}

// Digest identifies everything that the profile says.
func (p Profile) Digest() string {
	return digest(p.Model, p.context, p.vocabulary, p.tokenBytes, p.agreement, p.replay.digest, p.prefill, p.decode)
}

// GPUs returns how many GPUs a prefill worker and a decode worker stand for.
func (p Profile) GPUs() (prefill, decode int) { return max(1, p.prefill.gpus), max(1, p.decode.gpus) }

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
	var p Profile
	if err == nil {
		p, err = ParseProfile(name, content, filepath.Dir(nameOrPath))
	}
	if err != nil {
		return Profile{}, fmt.Errorf("sim profile %s: %w", nameOrPath, err)
	}
	return p, nil
}

// ParseProfile reads a profile's YAML. A relative path to a replay file is resolved against dir.
func ParseProfile(name string, content []byte, dir string) (Profile, error) {
	p := Profile{Name: name, vocabulary: minVocabulary, agreement: 1}
	err := p.parse(content, dir)
	return p, err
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

// parse reads a profile's YAML into p. A relative path to a replay file is resolved against dir.
func (p *Profile) parse(content []byte, dir string) error {
	root, err := parseDocument(content)
	if err != nil {
		return err
	}
	// The version is checked before the other keys, because another version may have other keys.
	versionNode := lookup(root, "version")
	if versionNode == nil {
		return errorAt(root, "there is no version; begin with version: %s", profileVersion)
	}
	if versionNode.Value != profileVersion {
		return errorAt(versionNode, "this Baton reads version %s, not %q", profileVersion, versionNode.Value)
	}
	var version string
	hasBase := lookup(root, "base") != nil
	return readMapping("a profile", root, hasBase, []field{
		{"version", true, readName(&version)},
		{"base", false, p.readBase},
		{"model", true, readName(&p.Model)},
		{"context", true, readInt(&p.context, kvtransfer.BlockTokens, maxContext)},
		{"vocabulary", false, readInt(&p.vocabulary, minVocabulary, maxVocabulary)},
		{"kv_bytes_per_token", true, readInt(&p.tokenBytes, idBytes, maxTokenBytes)},
		{"agreement", false, readFloat(&p.agreement, 0, 1)},
		{"replay", false, func(key string, value *yaml.Node) error { return p.readReplay(key, value, dir) }},
		{"prefill", true, p.prefill.reader(hasBase)},
		{"decode", true, p.decode.reader(hasBase)},
	})
}

// parseDocument returns the root node of a file that must hold exactly one YAML document.
func parseDocument(content []byte) (*yaml.Node, error) {
	decoder := yaml.NewDecoder(bytes.NewReader(content))
	var first, second yaml.Node
	err := decoder.Decode(&first)
	if errors.Is(err, io.EOF) {
		return nil, fmt.Errorf("it is empty; begin with version: %s", profileVersion)
	}
	if err != nil {
		return nil, err
	}
	err = decoder.Decode(&second)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	// A trailing "---" begins an empty document, which does no harm.
	if err == nil && second.Content[0].Tag != "!!null" {
		return nil, errorAt(&second, "a second document begins; keep one profile in a file")
	}
	return first.Content[0], nil
}

// readBase loads the profile that this one overrides. Only an embedded profile can be a base, so bases cannot form a
// cycle.
func (p *Profile) readBase(key string, value *yaml.Node) error {
	content, err := embeddedText(value.Value)
	if err != nil {
		return errorAt(value, "%s must be one of %s, not %q", key, embeddedNames(), value.Value)
	}
	return p.parse(content, "")
}

func (p *Profile) readReplay(key string, value *yaml.Node, dir string) error {
	var path string
	err := readName(&path)(key, value)
	if err != nil {
		return err
	}
	if !filepath.IsAbs(path) {
		path = filepath.Join(dir, path)
	}
	p.replay, err = loadReplay(path, p.vocabulary)
	if err != nil {
		return errorAt(value, "replay: %w", err)
	}
	return nil
}

// reader returns the reader of the mapping under prefill or decode.
func (r *role) reader(hasBase bool) valueReader {
	const minBandwidth, maxBandwidth = 1e6, 1e15
	batch := func(key string, value *yaml.Node) error {
		err := readInt(&r.batch, kvtransfer.BlockTokens, maxBatch)(key, value)
		if err == nil && r.batch%kvtransfer.BlockTokens != 0 {
			return errorAt(value, "%s must be a multiple of %d, not %d", key, kvtransfer.BlockTokens, r.batch)
		}
		return err
	}
	return func(key string, value *yaml.Node) error {
		return readMapping(key, value, hasBase, []field{
			{"device", false, readName(&r.device)},
			{"gpus", false, readInt(&r.gpus, 1, maxGPUs)},
			{"kv_tokens", true, readInt(&r.kvTokens, kvtransfer.BlockTokens, maxContext)},
			{"slots", true, readInt(&r.slots, 1, maxSlots)},
			{"batch", true, batch},
			{"call_seconds", true, readFloat(&r.call, 0, 60)},
			{"token_seconds", true, readFloat(&r.token, 0, 1)},
			{"pair_seconds", true, readFloat(&r.pair, 0, 1e-3)},
			{"context_token_seconds", true, readFloat(&r.contextToken, 0, 1e-2)},
			{"step_seconds", false, readFloat(&r.step, 0, 60)},
			{"sequence_seconds", false, readFloat(&r.sequence, 0, 1)},
			{"expert_seconds", false, readFloat(&r.experts, 0, 60)},
			{"expert_share", false, readFloat(&r.expertShare, 0, 1)},
			{"import_bytes_per_second", false, readFloat(&r.importRate, minBandwidth, maxBandwidth)},
			{"export_bytes_per_second", false, readFloat(&r.exportRate, minBandwidth, maxBandwidth)},
		})
	}
}
