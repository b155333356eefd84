package llamacpp

import (
	"strconv"

	"github.com/hybridgroup/yzma/pkg/llama"
	"google.golang.org/protobuf/proto"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// samplingDefaults returns the sampling parameters that a model's file recommends, or nil if it has none that Baton supports.
// A value outside the range that a client could ask for is left out.
func samplingDefaults(model llama.Model) *batonv1.Parameters {
	read := func(name string, low, high float64) *float64 {
		text, _ := llama.ModelMetaValStr(model, "general.sampling."+name)
		value, err := strconv.ParseFloat(text, 64)
		if err == nil && value >= low && value <= high {
			return &value
		}
		return nil
	}
	p := &batonv1.Parameters{
		Temperature: read("temp", 0, 2), TopP: read("top_p", 0, 1), MinP: read("min_p", 0, 1),
		RepetitionPenalty: read("penalty_repeat", 0.01, 2),
	}
	if topK := read("top_k", 0, 1<<30); topK != nil {
		p.TopK = new(int32(*topK))
	}
	if proto.Size(p) == 0 {
		return nil
	}
	return p
}
