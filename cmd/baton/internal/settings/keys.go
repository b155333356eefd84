package settings

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/baton/baton/gateway"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/term/plaintext"
)

const (
	keysVersion = "1"
	// maxKeys bounds the cost of authentication, which compares a request's key with every key.
	maxKeys = 10_000

	minWeight = 0.001
	maxWeight = 100_000.0
)

var (
	isYAML = regexp.MustCompile(`(?mi)^[\s{]*["']?(version|keys)["']?\s*:`)
	// bearerToken is the syntax of RFC 6750. It refuses a key that came with quotes, a comma or a label.
	bearerToken = regexp.MustCompile(`^[\w.~+/-]+=*$`)
)

// keyList collects the keys of a file. Its errors quote none of the file's text, which is secret.
type keyList struct {
	keys []gateway.Key
	// lines has the line number of each key, to report a duplicate.
	lines    map[string]int
	defaults gateway.Limits
}

// ReadKeys reads a file with one key on each line, or a YAML file. A limit that the file leaves out comes from defaults.
func ReadKeys(path string, defaults gateway.Limits) ([]gateway.Key, error) {
	text, err := plaintext.Read(path)
	if err != nil {
		return nil, err
	}
	list := keyList{lines: map[string]int{}, defaults: defaults}
	if isYAML.MatchString(text) {
		err = list.readYAML(text)
	} else {
		err = list.readLines(text)
	}
	if err == nil && (len(list.keys) == 0 || len(list.keys) > maxKeys) {
		err = fmt.Errorf("it must hold 1 to %d keys", maxKeys)
	}
	return list.keys, err
}

func (l *keyList) add(line int, key gateway.Key) error {
	if !bearerToken.MatchString(key.Secret) {
		return fmt.Errorf("line %d: a key must be letters, digits and - _ . ~ + /, with any = at its end", line)
	}
	if earlier := l.lines[key.Secret]; earlier > 0 {
		return fmt.Errorf("line %d: the key is already on line %d", line, earlier)
	}
	l.keys = append(l.keys, key)
	l.lines[key.Secret] = line
	return nil
}

func (l *keyList) readLines(text string) error {
	for i, line := range strings.Split(text, "\n") {
		secret, _, _ := strings.Cut(" "+strings.ReplaceAll(line, "\t", " "), " #")
		secret = strings.TrimSpace(secret)
		if secret == "" {
			continue
		}
		if err := l.add(i+1, gateway.Key{Secret: secret, Limits: l.defaults}); err != nil {
			return err
		}
	}
	return nil
}

func (l *keyList) readYAML(text string) error {
	root, err := oneDocument([]byte(text))
	if err != nil {
		return err
	}
	for pair := range slices.Chunk(root.Content, 2) {
		name := keyName(pair[0])
		value := pair[1]
		switch {
		case name == "version" && value.Value == keysVersion:
		case name == "version":
			return fmt.Errorf("line %d: this Baton reads only version %s", value.Line, keysVersion)
		case name != "keys" || value.Kind != yaml.SequenceNode:
			return fmt.Errorf("line %d: expected `version: 1`, or `keys:` and a list", pair[0].Line)
		default:
			for _, entry := range value.Content {
				if err := l.readEntry(entry); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

func (l *keyList) readEntry(entry *yaml.Node) error {
	key := gateway.Key{Limits: l.defaults}
	if entry.Kind != yaml.MappingNode {
		key.Secret = scalarOf(entry)
		return l.add(entry.Line, key)
	}
	limits := map[string]*int{
		"requests-per-minute": &key.RequestsPerMinute,
		"tokens-per-minute":   &key.TokensPerMinute,
		"concurrency":         &key.Concurrency,
	}
	seen := map[string]bool{}
	for pair := range slices.Chunk(entry.Content, 2) {
		name := keyName(pair[0])
		items, _ := itemsOf(pair[1])
		value := strings.Join(items, ",")
		number, err := strconv.Atoi(value)
		switch line := pair[0].Line; {
		case !slices.Contains([]string{"key", "name", "tenant", "class", "operator", "weight"}, name) && limits[name] == nil:
			const fields = "key, name, tenant, class, operator, weight, requests-per-minute, tokens-per-minute and concurrency"
			return fmt.Errorf("line %d: an entry takes %s", line, fields)
		case seen[name]:
			return fmt.Errorf("line %d: %s is set twice; begin each entry with a dash", line, name)
		case name == "key":
			key.Secret = scalarOf(pair[1])
		case name == "name":
			key.Name = strings.TrimSpace(scalarOf(pair[1]))
		case pair[1].Tag == "!!null":
		case name == "weight":
			key.Weight, err = strconv.ParseFloat(value, 64)
			if inRange := key.Weight >= minWeight && key.Weight <= maxWeight; err != nil || !inRange {
				return fmt.Errorf("line %d: weight must be a number from %g to %g, such as 3 or 0.5", line, minWeight, maxWeight)
			}
		case name == "tenant":
			key.Tenant = scalarOf(pair[1])
			if key.Tenant == "" {
				return fmt.Errorf("line %d: tenant must be a name", line)
			}
		case name == "class":
			key.Class = policy.Class(strings.ToLower(value))
			if !slices.Contains(policy.Classes(), key.Class) {
				return fmt.Errorf("line %d: class must be realtime, interactive or batch", line)
			}
		case name == "operator":
			if err := pair[1].Decode(&key.Operator); err != nil {
				return fmt.Errorf("line %d: operator must be true or false", line)
			}
		case err != nil || number < 0:
			return fmt.Errorf("line %d: %s must be a whole number in plain digits; 0 is no limit", line, name)
		default:
			*limits[name] = number
		}
		seen[name] = true
	}
	return l.add(entry.Line, key)
}

// scalarOf returns a scalar's text. For anything else it returns the empty string, so that `null` does not become a key.
func scalarOf(node *yaml.Node) string {
	if node.Kind != yaml.ScalarNode || node.Tag == "!!null" {
		return ""
	}
	return node.Value
}
