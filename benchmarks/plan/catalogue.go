package plan

import (
	"cmp"
	"context"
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
	"github.com/baton/baton/services/term/progress"
)

// Catalogue is the built-in catalogue of GPUs and models, as YAML that a user can edit and pass back.
//
//go:embed catalogue.yaml
var Catalogue string

const catalogueVersion = "1"

// gpu is a GPU type's data sheet. The comments in catalogue.yaml give the fields' meanings and units.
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

// readCatalogue returns the built-in catalogue. If path is not empty, that file's entries add to it and override its values.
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

// findModel returns a model of the catalogue, or else reads its shape from its own files.
func (c catalogue) findModel(ctx context.Context, name, cacheDir string, display progress.Display) (model, error) {
	if m, listed := c.models[strings.ToLower(name)]; listed {
		return m, nil
	}
	shape, err := models.ShapeOf(ctx, name, cacheDir, display)
	if err != nil {
		return model{}, fmt.Errorf("--model: %w; the catalogue has %s, and plan's --catalogue adds to it", err, listKeys(c.models))
	}
	return model{shape, name}, nil
}

func (c catalogue) parse(text string) error {
	var document, second yaml.Node
	decoder := yaml.NewDecoder(strings.NewReader(text))
	err := decoder.Decode(&document)
	if errors.Is(err, io.EOF) {
		return errors.New("it is empty; begin with the output of --print-catalogue")
	}
	if err != nil {
		return err
	}
	// A closing "---" makes a second document that is empty, which does no harm.
	err = decoder.Decode(&second)
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	if err == nil && second.Content[0].Tag != "!!null" {
		return fmt.Errorf("line %d: a second document begins", second.Line)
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

// eachKey calls read for each key of a YAML mapping, in lower case, and refuses a key that is set twice.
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
		// Inside braces, a decimal comma starts a new key without a value: {price: 2,50} has the key "50".
		if pair[1].Tag == "!!null" && mapping.Style == yaml.FlowStyle {
			return fmt.Errorf("line %d: %.40q has no value; write decimals with a point", pair[0].Line, key)
		}
		if err := read(key, cmp.Or(pair[1].Alias, pair[1])); err != nil {
			return err
		}
	}
	return nil
}

func parsePositive(text string) (float64, bool) {
	const most = 1e15
	number, err := strconv.ParseFloat(strings.TrimSpace(text), 64)
	return number, err == nil && number > 0 && number < most
}

// readEntry reads the fields of a GPU or a model. All are positive numbers, except for the one called textKey.
func readEntry(entry *yaml.Node, numbers map[string]*float64, textKey string, text *string) error {
	return eachKey(entry, func(key string, value *yaml.Node) error {
		key = strings.ReplaceAll(key, "-", "_")
		number, ok := parsePositive(value.Value)
		switch {
		case key == textKey:
			*text = value.Value
		case numbers[key] == nil:
			return fmt.Errorf("line %d: %.40q is none of %s, %s", value.Line, key, listKeys(numbers), textKey)
		case !ok:
			return fmt.Errorf("line %d: %s is %.40q, and not a plain number above 0, such as 2.5", value.Line, key, value.Value)
		default:
			*numbers[key] = number
		}
		return nil
	})
}

func listKeys[T any](entries map[string]T) string {
	return strings.Join(slices.Sorted(maps.Keys(entries)), ", ")
}

func (c catalogue) readGPU(name string, entry *yaml.Node) error {
	const pcieBandwidth = 32
	g := cmp.Or(c.gpus[name], gpu{PeerBandwidth: pcieBandwidth, HostBandwidth: pcieBandwidth, ComputeShare: 0.6, BandwidthShare: 0.8})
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
		"experts": &m.Experts, "active_experts": &m.ActiveExperts, "expert_parameters": &m.ExpertParameters,
		"kv_layers": &m.KVLayers, "state_bytes": &m.StateBytes, "latent_size": &m.LatentSize,
	}, "source", &m.Source); err != nil {
		return err
	}
	m.Active = cmp.Or(m.Active, m.Parameters)
	m.KVHeads = cmp.Or(m.KVHeads, m.Heads)
	m.HeadSize = cmp.Or(m.HeadSize, m.Width/m.Heads)
	c.models[name] = m
	if err := m.Check(); err != nil {
		return fmt.Errorf("line %d: %.40q: %w", entry.Line, name, err)
	}
	return nil
}

// parsePrices reads the NAME=PRICE values of --price. For the error message, choices lists the names that known accepts.
func parsePrices(pairs []string, known func(name string) bool, choices string) (map[string]float64, error) {
	all := map[string]float64{}
	for _, pair := range pairs {
		name, text, _ := strings.Cut(strings.ToLower(pair), "=")
		price, ok := parsePositive(text)
		name = strings.TrimSpace(name)
		if !ok || !known(name) {
			return nil, fmt.Errorf("--price takes NAME=PRICE with a decimal point, for %s; not %q", choices, pair)
		}
		all[name] = price
	}
	return all, nil
}
