package plan

import (
	"cmp"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/baton/baton/services/models"
	"github.com/baton/baton/services/term/plaintext"
)

// Catalogue is the built-in one, as a file to edit.
//
//go:embed catalogue.yaml
var Catalogue string

const catalogueVersion = "1"

type gpu struct {
	Price          float64 `json:"price"`
	TFLOPs         float64 `json:"tflops"`
	Memory         float64 `json:"memory"`
	Bandwidth      float64 `json:"bandwidth"`
	PeerBandwidth  float64 `json:"peer_bandwidth"`
	HostBandwidth  float64 `json:"host_bandwidth"`
	ComputeShare   float64 `json:"compute_share"`
	BandwidthShare float64 `json:"bandwidth_share"`
	Product        string  `json:"product,omitempty"`
}

type model struct {
	models.Shape
	Source string `json:"source"`
}

type catalogue struct {
	gpus   map[string]gpu
	models map[string]model
}

// readCatalogue lays a file, if one is named, over the built-in one.
func readCatalogue(path string) (catalogue, error) {
	c := catalogue{map[string]gpu{}, map[string]model{}}
	if err := c.parse(Catalogue); err != nil || path == "" {
		return c, err
	}
	text, err := plaintext.Read(path)
	if err == nil {
		err = c.parse(text)
	}
	if err != nil {
		return c, fmt.Errorf("--catalogue %s: %w", path, err)
	}
	return c, nil
}

func (c catalogue) parse(text string) error {
	var document, second yaml.Node
	decoder := yaml.NewDecoder(strings.NewReader(text))
	if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
		return errors.New("it is empty; begin with the output of --print-catalogue")
	} else if err != nil {
		return err
	}
	if err := decoder.Decode(&second); !errors.Is(err, io.EOF) && (err != nil || second.Content[0].Tag != "!!null") {
		return cmp.Or(err, fmt.Errorf("line %d: a second document begins", second.Line))
	}
	return eachKey(document.Content[0], func(key string, value *yaml.Node) error {
		switch {
		case key == "gpus":
			return eachKey(value, c.readGPU)
		case key == "models":
			return eachKey(value, c.readModel)
		case key != "version":
			return fmt.Errorf("line %d: a catalogue has version, gpus and models, but no %.40q", value.Line, key)
		case value.Value != catalogueVersion:
			return fmt.Errorf("line %d: this Baton reads version %s, not %.20q", value.Line, catalogueVersion, value.Value)
		}
		return nil
	})
}

// eachKey gives keys in lower case.
func eachKey(mapping *yaml.Node, read func(key string, value *yaml.Node) error) error {
	mapping = cmp.Or(mapping.Alias, mapping)
	if mapping.Kind != yaml.MappingNode && mapping.Tag != "!!null" {
		return fmt.Errorf("line %d: expected lines of the form `name: value`", mapping.Line)
	}
	seen := map[string]bool{}
	for pair := range slices.Chunk(mapping.Content, 2) {
		key := strings.ToLower(strings.TrimSpace(pair[0].Value))
		if seen[key] {
			return fmt.Errorf("line %d: %.40q is set twice", pair[0].Line, key)
		}
		seen[key] = true
		if pair[1].Tag == "!!null" && mapping.Style == yaml.FlowStyle {
			return fmt.Errorf("line %d: %.40q has no value; write decimals with a point", pair[0].Line, key)
		}
		if err := read(key, cmp.Or(pair[1].Alias, pair[1])); err != nil {
			return err
		}
	}
	return nil
}

func positive(text string) (float64, bool) {
	const most = 1e15
	number, err := strconv.ParseFloat(strings.TrimSpace(text), 64)
	return number, err == nil && number > 0 && number < most
}

// readEntry takes numbers above 0, and one text.
func readEntry(entry *yaml.Node, numbers map[string]*float64, textKey string, text *string) error {
	return eachKey(entry, func(key string, value *yaml.Node) error {
		key = strings.ReplaceAll(key, "-", "_")
		number, ok := positive(value.Value)
		switch {
		case key == textKey:
			*text = value.Value
		case numbers[key] == nil:
			return fmt.Errorf("line %d: %.40q is none of %s, %s", value.Line, key, names(numbers), textKey)
		case !ok:
			return fmt.Errorf("line %d: %s is %.40q, and not a plain number above 0, such as 2.5", value.Line, key, value.Value)
		default:
			*numbers[key] = number
		}
		return nil
	})
}

func names[T any](entries map[string]T) string {
	return strings.Join(slices.Sorted(maps.Keys(entries)), ", ")
}

func (c catalogue) readGPU(name string, entry *yaml.Node) error {
	const pcie = 32
	g := cmp.Or(c.gpus[name], gpu{PeerBandwidth: pcie, HostBandwidth: pcie, ComputeShare: 0.6, BandwidthShare: 0.8})
	err := readEntry(entry, map[string]*float64{
		"price": &g.Price, "tflops": &g.TFLOPs, "memory": &g.Memory, "bandwidth": &g.Bandwidth, "peer_bandwidth": &g.PeerBandwidth,
		"host_bandwidth": &g.HostBandwidth, "compute_share": &g.ComputeShare, "bandwidth_share": &g.BandwidthShare,
	}, "product", &g.Product)
	c.gpus[name] = g
	if err == nil && (min(g.Price, g.TFLOPs, g.Memory, g.Bandwidth) == 0 || max(g.ComputeShare, g.BandwidthShare) > 1) {
		return fmt.Errorf("line %d: %.40q needs price, tflops, memory and bandwidth, and shares of at most 1", entry.Line, name)
	}
	return err
}

func (c catalogue) readModel(name string, entry *yaml.Node) error {
	m := cmp.Or(c.models[name], model{Shape: models.Shape{WeightBits: 16}, Source: name})
	if err := readEntry(entry, map[string]*float64{
		"parameters": &m.Parameters, "active_parameters": &m.Active, "weight_bits": &m.WeightBits, "layers": &m.Layers, "width": &m.Width,
		"heads": &m.Heads, "kv_heads": &m.KVHeads, "head_size": &m.HeadSize, "context": &m.Context,
	}, "source", &m.Source); err != nil {
		return err
	}
	m.Active, m.KVHeads, m.HeadSize = cmp.Or(m.Active, m.Parameters), cmp.Or(m.KVHeads, m.Heads), cmp.Or(m.HeadSize, m.Width/m.Heads)
	c.models[name] = m
	if m.Check() != nil {
		return fmt.Errorf("line %d: %.40q: %w", entry.Line, name, m.Check())
	}
	return nil
}

// prices reads NAME=PRICE. The names must be known.
func prices(pairs []string, known func(name string) bool, choices string) (map[string]float64, error) {
	all := map[string]float64{}
	for _, pair := range pairs {
		name, text, _ := strings.Cut(strings.ToLower(pair), "=")
		price, ok := positive(text)
		name = strings.TrimSpace(name)
		if !ok || !known(name) {
			return nil, fmt.Errorf("--price takes NAME=PRICE with a decimal point, for %s; not %q", choices, pair)
		}
		all[name] = price
	}
	return all, nil
}
