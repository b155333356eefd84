package gguf

import (
	"math"
	"slices"

	parser "github.com/gpustack/gguf-parser-go"
	"github.com/x448/float16"
)

// Type is the element type of a tensor that a Writer stores.
type Type parser.GGMLType

// The types that a Writer produces.
const (
	F32 = Type(parser.GGMLTypeF32)
	F16 = Type(parser.GGMLTypeF16)
	Q8  = Type(parser.GGMLTypeQ8_0)
)

// A Q8_0 block is one f16 scale and this many signed bytes.
const q8Block = 32

func (t Type) rowBytes(columns int) int {
	switch t {
	case F16:
		return 2 * columns
	case Q8:
		return columns / q8Block * (2 + q8Block)
	default:
		return 4 * columns
	}
}

func (t Type) appendRow(to []byte, values []float32) []byte {
	switch t {
	case F16:
		for _, v := range values {
			to = le.AppendUint16(to, float16.Fromfloat32(v).Bits())
		}
	case Q8:
		for block := range slices.Chunk(values, q8Block) {
			to = appendQ8(to, block)
		}
	default:
		for _, v := range values {
			to = le.AppendUint32(to, math.Float32bits(v))
		}
	}
	return to
}

func appendQ8(to []byte, block []float32) []byte {
	var largest, inverse float32
	for _, v := range block {
		largest = max(largest, v, -v)
	}
	scale := largest / math.MaxInt8
	if scale > 0 {
		inverse = 1 / scale
	}
	to = le.AppendUint16(to, float16.Fromfloat32(scale).Bits())
	for _, v := range block {
		to = append(to, byte(int8(math.Round(float64(v*inverse)))))
	}
	return to
}

// appendQuantized stores values that are already signed bytes as Q8_0 blocks, all with the same scale.
func appendQuantized(to, values []byte, scale float32) []byte {
	bits := float16.Fromfloat32(scale).Bits()
	for block := range slices.Chunk(values, q8Block) {
		to = append(le.AppendUint16(to, bits), block...)
	}
	return to
}
