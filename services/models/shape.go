package models

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"path/filepath"
	"slices"
	"strings"

	"github.com/baton/baton/services/models/gguf"
	"github.com/baton/baton/services/term/plaintext"
	"github.com/baton/baton/services/term/progress"
)

// Shape holds the dimensions of a model that determine its speed and memory use.
type Shape struct {
	Parameters float64 `json:"parameters"`
	// Active counts the parameters that each token is multiplied with: no embeddings, and only the experts that the token is routed to.
	Active float64 `json:"active_parameters"`
	// WeightBits is the mean size of a parameter.
	WeightBits float64 `json:"weight_bits"`
	Layers     float64 `json:"layers"`
	Width      float64 `json:"width"`
	Heads      float64 `json:"heads"`
	KVHeads    float64 `json:"kv_heads"`
	HeadSize   float64 `json:"head_size"`
	Context    float64 `json:"context"`

	// A mixture of experts has ExpertParameters in its routed experts. Each token uses ActiveExperts of each layer's Experts.
	Experts          float64 `json:"experts,omitempty"`
	ActiveExperts    float64 `json:"active_experts,omitempty"`
	ExpertParameters float64 `json:"expert_parameters,omitempty"`
	// A hybrid model has full attention in only KVLayers of its layers.
	// The others keep StateBytes in all for each sequence: a sliding window, or a recurrent state.
	KVLayers   float64 `json:"kv_layers,omitempty"`
	StateBytes float64 `json:"state_bytes,omitempty"`
	// LatentSize, if set, is the values that latent attention caches for a token in a layer, in place of keys and values.
	LatentSize float64 `json:"latent_size,omitempty"`
}

// Check returns an error unless every required dimension is positive, and the optional ones agree with them.
func (s Shape) Check() error {
	if !(min(s.Parameters, s.Active, s.WeightBits, s.Layers, s.Width, s.Heads, s.KVHeads, s.HeadSize, s.Context) > 0) {
		return errors.New("it needs parameters, layers, width, heads and context, all above 0")
	}
	isMixture := max(s.Experts, s.ActiveExperts, s.ExpertParameters) > 0
	validMixture := min(s.ActiveExperts, s.ExpertParameters) > 0 && s.ActiveExperts <= s.Experts && s.ExpertParameters < s.Parameters
	if isMixture && !validMixture {
		return errors.New("a mixture needs experts, at most as many active_experts, and fewer expert_parameters than parameters")
	}
	if s.KVLayers > s.Layers {
		return errors.New("it has more kv_layers than layers")
	}
	return nil
}

const configFile = "config.json"

var (
	errLatent    = errors.New("its attention is latent, so the size of its KV does not follow from its heads")
	errRecurrent = errors.New("it has recurrent layers, whose size cannot be read from this file")
)

// ShapeOf returns the shape of a model, given a spec as for Resolve or the path of a config.json.
// It downloads weights only if the model has no config.json, or if the spec names a quantization.
func ShapeOf(ctx context.Context, spec, cacheDir string, display progress.Display) (Shape, error) {
	if strings.HasSuffix(spec, ".json") {
		return shapeOfConfig(spec)
	}
	if !isFile(spec) && !strings.HasPrefix(spec, RandomPrefix) {
		from, quant, err := openSource(ctx, spec, display)
		if err != nil {
			return Shape{}, err
		}
		if quant == "" && slices.Contains(from.files, configFile) {
			if err := from.fetch(ctx, []string{configFile}); err != nil {
				return Shape{}, err
			}
			return shapeOfConfig(filepath.Join(from.dir, configFile))
		}
	}
	model, err := Resolve(ctx, spec, cacheDir, display)
	if err != nil {
		return Shape{}, err
	}
	return shapeOfGGUF(model.Path)
}

func shapeOfGGUF(path string) (Shape, error) {
	file, err := gguf.Open(path)
	if err != nil {
		return Shape{}, err
	}
	a := file.Architecture()
	s := Shape{
		Parameters: float64(file.ModelParameters), WeightBits: 8 * float64(file.ModelSize) / float64(file.ModelParameters),
		Layers: float64(a.BlockCount), Width: float64(a.EmbeddingLength), Heads: float64(a.AttentionHeadCount),
		KVHeads: float64(a.AttentionHeadCountKV), HeadSize: float64(a.AttentionKeyLength), Context: float64(a.MaximumContextLength),
	}
	for _, tensor := range file.TensorInfos {
		switch count := float64(tensor.Elements()); {
		case strings.Contains(tensor.Name, "attn_kv_a"):
			return s, errLatent
		case strings.Contains(tensor.Name, "_exps") && a.ExpertCount > 0:
			s.Experts = float64(a.ExpertCount)
			s.ActiveExperts = float64(a.ExpertUsedCount)
			s.ExpertParameters += count
			s.Active += count * s.ActiveExperts / s.Experts
		case strings.HasPrefix(tensor.Name, "blk."):
			s.Active += count
		}
	}
	return s, s.Check()
}

