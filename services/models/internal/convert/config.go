package convert

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math"

	"github.com/baton/baton/services/models/gguf"
)

const (
	maxLayers     = 1024
	maxVocabulary = 1 << 22
	maxHeadSize   = 1 << 12
)

// config holds the fields of a Hugging Face config.json that the conversion reads.
type config struct {
	ModelType       string    `json:"model_type"`
	Activation      string    `json:"hidden_act"`
	Hidden          int       `json:"hidden_size"`
	Intermediate    int       `json:"intermediate_size"`
	Layers          int       `json:"num_hidden_layers"`
	Heads           int       `json:"num_attention_heads"`
	KVHeads         int       `json:"num_key_value_heads"`
	HeadSize        int       `json:"head_dim"`
	Context         int       `json:"max_position_embeddings"`
	Vocabulary      int       `json:"vocab_size"`
	NormEpsilon     float64   `json:"rms_norm_eps"`
	TiedEmbeddings  bool      `json:"tie_word_embeddings"`
	SlidingWindow   bool      `json:"use_sliding_window"`
	Quantization    *struct{} `json:"quantization_config"`
	BOS             tokenIDs  `json:"bos_token_id"`
	EOS             tokenIDs  `json:"eos_token_id"`
	RoPE            rope      `json:"rope_parameters"`
	LegacyRoPE      *rope     `json:"rope_scaling"` // before transformers 5
	LegacyRoPETheta float64   `json:"rope_theta"`
}

// rope holds the settings of rotary position embeddings.
type rope struct {
	Type            string   `json:"rope_type"`
	LegacyType      string   `json:"type"`
	Theta           float64  `json:"rope_theta"`
	Factor          float64  `json:"factor"`
	OriginalContext int      `json:"original_max_position_embeddings"`
	LowFrequency    float64  `json:"low_freq_factor"`
	HighFrequency   float64  `json:"high_freq_factor"`
	AttentionFactor *float64 `json:"attention_factor"`
	BetaFast        *float64 `json:"beta_fast"`
	BetaSlow        *float64 `json:"beta_slow"`
}

// tokenIDs decodes from a single id, a list of ids, or null.
type tokenIDs []int

func (ids *tokenIDs) UnmarshalJSON(data []byte) error {
	if err := json.Unmarshal(data, (*[]int)(ids)); err == nil {
		return nil
	}
	*ids = tokenIDs{0}
	return json.Unmarshal(data, &(*ids)[0])
}

// readConfig reads and validates config.json, and fills in the defaults that transformers would.
func readConfig(dir string) (config, error) {
	// Read only the type first, because other architectures use the same keys with other JSON types, which would fail to decode.
	kind, err := readJSON[struct {
		ModelType string `json:"model_type"`
	}](dir, "config.json")
	if err != nil {
		return config{}, err
	}
	if kind.ModelType != "llama" && kind.ModelType != "qwen2" {
		return config{}, unsupported(fmt.Sprintf("the architecture %q", kind.ModelType))
	}
	c, err := readJSON[config](dir, "config.json")
	smallestSize := min(c.Hidden, c.Intermediate, c.Layers, c.Heads, c.Context, c.Vocabulary)
	switch {
	case err != nil:
		return c, err
	case c.Quantization != nil:
		return c, unsupported("weights that are already quantized")
	case c.SlidingWindow:
		return c, unsupported("sliding-window attention")
	case cmp.Or(c.Activation, "silu") != "silu":
		return c, unsupported(fmt.Sprintf("the activation %q", c.Activation))
	case smallestSize <= 0 || c.Layers > maxLayers || c.Vocabulary > maxVocabulary:
		return c, errors.New("config.json needs sensible values for hidden_size, intermediate_size, num_hidden_layers, " +
			"num_attention_heads, max_position_embeddings and vocab_size")
	}
	c.KVHeads = cmp.Or(c.KVHeads, c.Heads)
	c.HeadSize = cmp.Or(c.HeadSize, c.Hidden/c.Heads)
	if c.HeadSize <= 0 || c.HeadSize%2 != 0 || c.HeadSize > maxHeadSize {
		return c, fmt.Errorf("config.json gives attention heads the impossible size %d", c.HeadSize)
	}
	c.NormEpsilon = cmp.Or(c.NormEpsilon, 1e-6)
	theta := c.RoPE.Theta
	if c.LegacyRoPE != nil {
		c.RoPE = *c.LegacyRoPE
	}
	c.RoPE.Theta = cmp.Or(c.RoPE.Theta, theta, c.LegacyRoPETheta, 10000)
	c.RoPE.Type = cmp.Or(c.RoPE.Type, c.RoPE.LegacyType, "default")
	c.RoPE.OriginalContext = cmp.Or(c.RoPE.OriginalContext, c.Context)
	return c, nil
}

// writeMetadata adds the architecture's hyperparameters to a GGUF file.
func (c config) writeMetadata(out *gguf.Writer) error {
	arch := c.ModelType
	out.String("general.architecture", arch)
	out.Uint(arch+".context_length", c.Context)
	out.Uint(arch+".embedding_length", c.Hidden)
	out.Uint(arch+".feed_forward_length", c.Intermediate)
	out.Uint(arch+".block_count", c.Layers)
	out.Uint(arch+".vocab_size", c.Vocabulary)
	out.Uint(arch+".attention.head_count", c.Heads)
	out.Uint(arch+".attention.head_count_kv", c.KVHeads)
	out.Uint(arch+".attention.key_length", c.HeadSize)
	out.Uint(arch+".attention.value_length", c.HeadSize)
	out.Float(arch+".attention.layer_norm_rms_epsilon", c.NormEpsilon)
	out.Uint(arch+".rope.dimension_count", c.HeadSize)
	out.Float(arch+".rope.freq_base", c.RoPE.Theta)

	switch r := c.RoPE; {
	case r.Type == "default":
	case r.Factor <= 0 || r.AttentionFactor != nil || r.BetaFast != nil || r.BetaSlow != nil:
		return unsupported(fmt.Sprintf("these settings of the RoPE scaling %q", r.Type))
	case r.Type == "linear", r.Type == "yarn":
		out.String(arch+".rope.scaling.type", r.Type)
		out.Float(arch+".rope.scaling.factor", r.Factor)
		out.Uint(arch+".rope.scaling.original_context_length", r.OriginalContext)
	case r.Type == "llama3" && arch == "llama" && r.HighFrequency > r.LowFrequency:
		out.Add(gguf.Tensor{Name: "rope_freqs.weight", Shape: []int{c.HeadSize / 2}, Type: gguf.F32, Row: r.llama3Divisors})
	default:
		return unsupported(fmt.Sprintf("the RoPE scaling %q", r.Type))
	}
	return nil
}

// llama3Divisors computes Llama 3's RoPE scaling as a divisor for each frequency: Factor for long wavelengths,
// 1 for short ones, and a blend in between.
func (r rope) llama3Divisors(_ int, divisors []float32) error {
	for i := range divisors {
		wavelength := 2 * math.Pi * math.Pow(r.Theta, float64(i)/float64(len(divisors)))
		turns := float64(r.OriginalContext) / wavelength
		kept := min(1, max(0, (turns-r.LowFrequency)/(r.HighFrequency-r.LowFrequency)))
		divisors[i] = float32(1 / (kept + (1-kept)/r.Factor))
	}
	return nil
}
