package stats

import (
	"iter"

	"google.golang.org/protobuf/reflect/protoreflect"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// EachStage yields the name and milliseconds of the stages that are present, in the order of a request.
func EachStage(stages *batonv1.Stages) iter.Seq2[string, float64] {
	return func(yield func(string, float64) bool) {
		message := stages.ProtoReflect()
		for i, fields := 0, message.Descriptor().Fields(); i < fields.Len(); i++ {
			if stage := fields.Get(i); message.Has(stage) && !yield(string(stage.Name()), message.Get(stage).Float()) {
				return
			}
		}
	}
}

// StagesOf is the reverse of EachStage. It ignores other names.
func StagesOf(milliseconds map[string]float64) *batonv1.Stages {
	stages := new(batonv1.Stages)
	for name, ms := range milliseconds {
		if field := stages.ProtoReflect().Descriptor().Fields().ByName(protoreflect.Name(name)); field != nil {
			stages.ProtoReflect().Set(field, protoreflect.ValueOfFloat64(ms))
		}
	}
	return stages
}

// Cached counts the tokens from all places.
func Cached(hits *batonv1.CacheHits) int32 {
	return hits.GetMemoryTokens() + hits.GetDiskTokens() + hits.GetPeerTokens()
}
