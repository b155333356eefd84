package plan

import (
	"cmp"
	"math"

	"github.com/baton/baton/benchmarks/plan/internal/simulate"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/models"
)

const (
	giga = 1e9
	// memoryShare is the part of a GPU's memory that holds weights and KV.
	memoryShare = 0.9
	// attentionShare is the FLOP rate of attention, as a share of that of matrix products.
	attentionShare = 5.0 / 6
	// allReduceSeconds is the latency of one all-reduce across a worker's GPUs.
	allReduceSeconds = 15e-6
	maxKVTokens      = 1 << 30
	maxSlots         = 256
)

// kvValueBytes is the size of one value of the KV cache, by KV type.
var kvValueBytes = map[string]float64{"f16": 2, "q8_0": 34.0 / 32}

// estimateWorker derives a worker's costs and capacity from data sheets. An engine call takes the time to read the weights once,
// plus the time for its arithmetic, plus the time to read its sequences' KV.
func estimateWorker(m models.Shape, g gpu, gpuCount int, kvType string) simulate.Kind {
	n := float64(gpuCount)
	flops := n * g.TFLOPs * 1e12 * g.ComputeShare
	bandwidth := n * g.Bandwidth * giga * g.BandwidthShare
	weightBytes := m.Parameters * m.WeightBits / 8
	kvLayers := cmp.Or(m.KVLayers, m.Layers)
	tokenBytes := kvLayers * cmp.Or(m.LatentSize, 2*m.KVHeads*m.HeadSize) * kvValueBytes[kvType]
	// With more GPUs than KV heads, tensor parallelism replicates the heads, so a token takes more GPU memory than its size.
	residentBytes := tokenBytes * max(1, n/m.KVHeads)
	if m.LatentSize > 0 {
		// All heads share the latent values, so every GPU has a copy.
		residentBytes = tokenBytes * n
	}

	perCall := weightBytes / bandwidth
	perToken := 2 * m.Active / flops
	if gpuCount > 1 {
		// Each layer has two ring all-reduces of a token's 16-bit activations.
		allReduces := 2 * m.Layers
		perCall += allReduces * allReduceSeconds
		perToken += allReduces * 2 * m.Width * 2 * (n - 1) / n / (g.PeerBandwidth * giga * g.BandwidthShare)
	}
	perAttentionPair := 4 * kvLayers * m.Heads * m.HeadSize / (flops * attentionShare)
	perHostCopy := residentBytes / (n * g.HostBandwidth * giga * g.BandwidthShare)
	// A step reads each sequence's state, and writes it back.
	perState := 2 * m.StateBytes / bandwidth

	freeBytes := max(0, n*g.Memory*giga*memoryShare-weightBytes)
	slots := float64(maxSlots)
	if m.StateBytes > 0 {
		// Each slot has a state, and the states get at most half of the memory that the weights leave.
		slots = max(1, min(slots, math.Floor(freeBytes/2/m.StateBytes)))
	}
	kvTokens := max(0, min(maxKVTokens, (freeBytes-slots*m.StateBytes)/residentBytes))
	kind := simulate.Kind{
		Capacity: &batonv1.Capacity{
			ContextTokens: int32(min(kvTokens, m.Context)), KvTokens: int32(kvTokens), Slots: int32(slots), BatchTokens: 2048,
			StoreBytes: int64(kvTokens * tokenBytes), KvTokenBytes: int32(max(1, min(tokenBytes, maxKVTokens))),
		},
		Costs: &batonv1.Costs{
			Chunk: perCall, ChunkToken: perToken, ChunkPair: perAttentionPair,
			Step: perCall, StepSequence: perToken + perState, StepContextToken: residentBytes/bandwidth + perAttentionPair,
			ImportToken: perHostCopy, ExportToken: perHostCopy,
		},
		StateTokens: int(min(maxKVTokens, m.StateBytes/tokenBytes)),
	}
	if m.Experts > 0 {
		kind.ExpertPart = m.ExpertParameters * m.WeightBits / 8 / bandwidth / perCall
		kind.ExpertShare = m.ActiveExperts / m.Experts
	}
	return kind
}
