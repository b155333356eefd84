package testkit

import batonv1 "github.com/baton/baton/proto/baton/v1"

// DeviceCosts holds made-up cost models of a typical GPU and CPU, for the tests of policies.
var DeviceCosts = map[string]*batonv1.Costs{
	"gpu": {
		Chunk: 6e-3, ChunkToken: 24e-6, ChunkPair: 1e-9,
		Step: 6e-3, StepSequence: 24e-6, StepContextToken: 50e-9, StepDraft: 24e-6,
		ImportToken: 2e-6, LinkToken: 3e-6,
	},
	"cpu": {
		Chunk: 0.05, ChunkToken: 2e-3, ChunkPair: 4e-6, LeastChunkTokens: 64,
		Step: 0.005, StepSequence: 0.02, StepContextToken: 13e-6, StepDraft: 0.024,
		ImportToken: 4e-6, LinkToken: 1e-4,
	},
}