// shapeConfig holds the fields of config.json that give a shape. A multimodal model has them under text_config.
type shapeConfig struct {
	Text       *shapeConfig `json:"text_config"`
	Layers     float64      `json:"num_hidden_layers"`
	Width      float64      `json:"hidden_size"`
	Inner      float64      `json:"intermediate_size"`
	Heads      float64      `json:"num_attention_heads"`
	KVHeads    float64      `json:"num_key_value_heads"`
	HeadSize   float64      `json:"head_dim"`
	Context    float64      `json:"max_position_embeddings"`
	Vocabulary float64      `json:"vocab_size"`
	Tied       bool         `json:"tie_word_embeddings"`
	Latent     float64      `json:"kv_lora_rank"`

	Experts      float64 `json:"num_experts"`
	LocalExperts float64 `json:"num_local_experts"`
	UsedExperts  float64 `json:"num_experts_per_tok"`
	ExpertInner  float64 `json:"moe_intermediate_size"`
	SharedInner  float64 `json:"shared_expert_intermediate_size"`

	// A hybrid model lists its layers' types, or gives the distance between its full-attention layers.
	LayerTypes       []string `json:"layer_types"`
	FullInterval     float64  `json:"full_attention_interval"`
	Window           float64  `json:"sliding_window"`
	LinearHeads      float64  `json:"linear_num_value_heads"`
	LinearKeySize    float64  `json:"linear_key_head_dim"`
	LinearValueSize  float64  `json:"linear_value_head_dim"`
	MambaLayerLayout string   `json:"hybrid_override_pattern"`
}

// hybridLayers returns how many layers have a sliding window, and how many linear attention.
func (c *shapeConfig) hybridLayers() (windowed, linear float64) {
	for _, kind := range c.LayerTypes {
		switch kind {
		case "sliding_attention":
			windowed++
		case "linear_attention":
			linear++
		}
	}
	if c.LayerTypes == nil && c.FullInterval > 0 {
		linear = c.Layers - math.Floor(c.Layers/c.FullInterval)
	}
	return windowed, linear
}

// shapeOfConfig estimates a shape, assuming a transformer with gated feed-forward layers and 16-bit weights.
func shapeOfConfig(path string) (Shape, error) {
	text, err := plaintext.Read(path)
	c := new(shapeConfig)
	if err == nil {
		err = json.Unmarshal([]byte(text), c)
	}
	if err != nil {
		return Shape{}, fmt.Errorf("read %s: %w", path, err)
	}
	c = cmp.Or(c.Text, c)
	if c.Latent > 0 {
		return Shape{}, errLatent
	}
	if c.MambaLayerLayout != "" || slices.Contains(c.LayerTypes, "mamba") {
		return Shape{}, errRecurrent
	}
	s := Shape{
		WeightBits: 16, Layers: c.Layers, Width: c.Width, Context: c.Context,
		Heads: c.Heads, KVHeads: cmp.Or(c.KVHeads, c.Heads), HeadSize: cmp.Or(c.HeadSize, c.Width/c.Heads),
	}
	// These are the parameters of one layer's attention, and of one feed-forward network. A dense model has one expert.
	attention := 2 * s.Width * s.HeadSize * (s.Heads + s.KVHeads)
	sharedExpert := 3 * s.Width * c.SharedInner
	expert := 3 * s.Width * cmp.Or(c.ExpertInner, c.Inner)
	s.Active = s.Layers * (attention + sharedExpert + cmp.Or(c.UsedExperts, 1)*expert)
	s.Parameters = s.Layers*(attention+sharedExpert+cmp.Or(c.Experts, c.LocalExperts, 1)*expert) + c.Vocabulary*s.Width
	if !c.Tied {
		s.Parameters += c.Vocabulary * s.Width
	}
	if experts := cmp.Or(c.Experts, c.LocalExperts); experts > 0 && c.UsedExperts > 0 {
		s.Experts = experts
		s.ActiveExperts = c.UsedExperts
		s.ExpertParameters = s.Layers * experts * expert
	}
	if windowed, linear := c.hybridLayers(); windowed+linear > 0 {
		// A window holds keys and values in 16 bits, and linear attention a matrix for each head in 32.
		const windowValueBytes, stateValueBytes = 2, 4
		s.KVLayers = max(1, s.Layers-windowed-linear)
		s.StateBytes = windowed*c.Window*2*s.KVHeads*s.HeadSize*windowValueBytes +
			linear*c.LinearHeads*c.LinearKeySize*c.LinearValueSize*stateValueBytes
	}
	if expert <= 0 || s.Check() != nil {
		return s, fmt.Errorf("%s lacks one of num_hidden_layers, hidden_size, intermediate_size, "+
			"num_attention_heads and max_position_embeddings", path)
	}
	return s, nil
}
