package llamacpp

import "math"

// minRotation is the smallest rotation width. llama.cpp rotates quantized K and V only if the head size is a multiple of
// it. Rotating spreads outliers over all of a head's values, which makes quantization more accurate.
const minRotation = 64

// rotate applies the orthonormal Walsh-Hadamard transform, which is its own inverse, to each
// run of width values. The width is a power of two, and at least minRotation.
func rotate(values []float32, width int) {
	scale := float32(1 / math.Sqrt(float64(width)))
	for rest := values; len(rest) >= minRotation; rest = rest[minRotation:] {
		var turned [minRotation]float32
		run := (*[minRotation]float32)(rest)
		rotateRows(&turned, run, scale)
		rotateRows(run, &turned, 1)
	}
	for half := minRotation; half < width; half *= 2 {
		for rest := values; len(rest) > 0; rest = rest[2*half:] {
			low, high := rest[:half], rest[half:][:half]
			for i, a := range low {
				low[i], high[i] = a+high[i], a-high[i]
			}
		}
	}
}

// rotateRows treats 64 values as an 8 by 8 matrix. It transforms each row in registers, and writes it out as a column.
// Doing that twice gives the transform of all 64 values.
func rotateRows(to, from *[minRotation]float32, scale float32) {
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
