package random

import (
	"fmt"
	"strings"
)

// Shape has the sizes of a published model.
type Shape struct {
	name, architecture    string
	layers, width, hidden int
	heads, kvHeads        int
	headSize              int
	vocabulary, context   int
	ropeBase              float64
	tiedEmbedding         bool
	// window is the sliding window of five in every six layers, or 0 if all have full attention.
	window int
}

// shapes are ordered by size.
var shapes = []Shape{
	{"smollm2-135m", "llama", 30, 576, 1536, 9, 3, 64, 49152, 8192, 1e5, true, 0},
	{"gemma-3-270m", "gemma3", 18, 640, 2048, 4, 1, 256, 262144, 32768, 1e6, true, 512},
	{"qwen2.5-0.5b", "qwen2", 24, 896, 4864, 14, 2, 64, 151936, 32768, 1e6, true, 0},
	{"gemma-3-1b", "gemma3", 26, 1152, 6912, 4, 1, 256, 262144, 32768, 1e6, true, 512},
	{"llama-3.2-1b", "llama", 16, 2048, 8192, 32, 8, 64, 128256, 131072, 5e5, true, 0},
	{"llama-3.2-3b", "llama", 28, 3072, 8192, 24, 8, 128, 128256, 131072, 5e5, true, 0},
	{"qwen2.5-7b", "qwen2", 28, 3584, 18944, 28, 4, 128, 152064, 32768, 1e6, false, 0},
	{"llama-3.1-8b", "llama", 32, 4096, 14336, 32, 8, 128, 128256, 131072, 5e5, false, 0},
	{"qwen2.5-32b", "qwen2", 64, 5120, 27648, 40, 8, 128, 152064, 32768, 1e6, false, 0},
	{"llama-3.1-70b", "llama", 80, 8192, 28672, 64, 8, 128, 128256, 131072, 5e5, false, 0},
}

// Find returns the shape with a name, ignoring case.
func Find(name string) (Shape, error) {
	var names []string
	for _, shape := range shapes {
		if strings.EqualFold(shape.name, name) {
			return shape, nil
		}
		names = append(names, shape.name)
	}
	return Shape{}, fmt.Errorf("there is no shape %q; the shapes are %s", name, strings.Join(names, ", "))
}

// FileName is the name for the shape's GGUF file.
func (s Shape) FileName() string { return "random-" + s.name + ".gguf" }
