package random

import (
	"crypto/sha256"
	"fmt"
	"math"
	"testing"

	"github.com/baton/baton/services/term/progress"
)

func TestShapesHaveTheRealModelsSizes(t *testing.T) {
	const bytesPerWeight = 34.0 / 32
	billions := map[string]float64{
		"smollm2-135m": 0.1345, "qwen2.5-0.5b": 0.494, "llama-3.2-1b": 1.236, "llama-3.2-3b": 3.213,
		"qwen2.5-7b": 7.616, "llama-3.1-8b": 8.03, "qwen2.5-32b": 32.76, "llama-3.1-70b": 70.55, "gemma-3-270m": 0.268, "gemma-3-1b": 1.0,
	}
	for _, shape := range shapes {
		const bytesPerTokenText = 25
		weightBytes := New(shape).Size() - int64(bytesPerTokenText*shape.vocabulary)
		if got := float64(weightBytes) / bytesPerWeight / 1e9; math.Abs(got/billions[shape.name]-1) > 0.015 {
			t.Errorf("%s has %.4g billion weights", shape.name, got)
		}
	}
}

// Workers on two machines can exchange KV only if both write the same bytes. If this digest changes, so must Version.
func TestTheBytesOfVersion1(t *testing.T) {
	digest := sha256.New()
	small := Shape{"small", "qwen2", 2, 64, 96, 2, 1, 32, 2000, 128, 1e4, false, 0}
	if err := New(small).Write(t.Context(), digest, progress.Display{}); err != nil {
		t.Fatal(err)
	}
	if got := fmt.Sprintf("%.8x", digest.Sum(nil)); got != "7509c79a24e2fa85" || Version != 1 {
		t.Errorf("version %d has the digest %s", Version, got)
	}
}
