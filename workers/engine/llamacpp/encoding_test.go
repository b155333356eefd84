package llamacpp

import (
	"math"
	"math/bits"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/x448/float16"
)

func normals(count int) []float32 {
	random := rand.New(rand.NewPCG(1, 1))
	values := make([]float32, count)
	for i := range values {
		values[i] = float32(random.NormFloat64())
	}
	return values
}

func TestF16RoundsAsTheLibraryDoes(t *testing.T) {
	// Every sign, exponent and kept bit, with dropped bits around each tie.
	for high := range uint32(1 << 19) {
		for _, low := range []uint32{0, 0xfff, 0x1000, 0x1001, 0x1fff} {
			value := math.Float32frombits(high<<13 | low)
			if got, want := toF16(value), float16.Fromfloat32(value); got != uint64(want.Bits()) && !want.IsNaN() {
				t.Fatalf("%g became %#x, not %#x", value, got, want.Bits())
			}
		}
	}
}

func TestQ8IsWithinHalfAQuantizationStep(t *testing.T) {
	values := append(normals(64*q8Values), make([]float32, q8Values)...)
	encoded, got := make([]byte, encodings[kvQ8].bytes(len(values))), make([]float32, len(values))
	encodeQ8(encoded, values)
	decodeQ8(got, encoded)
	for i := 0; i < len(values); i += q8Values {
		block := values[i:][:q8Values]
		step := float64(max(slices.Max(block), -slices.Min(block))) / 127
		// The scale is rounded too.
		wantClose(t, "a block", got[i:][:q8Values], block, step*(0.5+127.0/2048))
	}
}

func TestRotationIsSylvestersMatrix(t *testing.T) {
	for _, width := range []int{64, 128, 256, 512} {
		values := normals(2 * width)
		want := make([]float32, len(values))
		for i := range want {
			for j, value := range values[i/width*width:][:width] {
				sign := 1 - 2*(bits.OnesCount(uint(i&j))%2)
				want[i] += float32(float64(sign)/math.Sqrt(float64(width))) * value
			}
		}
		rotate(values, width)
		wantClose(t, "a rotation", values, want, 1e-4)
	}
}
