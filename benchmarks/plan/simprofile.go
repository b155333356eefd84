package plan

import (
	"cmp"
	"context"
	"fmt"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/term/progress"
)

// simProfile is a profile of the sim engine. docs/sim.md describes its keys.
type simProfile struct {
	Version    int     `yaml:"version"`
	Model      string  `yaml:"model"`
	Context    int32   `yaml:"context"`
	TokenBytes int     `yaml:"kv_bytes_per_token"`
	Prefill    simRole `yaml:"prefill"`
	Decode     simRole `yaml:"decode"`
}

type simRole struct {
	Device       string  `yaml:"device"`
	GPUs         int     `yaml:"gpus"`
	KVTokens     int32   `yaml:"kv_tokens"`
	Slots        int32   `yaml:"slots"`
	Batch        int32   `yaml:"batch"`
	Call         float32 `yaml:"call_seconds"`
	Token        float32 `yaml:"token_seconds"`
	Pair         float32 `yaml:"pair_seconds"`
	ContextToken float32 `yaml:"context_token_seconds"`
	Step         float32 `yaml:"step_seconds"`
	Sequence     float32 `yaml:"sequence_seconds"`
	Experts      float32 `yaml:"expert_seconds,omitempty"`
	ExpertShare  float32 `yaml:"expert_share,omitempty"`
	ImportRate   float32 `yaml:"import_bytes_per_second,omitempty"`
	ExportRate   float32 `yaml:"export_bytes_per_second,omitempty"`
}

// These are the sim engine's bounds.
const (
	simMaxTokens     = 1 << 26
	simMinTokenBytes = 4
	simMinCopyRate   = 1e6
	simMaxCopyRate   = 1e15
)

// simProfileOf returns the YAML with which the sim engine runs the workers of a design.
func simProfileOf(d design, modelName, kvType string) string {
	// A profile gives sizes and times for f16, and the engine scales them to its KV type.
	relativeSize := cmp.Or(kvValueBytes[kvType]/kvValueBytes["f16"], 1)
	capacity := d.decodeOn.kind.Capacity
	return "# Written by baton plan, from the speeds that it assumed.\n" + encodeYAML(simProfile{
		Version:    1,
		Model:      cmp.Or(modelName, "measured"),
		Context:    min(max(capacity.GetContextTokens(), kvtransfer.BlockTokens), simMaxTokens),
		TokenBytes: max(simMinTokenBytes, int(float64(capacity.GetKvTokenBytes())/relativeSize)),
		Prefill:    simRoleOf(cmp.Or(d.prefillOn, d.decodeOn), relativeSize),
		Decode:     simRoleOf(d.decodeOn, relativeSize),
	})
}

func simRoleOf(m *machine, relativeSize float64) simRole {
	k := m.kind
	copyRate := func(secondsPerToken float64) float32 {
		if secondsPerToken == 0 {
			return 0
		}
		return float32(min(max(float64(k.Capacity.GetKvTokenBytes())/secondsPerToken, simMinCopyRate), simMaxCopyRate))
	}
	// To the engine, a step_seconds or sequence_seconds of 0 means that a step costs what a chunk does.
	const leastSeconds = 1e-12
	return simRole{
		Device:   m.String(),
		GPUs:     m.gpuCount(),
		KVTokens: min(k.Capacity.GetKvTokens(), simMaxTokens),
		Slots:    k.Capacity.GetSlots(),
		Batch:    max(1, k.Capacity.GetBatchTokens()/kvtransfer.BlockTokens) * kvtransfer.BlockTokens,
		Call:     float32(k.Costs.GetChunk() * (1 - k.ExpertPart)),
		Token:    float32(k.Costs.GetChunkToken()),
		Pair:     float32(k.Costs.GetChunkPair()),
		// The engine charges a step's context for attention too.
		ContextToken: float32(max(0, k.Costs.GetStepContextToken()-k.Costs.GetChunkPair()) / relativeSize),
		Step:         float32(max(leastSeconds, k.Costs.GetStep()*(1-k.ExpertPart))),
		Sequence:     float32(max(leastSeconds, k.Costs.GetStepSequence()+k.Costs.GetSampleSequence())),
		Experts:      float32(k.Costs.GetChunk() * k.ExpertPart),
		ExpertShare:  float32(k.ExpertShare),
		ImportRate:   copyRate(k.Costs.GetImportToken()),
		ExportRate:   copyRate(k.Costs.GetExportToken()),
	}
}

// SimProfile returns the YAML of a sim profile for a model, which is named as for Config.Model.
// Each worker has the fewest H100s that hold the weights and one sequence of the model's whole context.
func SimProfile(ctx context.Context, name, cacheDir string, display progress.Display) (string, error) {
	all, err := readCatalogue("")
	if err != nil {
		return "", err
	}
	m, err := all.findModel(ctx, name, cacheDir, display)
	if err != nil {
		return "", err
	}
	for count := 1; count <= maxTensorParallel; count *= 2 {
		kind := estimateWorker(m.Shape, all.gpus[defaultGPU], count, "f16")
		if float64(kind.Capacity.GetKvTokens()) >= m.Context {
			return simProfileOf(design{decodeOn: &machine{Name: defaultGPU, GPUs: count, kind: kind}}, name, "f16"), nil
		}
	}
	return "", fmt.Errorf("--model: %s does not fit %d H100s; give --sim-profile the sim.yaml that `baton plan --out` writes for other GPUs",
		name, maxTensorParallel)
}
