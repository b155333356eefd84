package random

import (
	"fmt"
	"strings"
)

// Shape has the sizes of a published dense model.
type Shape struct {
	name, architecture    string
	layers, width, hidden int
	heads, kvHeads        int
	vocabulary, context   int
	ropeBase              float64
	tiedEmbedding         bool
}

// shapes are ordered by size.
var shapes = []Shape{
	{"smollm2-135m", "llama", 30, 576, 1536, 9, 3, 49152, 8192, 1e5, true},
	{"qwen2.5-0.5b", "qwen2", 24, 896, 4864, 14, 2, 151936, 32768, 1e6, true},
	{"llama-3.2-1b", "llama", 16, 2048, 8192, 32, 8, 128256, 131072, 5e5, true},
	{"llama-3.2-3b", "llama", 28, 3072, 8192, 24, 8, 128256, 131072, 5e5, true},
	{"qwen2.5-7b", "qwen2", 28, 3584, 18944, 28, 4, 152064, 32768, 1e6, false},
	{"llama-3.1-8b", "llama", 32, 4096, 14336, 32, 8, 128256, 131072, 5e5, false},
	{"qwen2.5-32b", "qwen2", 64, 5120, 27648, 40, 8, 152064, 32768, 1e6, false},
	{"llama-3.1-70b", "llama", 80, 8192, 28672, 64, 8, 128256, 131072, 5e5, false},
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
