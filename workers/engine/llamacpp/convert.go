package llamacpp

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	parser "github.com/gpustack/gguf-parser-go"

	"github.com/baton/baton/kvtransfer"
)

// converter rewrites one model's states in another format. It does not change after Open.
type converter struct {
	refusal    error // why this model's KV cannot be converted
	key, value head
	modelTraits
}

// modelTraits are what changes the layout of a model's state.
type modelTraits struct {
	window        bool // a second cache may follow the first
	recurrent     bool // a state that no KV type changes follows the caches
	multiAxisRoPE bool // cells have more coordinates
}

func (t modelTraits) cellBytes() int {
	if t.multiAxisRoPE {
		return multiAxisCellBytes
	}
	return plainCellBytes
}

// head is an attention head's part of a row of K or V.
type head struct {
	size     int
	rotation int // how many values llama.cpp rotates together; 0 if it rotates none
}

// rotationIn is the width that a state in a format records.
func (h head) rotationIn(format kvtransfer.Format) int {
	if format.Rotated {
		return h.rotation
	}
	return 0
}

func newConverter(arch parser.GGUFArchitecture, traits modelTraits) converter {
	k, v := arch.AttentionKeyLength, arch.AttentionValueLength
	c := converter{key: head{size: int(k)}, value: head{size: int(v)}, modelTraits: traits}
	switch {
	case k == 0 || v == 0:
		c.refusal = errors.New("it has no attention heads")
	case arch.AttentionKeyValueLORARank > 0 || arch.AttentionKeyLengthMLA > 0:
		c.refusal = errors.New("it uses latent attention")
	case cmp.Or(arch.AttentionKeyLengthSWA, k) != k || cmp.Or(arch.AttentionValueLengthSWA, v) != v:
		c.refusal = errors.New("its layers differ in head size")
	case k%q8Values != 0 || v%q8Values != 0:
		c.refusal = fmt.Errorf("its head size is no multiple of %d", q8Values)
	}
	if k%leastRotation == 0 {
		c.key.rotation = int(k & -k)
	}
	if v%leastRotation == 0 {
		c.value.rotation = leastRotation
	}
	return c
}

// Convert implements engine.Engine.
func (e *Engine) Convert(state []byte, from, to kvtransfer.Format) ([]byte, error) {
	return e.converter.convert(state, from, to)
}

func (c *converter) convert(state []byte, from, to kvtransfer.Format) ([]byte, error) {
	target, err := encodingOf(to)
	if err != nil {
		return nil, err
	}
	caches, rest, err := c.parse(state, from)
	if err != nil {
		return nil, err
	}
	if from == to {
		return slices.Clone(state), nil
	}
	source, size := encodings[from.Type], len(state)
	for _, cache := range caches {
		for _, tensor := range cache.tensors {
			rows := len(tensor) - layerHeaderBytes
			size += target.bytes(source.values(rows)) - rows
		}
	}
	// Few enough values to stay in the first-level cache, and whole rotations.
	values := make([]float32, max(2048, c.key.rotation))
	out := append(make([]byte, 0, size), state[:stateHeaderBytes]...)
	for _, cache := range caches {
		out = append(out, cache.prefix...)
		if len(cache.tensors) > 0 {
			cache.keyRotation, cache.valueRotation = c.key.rotationIn(to), c.value.rotationIn(to)
		}
		out = le.AppendUint32(out, uint32(cache.keyRotation))
		out = le.AppendUint32(out, uint32(cache.valueRotation))
		for i, tensor := range cache.tensors {
			out = le.AppendUint32(out, uint32(kvTypes[to.Type]))
			out = le.AppendUint64(out, uint64(target.bytes(source.values(int(le.Uint64(tensor[4:]))))))
			rotation := c.headOf(cache, i).rotation
			for piece := range slices.Chunk(tensor[layerHeaderBytes:], source.bytes(len(values))) {
				values := values[:source.values(len(piece))]
				source.decode(values, piece)
				if from.Rotated != to.Rotated && rotation > 0 {
					rotate(values, rotation)
				}
				end := len(out) + target.bytes(len(values))
				target.encode(out[len(out):end], values)
				out = out[:end]
			}
		}
	}
	return append(out, rest...), nil
}

func (c *converter) headOf(cache savedCache, tensor int) head {
	if tensor < len(cache.tensors)/2 {
		return c.key
	}
	return c.value
}

var errLayout = errors.New("the KV is not laid out as expected")

// parse returns a state's caches, whose rows are whole heads in the format, and what follows them.
func (c *converter) parse(state []byte, format kvtransfer.Format) (caches []savedCache, rest []byte, err error) {
	if c.refusal != nil {
		return nil, nil, fmt.Errorf("this model's KV cannot be converted: %w; give all workers one KV type", c.refusal)
	}
	source, err := encodingOf(format)
	if err != nil {
		return nil, nil, err
	}
	first, rest, ok := parseCache(state[min(stateHeaderBytes, len(state)):], c.cellBytes())
	caches = []savedCache{first}
	if second, after, found := parseCache(rest, c.cellBytes()); found && c.window {
		caches, rest = append(caches, second), after
	}
	if !ok || (len(rest) > 0) != c.recurrent {
		return nil, nil, errLayout
	}
	for _, cache := range caches {
		for i, tensor := range cache.tensors {
			if le.Uint32(tensor) != uint32(kvTypes[format.Type]) {
				return nil, nil, fmt.Errorf("the KV is not in %s", format.Type)
			}
			if cache.cellCount == 0 || le.Uint64(tensor[4:])%uint64(source.bytes(c.headOf(cache, i).size)) != 0 {
				return nil, nil, errLayout
			}
		}
		// A cache without layers, such as that of a model whose every layer has a window, records no rotation.
		if len(cache.tensors) > 0 && (cache.keyRotation != c.key.rotationIn(format) || cache.valueRotation != c.value.rotationIn(format)) {
			return nil, nil, errors.New("llama.cpp rotates the KV in a way that Baton does not know")
		}
	}
	return caches, rest, nil
}

// agree fails unless two states of the same tokens hold about the same numbers once converted.
func (c *converter) agree(f16, q8 []byte) error {
	plain := kvtransfer.Format{Type: kvF16}
	converted, err := c.convert(q8, nativeFormat(kvQ8), plain)
	if err != nil {
		return err
	}
	want, _, err := c.parse(f16, plain)
	if err != nil {
		return err
	}
	got, _, err := c.parse(converted, plain)
	if err != nil {
		return err
	}
	if !slices.EqualFunc(got, want, func(a, b savedCache) bool { return slices.EqualFunc(a.tensors, b.tensors, alike) }) {
		return errors.New("llama.cpp quantizes it in a way that Baton does not know")
	}
	return nil
}

// alike compares f16 tensors. Quantizing moves one by under a tenth of its length, and a wrong rotation by 1.4.
func alike(got, want []byte) bool {
	const tolerance = 0.5
	if len(got) != len(want) {
		return false
	}
	var off, length float64
	halves := halfTable()
	for i := layerHeaderBytes; i < len(want); i += 2 {
		g, w := float64(halves[le.Uint16(got[i:])]), float64(halves[le.Uint16(want[i:])])
		off, length = off+(g-w)*(g-w), length+w*w
	}
	return off <= tolerance*tolerance*length
}
