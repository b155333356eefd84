package llamacpp

import (
	"fmt"
	"math"
	"sync"

	"github.com/x448/float16"

	"github.com/baton/baton/kvtransfer"
)

// q8_0 stores values in groups of q8Values. A group is an f16 scale, followed by one signed byte for each value.
const (
	q8Values = 32
	q8Bytes  = 2 + q8Values
)

// encoding converts between float32 and a KV type. Its functions take a multiple of q8Values values. They run over all of
// a hand-off's KV, so their loops are unrolled and written to avoid bounds checks.
type encoding struct {
	// groupBytes is the size of q8Values values.
	groupBytes int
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

func (e encoding) bytes(values int) int { return values / q8Values * e.groupBytes }
func (e encoding) values(bytes int) int { return bytes / e.groupBytes * q8Values }

// f16Table returns the float32 value of every f16, indexed by its bits.
var f16Table = sync.OnceValue(func() *[1 << 16]float32 {
	var table [1 << 16]float32
	for bits := range table {
		table[bits] = float16.Frombits(uint16(bits)).Float32()
	}
	return &table
})

func decodeF16(to []float32, from []byte) {
	halves := f16Table()
	for ; len(to) >= 4 && len(from) >= 8; to, from = to[4:], from[8:] {
		four := le.Uint64(from)
		to[0], to[1], to[2], to[3] = halves[uint16(four)], halves[uint16(four>>16)], halves[uint16(four>>32)], halves[four>>48]
	}
}

func encodeF16(to []byte, from []float32) {
	for ; len(to) >= 8 && len(from) >= 4; to, from = to[8:], from[4:] {
		le.PutUint64(to, toF16(from[0])|toF16(from[1])<<16|toF16(from[2])<<32|toF16(from[3])<<48)
	}
}

// toF16 returns the bits of the nearest f16, with ties to even. It gives the same result as float16.Fromfloat32, except
// that NaN becomes infinity, and is small enough to be inlined.
func toF16(value float32) uint64 {
	const (
		minNormal = 113 << 23 // the smallest normal f16, as float32 bits
		rebias    = 112 << 23 // the difference between the two types' exponent biases, as float32 bits
		infinity  = 0x7c00    // as f16 bits
	)
	bits := math.Float32bits(value)
	magnitude := bits &^ (1 << 31)
	half := min(infinity, (magnitude-rebias+0xfff+magnitude>>13&1)>>13)
	if magnitude < minNormal {
		// Just above 0.5, float32 values are spaced as subnormal f16 values are, so adding 0.5 does the rounding.
		half = math.Float32bits(math.Float32frombits(magnitude)+0.5) & 0xffff
	}
	return uint64(half | bits>>16&0x8000)
}

func decodeQ8(to []float32, from []byte) {
	halves := f16Table()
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
	// Adding this to a small float32 leaves the value, rounded to an integer, in the low bits of the sum.
	const rounder = 3 << 22
	for ; len(to) >= q8Bytes && len(from) >= q8Values; to, from = to[q8Bytes:], from[q8Values:] {
		in, out := (*[q8Values]float32)(from), (*[q8Values]byte)(to[2:])
		// With the sign shifted out, floats are ordered as their bits are, and integers compare faster.
		var largest uint32
		for i := 0; i < q8Values-3; i += 4 {
			largest = max(largest, max(max(math.Float32bits(in[i])<<1, math.Float32bits(in[i+1])<<1),
				max(math.Float32bits(in[i+2])<<1, math.Float32bits(in[i+3])<<1)))
		}
		scale := math.Float32frombits(largest>>1) / math.MaxInt8
		le.PutUint16(to, uint16(toF16(scale)))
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
