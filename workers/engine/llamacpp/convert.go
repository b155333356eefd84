package llamacpp

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	parser "github.com/gpustack/gguf-parser-go"

	"github.com/baton/baton/kvtransfer"
)

// converter rewrites one model's exported KV in another KV type or rotation. It does not change after Open, so it is safe
// for concurrent use.
type converter struct {
	// unsupported says why this model's KV cannot be converted. It is nil if it can be.
	unsupported error
	key, value  head
	traits      modelTraits
}

// head describes one attention head's part of a row of K or V.
type head struct {
	// size is the number of values.
	size int
	// rotation is the width of the Hadamard transform that llama.cpp applies before it quantizes, or 0 if it applies none.
	rotation int
}

// rotationIn returns the rotation width that a state in that format records.
func (h head) rotationIn(format kvtransfer.Format) int {
	if format.Rotated {
		return h.rotation
	}
	return 0
}

func newConverter(arch parser.GGUFArchitecture, traits modelTraits) converter {
	k, v := arch.AttentionKeyLength, arch.AttentionValueLength
	c := converter{key: head{size: int(k)}, value: head{size: int(v)}, traits: traits}
	switch {
	case k == 0 || v == 0:
		c.unsupported = errors.New("it has no attention heads")
	case arch.AttentionKeyValueLORARank > 0 || arch.AttentionKeyLengthMLA > 0:
		c.unsupported = errors.New("it uses latent attention")
	case cmp.Or(arch.AttentionKeyLengthSWA, k) != k || cmp.Or(arch.AttentionValueLengthSWA, v) != v:
		c.unsupported = errors.New("its layers differ in head size")
	case k%q8Values != 0 || v%q8Values != 0:
		c.unsupported = fmt.Errorf("its head size is no multiple of %d", q8Values)
	}
	if k%minRotation == 0 {
		// K is rotated by the largest power of two that divides its head size.
		c.key.rotation = int(k & -k)
	}
	if v%minRotation == 0 {
		c.value.rotation = minRotation
	}
	return c
}

// convertExported returns a copy of a block or a checkpoint in another format.
func (c *converter) convertExported(exported []byte, layout stateLayout, from, to kvtransfer.Format) ([]byte, error) {
	if layout == blocksOnly {
		return c.convert(nil, exported, fullState, from, to)
	}
	start, end, err := readLabel(exported)
	if err != nil {
		return nil, err
	}
	label, state := exported[:labelBytes], exported[labelBytes:]
	isCheckpoint := start == end
	switch {
	case layout == wholeCheckpoint && !isCheckpoint:
		return slices.Clone(label), nil
	case layout == blocksAndCheckpoint && isCheckpoint:
		return c.convert(label, state, partialState, from, to)
	default:
		return c.convert(label, state, fullState, from, to)
	}
}

