package stats

import (
	"iter"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// StageNames names the fields of batonv1.Stages, in the order in which a request passes through them.
var StageNames = [...]string{"admit", "tokenize", "queue", "prefill", "transfer", "first_step"}

func stageFields(s *batonv1.Stages) [len(StageNames)]**float64 {
	return [...]**float64{&s.Admit, &s.Tokenize, &s.Queue, &s.Prefill, &s.Transfer, &s.FirstStep}
}

// EachStage yields the name and milliseconds of the stages that are present.
func EachStage(stages *batonv1.Stages) iter.Seq2[string, float64] {
	return func(yield func(string, float64) bool) {
		if stages == nil {
			return
		}
		for i, field := range stageFields(stages) {
			if *field != nil && !yield(StageNames[i], **field) {
				return
			}
		}
	}
}

// StagesOf builds Stages from milliseconds by stage name. It ignores names that are not in StageNames.
func StagesOf(milliseconds map[string]float64) *batonv1.Stages {
	stages := new(batonv1.Stages)
	for i, field := range stageFields(stages) {
		if ms, ok := milliseconds[StageNames[i]]; ok {
			*field = &ms
		}
	}
	return stages
}

// Cached returns the prompt tokens that hit the prefix cache in any tier: memory, disk or a peer.
func Cached(hits *batonv1.CacheHits) int32 {
	return hits.GetMemoryTokens() + hits.GetDiskTokens() + hits.GetPeerTokens()
}
