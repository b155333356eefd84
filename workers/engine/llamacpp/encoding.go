package llamacpp

import (
	"fmt"
	"math"
	"sync"

	"github.com/x448/float16"

	"github.com/baton/baton/kvtransfer"
)

// A block of q8_0 is an f16 scale and a signed byte for each value.
const q8Values, q8Bytes = 32, 2 + q8Values

// encoding reads and writes a KV type's numbers, a multiple of q8Values at a time.
type encoding struct {
	blockBytes int // of q8Values values
	decode     func(to []float32, from []byte)
	encode     func(to []byte, from []float32)
}

var encodings = map[string]encoding{
	kvF16: {2 * q8Values, decodeF16, encodeF16},
	kvQ8:  {q8Bytes, decodeQ8, encodeQ8},
}

func encodingOf(format kvtransfer.Format) (encoding, error) {
	e, known := encodings[format.Type]
	if !known || format.Type == kvF16 && format.Rotated {
		return e, fmt.Errorf("a KV format is f16, q8_0 or rotated q8_0, not %+v", format)
	}
	return e, nil
}

func (e encoding) bytes(values int) int { return values / q8Values * e.blockBytes }
func (e encoding) values(bytes int) int { return bytes / e.blockBytes * q8Values }

var halfTable = sync.OnceValue(func() *[1 << 16]float32 {
	var table [1 << 16]float32
	for bits := range table {
		table[bits] = float16.Frombits(uint16(bits)).Float32()
	}
	return &table
})

func decodeF16(to []float32, from []byte) {
	halves := halfTable()
	for ; len(to) >= 4 && len(from) >= 8; to, from = to[4:], from[8:] {
		four := le.Uint64(from)
		to[0], to[1], to[2], to[3] = halves[uint16(four)], halves[uint16(four>>16)], halves[uint16(four>>32)], halves[four>>48]
	}
}

func encodeF16(to []byte, from []float32) {
	for ; len(to) >= 8 && len(from) >= 4; to, from = to[8:], from[4:] {
		le.PutUint64(to, toHalf(from[0])|toHalf(from[1])<<16|toHalf(from[2])<<32|toHalf(from[3])<<48)
	}
}

// toHalf rounds to even, as float16.Fromfloat32 does, but is small enough to inline. NaN becomes infinite.
func toHalf(value float32) uint64 {
	// As float32 bits: an f16's least normal number, and the gap between the exponents' biases.
	const leastNormal, rebias, infinity = 113 << 23, 112 << 23, 0x7c00
	bits := math.Float32bits(value)
	size := bits &^ (1 << 31)
	half := min(infinity, (size-rebias+0xfff+size>>13&1)>>13)
	if size < leastNormal {
		// Beside 0.5, a float32 has the steps of a subnormal f16.
		half = math.Float32bits(math.Float32frombits(size)+0.5) & 0xffff
	}
	return uint64(half | bits>>16&0x8000)
}

func decodeQ8(to []float32, from []byte) {
	halves := halfTable()
	for ; len(to) >= q8Values && len(from) >= q8Bytes; to, from = to[q8Values:], from[q8Bytes:] {
		scale := halves[le.Uint16(from)]
		in, out := (*[q8Values]byte)(from[2:]), (*[q8Values]float32)(to)
		for i := 0; i < q8Values-3; i += 4 {
			out[i], out[i+1] = scale*float32(int8(in[i])), scale*float32(int8(in[i+1]))
			out[i+2], out[i+3] = scale*float32(int8(in[i+2])), scale*float32(int8(in[i+3]))
		}
	}
}

func encodeQ8(to []byte, from []float32) {
	// Adding this leaves a small number, rounded, in the lowest bits.
	const rounder = 3 << 22
	for ; len(to) >= q8Bytes && len(from) >= q8Values; to, from = to[q8Bytes:], from[q8Values:] {
		in, out := (*[q8Values]float32)(from), (*[q8Values]byte)(to[2:])
		// Without their signs, floats order as their bits do, and integers compare faster.
		var largest uint32
		for i := 0; i < q8Values-3; i += 4 {
			largest = max(largest, max(max(math.Float32bits(in[i])<<1, math.Float32bits(in[i+1])<<1),
				max(math.Float32bits(in[i+2])<<1, math.Float32bits(in[i+3])<<1)))
		}
		scale := math.Float32frombits(largest>>1) / math.MaxInt8
		le.PutUint16(to, uint16(toHalf(scale)))
		var inverse float32
		if scale != 0 {
			inverse = 1 / scale
		}
		for i := 0; i < q8Values-3; i += 4 {
			out[i] = byte(math.Float32bits(in[i]*inverse + rounder))
			out[i+1] = byte(math.Float32bits(in[i+1]*inverse + rounder))
			out[i+2] = byte(math.Float32bits(in[i+2]*inverse + rounder))
			out[i+3] = byte(math.Float32bits(in[i+3]*inverse + rounder))
		}
	}
}