// convert returns a label and then a copy of a full or a partial state in another format. It decodes each tensor
// to float32, rotates it if the formats differ in that, and encodes it again.
func (c *converter) convert(label, state []byte, part uint32, from, to kvtransfer.Format) ([]byte, error) {
	target, err := encodingOf(to)
	if err != nil {
		return nil, err
	}
	caches, rest, err := c.parse(state, part, from)
	if err != nil {
		return nil, err
	}
	if from == to {
		return slices.Concat(label, state), nil
	}
	source := encodings[from.Type]
	size := len(label) + len(state)
	for _, cache := range caches {
		for _, tensor := range cache.tensors {
			dataBytes := len(tensor) - tensorHeaderBytes
			size += target.bytes(source.values(dataBytes)) - dataBytes
		}
	}
	// The buffer is small enough to stay in the L1 cache, and holds a whole number of rotations.
	values := make([]float32, max(2048, c.key.rotation))
	out := append(make([]byte, 0, size), label...)
	out = append(out, state[:stateHeaderBytes]...)
	for _, cache := range caches {
		out = append(out, cache.prefix...)
		if cache.cellCount == 0 {
			continue
		}
		if len(cache.tensors) > 0 {
			cache.keyRotation = c.key.rotationIn(to)
			cache.valueRotation = c.value.rotationIn(to)
		}
		out = le.AppendUint32(out, uint32(cache.keyRotation))
		out = le.AppendUint32(out, uint32(cache.valueRotation))
		for i, tensor := range cache.tensors {
			out = le.AppendUint32(out, uint32(kvTypes[to.Type]))
			rowValues := source.values(int(rowBytes(tensor)))
			out = le.AppendUint64(out, uint64(target.bytes(rowValues)))
			rotation := c.headOf(cache, i).rotation
			for piece := range slices.Chunk(tensor[tensorHeaderBytes:], source.bytes(len(values))) {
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

// headOf returns the head of a cache's tensor: the first half of the tensors are K, and the second half V.
func (c *converter) headOf(cache savedCache, tensor int) head {
	if tensor < len(cache.tensors)/2 {
		return c.key
	}
	return c.value
}

var errLayout = errors.New("the KV is not laid out as expected")

// parse splits a state into its caches and the recurrent state that follows them. It fails unless the state is laid out as
// this model's should be in that format.
func (c *converter) parse(state []byte, part uint32, format kvtransfer.Format) (caches []savedCache, rest []byte, err error) {
	if c.unsupported != nil {
		return nil, nil, fmt.Errorf("this model's KV cannot be converted: %w; give all workers one KV type", c.unsupported)
	}
	source, err := encodingOf(format)
	if err != nil {
		return nil, nil, err
	}
	cellBytes := plainCellBytes
	if c.traits.multiAxisRoPE {
		cellBytes = multiAxisCellBytes
	}
	if len(state) < stateHeaderBytes {
		return nil, nil, errLayout
	}
	rest = state[stateHeaderBytes:]
	// A partial state lacks the cache of the full-attention layers.
	for _, present := range []bool{part == fullState, c.traits.window > 0} {
		if !present {
			continue
		}
		cache, after, ok := parseCache(rest, cellBytes)
		if !ok {
			return nil, nil, errLayout
		}
		caches = append(caches, cache)
		rest = after
	}
	if hasRecurrentState := len(rest) > 0; hasRecurrentState != c.traits.recurrent {
		return nil, nil, errLayout
	}
	for _, cache := range caches {
		for i, tensor := range cache.tensors {
			if le.Uint32(tensor) != uint32(kvTypes[format.Type]) {
				return nil, nil, fmt.Errorf("the KV is not in %s", format.Type)
			}
			headBytes := uint64(source.bytes(c.headOf(cache, i).size))
			if rowBytes(tensor)%headBytes != 0 {
				return nil, nil, errLayout
			}
		}
		// A cache without layers records no rotation. That is the first cache if every layer has a sliding window.
		rotationsMatch := cache.keyRotation == c.key.rotationIn(format) && cache.valueRotation == c.value.rotationIn(format)
		if len(cache.tensors) > 0 && !rotationsMatch {
			return nil, nil, errors.New("llama.cpp rotates the KV in a way that Baton does not know")
		}
	}
	return caches, rest, nil
}

// verify takes the states that llama.cpp computed for the same tokens in f16 and in q8_0. It returns an error unless
// converting the second gives about the same numbers as the first.
func (c *converter) verify(f16, q8 []byte) error {
	plain := kvtransfer.Format{Type: kvF16}
	converted, err := c.convert(nil, q8, fullState, nativeFormat(kvQ8), plain)
	if err != nil {
		return err
	}
	want, _, err := c.parse(f16, fullState, plain)
	if err != nil {
		return err
	}
	got, _, err := c.parse(converted, fullState, plain)
	if err != nil {
		return err
	}
	if !slices.EqualFunc(got, want, func(a, b savedCache) bool { return slices.EqualFunc(a.tensors, b.tensors, tensorsClose) }) {
		return errors.New("llama.cpp quantizes it in a way that Baton does not know")
	}
	return nil
}

// tensorsClose compares two f16 tensors by their relative error. Quantization causes an error below 0.1, and a wrong
// rotation one of about 1.4.
func tensorsClose(got, want []byte) bool {
	const tolerance = 0.5
	if len(got) != len(want) {
		return false
	}
	var squaredError, squaredNorm float64
	halves := f16Table()
	for i := tensorHeaderBytes; i < len(want); i += 2 {
		g, w := float64(halves[le.Uint16(got[i:])]), float64(halves[le.Uint16(want[i:])])
		squaredError += (g - w) * (g - w)
		squaredNorm += w * w
	}
	return squaredError <= tolerance*tolerance*squaredNorm
}
