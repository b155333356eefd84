package llamacpp

import "math"

// llama.cpp rotates quantized K and V only where the head size is a multiple of leastRotation.
const leastRotation = 64

// rotate applies the orthonormal Walsh-Hadamard transform, which is its own inverse, to each
// run of width values. The width is a power of two, and at least leastRotation.
func rotate(values []float32, width int) {
	scale := float32(1 / math.Sqrt(float64(width)))
	for rest := values; len(rest) >= leastRotation; rest = rest[leastRotation:] {
		var turned [leastRotation]float32
		run := (*[leastRotation]float32)(rest)
		rotateRows(&turned, run, scale)
		rotateRows(run, &turned, 1)
	}
	for half := leastRotation; half < width; half *= 2 {
		for rest := values; len(rest) > 0; rest = rest[2*half:] {
			low, high := rest[:half], rest[half:][:half]
			for i, a := range low {
				low[i], high[i] = a+high[i], a-high[i]
			}
		}
	}
}

// rotateRows transforms each row of an 8 by 8 matrix, in registers, and writes it as a column.
// Done twice, that is the transform of all 64 values.
func rotateRows(to, from *[leastRotation]float32, scale float32) {
	for i := range 8 {
		row := (*[8]float32)(from[8*i&56:])
		a, b, c, d := row[0]+row[1], row[0]-row[1], row[2]+row[3], row[2]-row[3]
		e, f, g, h := row[4]+row[5], row[4]-row[5], row[6]+row[7], row[6]-row[7]
		a, b, c, d = a+c, b+d, a-c, b-d
		e, f, g, h = e+g, f+h, e-g, f-h
		to[i], to[i+32] = (a+e)*scale, (a-e)*scale
		to[i+8], to[i+40] = (b+f)*scale, (b-f)*scale
		to[i+16], to[i+48] = (c+g)*scale, (c-g)*scale
		to[i+24], to[i+56] = (d+h)*scale, (d-h)*scale
	}
}
