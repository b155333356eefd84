package gguf

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/x448/float16"
)

// A model's logits are too noisy in q8_0 to show a small fault in the rounding, so the weights are checked one by one.
func TestQ8WeightsAreWithinHalfAStep(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for _, spread := range []float64{0, 0.02, 1, 300} {
		row := make([]float32, 64*q8Block)
		for i := range row {
			row[i] = float32(spread * random.NormFloat64())
		}
		stored := Q8.appendRow(nil, row)
		if len(stored) != Q8.rowBytes(len(row)) {
			t.Fatalf("%d weights took %d bytes", len(row), len(stored))
		}
		for first := 0; first < len(row); first += q8Block {
			weights := row[first : first+q8Block]
			block := stored[Q8.rowBytes(first):]
			scale := float64(float16.Frombits(le.Uint16(block)).Float32())
			var largest float64
			for _, weight := range weights {
				largest = max(largest, math.Abs(float64(weight)))
			}
			// The scale's own rounding to f16 adds up to a sixteenth of a step.
			limit := (0.5 + 1.0/16) * largest / math.MaxInt8
			for i, weight := range weights {
				got := scale * float64(int8(block[2+i]))
				if !(math.Abs(got-float64(weight)) <= limit) {
					t.Fatalf("%g was stored as %g, in a block that reaches %g", weight, got, largest)
				}
			}
		}
	}
}
