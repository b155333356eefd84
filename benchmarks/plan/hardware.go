package plan

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/baton/baton/benchmarks/internal/profile"
	"github.com/baton/baton/benchmarks/plan/internal/simulate"
	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/models"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/term/progress"
)

// machine is what one worker runs on: one or more GPUs of a type.
type machine struct {
	Name string `json:"name"`
	GPUs int    `json:"gpus"`
	// Price is for an hour of all its GPUs.
	Price float64 `json:"price"`

	// product is the value of the node label nvidia.com/gpu.product.
	product string
	kind    simulate.Kind
}

// affordable returns how many such machines an hourly budget pays for.
func (m *machine) affordable(budget float64) int {
	const rounding = 1e-9
	return int(min(policy.MaxFleet, budget/m.Price+rounding))
}

func (m *machine) String() string {
	if m.GPUs > 1 {
		return fmt.Sprintf("%s×%d", m.Name, m.GPUs)
	}
	return m.Name
}

// hardware is what a fleet can be made of.
type hardware struct {
	Model  string         `json:"model"`
	Shape  *models.Shape  `json:"shape,omitempty"`
	GPUs   map[string]gpu `json:"gpus,omitempty"`
	KVType string         `json:"kv_type"`
	// Overhead is the milliseconds that every TTFT spends outside the workers.
	Overhead float64 `json:"overhead_ms"`

	// These are the machines that each kind of worker may run on. A colocated worker may use either role's GPU types.
	prefill, decode, colocated []*machine
	// measuredLink is the speed of the KV link in a profile, or 0 if none was measured.
	measuredLink kvtransfer.Rate
	// modelSource names the model in the Helm values.
	modelSource string
	notes       []string
}

const (
	giga = 1e9
	// memoryShare is the part of a GPU's memory that holds weights and KV.
	memoryShare = 0.9
	// attentionShare is the FLOP rate of attention, as a share of that of matrix products.
	attentionShare = 5.0 / 6
	// allReduceSeconds is the latency of one all-reduce across a worker's GPUs.
	allReduceSeconds = 15e-6
	// defaultOverheadMS is the gateway's part of a TTFT, where no profile has measured it.
	defaultOverheadMS = 2
	maxKVTokens       = 1 << 30

	shortenAdvice = "shorten them with --length-scale, or cut them with --max-input-tokens and --max-output-tokens"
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
	tokenBytes := 2 * m.Layers * m.KVHeads * m.HeadSize * kvValueBytes[kvType]
	// With more GPUs than KV heads, tensor parallelism replicates the heads, so a token takes more GPU memory than its size.
	residentBytes := tokenBytes * max(1, n/m.KVHeads)

	perCall := weightBytes / bandwidth
	perToken := 2 * m.Active / flops
	if gpuCount > 1 {
		// Each layer has two ring all-reduces of a token's 16-bit activations.
		allReduces := 2 * m.Layers
		perCall += allReduces * allReduceSeconds
		perToken += allReduces * 2 * m.Width * 2 * (n - 1) / n / (g.PeerBandwidth * giga * g.BandwidthShare)
	}
	perAttentionPair := 4 * m.Layers * m.Heads * m.HeadSize / (flops * attentionShare)
	perHostCopy := residentBytes / (n * g.HostBandwidth * giga * g.BandwidthShare)

	kvTokens := max(0, min(maxKVTokens, (n*g.Memory*giga*memoryShare-weightBytes)/residentBytes))
	capacity := &batonv1.Capacity{
		ContextTokens: int32(min(kvTokens, m.Context)), KvTokens: int32(kvTokens), Slots: 256, BatchTokens: 2048,
		StoreBytes: int64(kvTokens * tokenBytes), KvTokenBytes: int32(max(1, min(tokenBytes, maxKVTokens))),
	}
	return simulate.Kind{Capacity: capacity, Costs: &batonv1.Costs{
		Chunk: perCall, ChunkToken: perToken, ChunkPair: perAttentionPair,
		Step: perCall, StepSequence: perToken, StepContextToken: residentBytes/bandwidth + perAttentionPair,
		ImportToken: perHostCopy, ExportToken: perHostCopy,
	}}
}

// hardwareFromCatalogue offers only the machines that have room for the weights and a sequence of longest tokens.
func hardwareFromCatalogue(ctx context.Context, c Config, longest int, display progress.Display) (*hardware, error) {
	all, err := readCatalogue(c.Catalogue)
	if err != nil {
		return nil, err
	}
	prices, err := parsePrices(c.Prices, func(name string) bool { return all.gpus[name] != gpu{} }, listKeys(all.gpus))
	if err != nil {
		return nil, err
	}
	m, listed := all.models[strings.ToLower(c.Model)]
	if !listed {
		m.Source = c.Model
		m.Shape, err = models.ShapeOf(ctx, c.Model, c.CacheDir, display)
		if err != nil {
			return nil, fmt.Errorf("--model: %w; or add it to a --catalogue, which has %s", err, listKeys(all.models))
		}
	}
	m.WeightBits = cmp.Or(c.WeightBits, m.WeightBits)
	if float64(longest) > m.Context {
		return nil, fmt.Errorf("a request has %d tokens, and the context of %s holds %.0f; %s", longest, c.Model, m.Context, shortenAdvice)
	}
	h := &hardware{
		Model: c.Model, Shape: &m.Shape, GPUs: map[string]gpu{}, KVType: c.KVType, Overhead: defaultOverheadMS,
		modelSource: m.Source, notes: catalogueNotes(c),
	}

	allTypes := slices.Sorted(maps.Keys(all.gpus))
	prefillTypes := firstNonEmpty(c.PrefillGPUs, c.GPUs, allTypes)
	decodeTypes := firstNonEmpty(c.DecodeGPUs, c.GPUs, allTypes)
	for _, pool := range []struct {
		role     string
		gpuTypes []string
		machines *[]*machine
	}{
		{roles.Prefill, prefillTypes, &h.prefill},
		{roles.Decode, decodeTypes, &h.decode},
		{roles.Decode, slices.Concat(decodeTypes, prefillTypes), &h.colocated},
	} {
		for _, name := range pool.gpuTypes {
			name = strings.ToLower(name)
			g, known := all.gpus[name]
			if !known {
				return nil, fmt.Errorf("the catalogue has no GPU %q; choose from %s, or add it with --catalogue", name, listKeys(all.gpus))
			}
			g.Price = cmp.Or(prices[name], g.Price)
			h.GPUs[name] = g
			if !slices.ContainsFunc(*pool.machines, func(m *machine) bool { return m.Name == name }) {
				*pool.machines = append(*pool.machines, machinesThatFit(c, m.Shape, name, g, longest)...)
			}
		}
		if len(*pool.machines) == 0 {
			return nil, fmt.Errorf("no %s worker has room for the weights and %d tokens; raise --tensor-parallel, or choose larger GPUs",
				pool.role, longest)
		}
	}
	return h, nil
}

func catalogueNotes(c Config) []string {
	notes := []string{
		"Speeds are estimated from data sheets, for an engine that reaches the catalogue's shares of each peak. " +
			"For figures of your own engine and GPUs, pass --profile the folder that bench or compare wrote.",
	}
	if c.WeightBits > 0 {
		notes = append(notes, fmt.Sprintf("In the Helm values, name a copy of the model whose weights have %g bits.", c.WeightBits))
	}
	if c.Catalogue == "" && len(c.Prices) == 0 {
		notes = append(notes, "The prices are examples; give yours with --price or --catalogue.")
	}
	return notes
}

func firstNonEmpty[T any](lists ...[]T) []T {
	return lists[slices.IndexFunc(lists, func(list []T) bool { return len(list) > 0 })]
}

// machinesThatFit returns a machine for each size in --tensor-parallel that has room, or by default for the two smallest sizes that do.
func machinesThatFit(c Config, m models.Shape, name string, g gpu, longest int) (fitting []*machine) {
	for _, count := range firstNonEmpty(c.TensorParallel, []int{1, 2, 4, 8}) {
		kind := estimateWorker(m, g, count, c.KVType)
		fits := int(kind.Capacity.GetContextTokens()) >= longest
		wanted := len(c.TensorParallel) > 0 || len(fitting) < 2
		if fits && wanted {
			fitting = append(fitting, &machine{Name: name, GPUs: count, Price: float64(count) * g.Price, product: g.Product, kind: kind})
		}
	}
	return fitting
}

// hardwareFromProfile offers one machine for each role, with the speeds that a real worker measured.
func hardwareFromProfile(c Config, longest int) (*hardware, error) {
	if c.Catalogue != "" || len(c.GPUs)+len(c.PrefillGPUs)+len(c.DecodeGPUs)+len(c.TensorParallel) > 0 || c.WeightBits > 0 {
		return nil, errors.New("--profile takes the place of --catalogue, the GPU types, --tensor-parallel and --weight-bits; leave them out")
	}
	p, err := profile.Read(c.Profile)
	if err != nil {
		return nil, fmt.Errorf("--profile: %w", err)
	}
	isRole := func(name string) bool { return name == roles.Prefill || name == roles.Decode }
	prices, err := parsePrices(c.Prices, isRole, "a profile's prefill and decode workers")
	if err != nil {
		return nil, err
	}
	prefill, decode := p.Worker(roles.Prefill), p.Worker(roles.Decode)
	if limit := decode.GetCapacity().GetContextTokens(); longest > int(limit) {
		return nil, fmt.Errorf("a request has %d tokens, and the profile's context holds %d; %s", longest, limit, shortenAdvice)
	}
	h := &hardware{
		Model: decode.GetModel(), KVType: decode.GetFingerprint().GetKvType(), Overhead: p.Overhead, modelSource: decode.GetModel(),
		prefill: []*machine{measuredMachine(cmp.Or(prefill, decode), prices[roles.Prefill])},
		decode:  []*machine{measuredMachine(decode, prices[roles.Decode])},
		notes:   []string{"The model, the KV type and the speeds are those of the profile, which holds best for lengths like those that it saw."},
	}
	h.colocated = h.decode
	if decode.GetSimulated() {
		h.notes = append(h.notes, "The profile is of simulated workers.")
	}
	if len(prices) == 0 {
		h.notes = append(h.notes, "Each GPU, or worker without one, costs 1; give prices with --price prefill=X,decode=Y.")
	}
	secondsPerToken := decode.GetCosts().GetLinkToken()
	if prefill == nil {
		h.notes = append(h.notes,
			"The profile has no prefill worker, so one is taken to be like its decode worker, and the link to be as --link says.")
	} else if secondsPerToken > 0 {
		h.measuredLink = roundUpLink(kvtransfer.Rate(float64(decode.GetCapacity().GetKvTokenBytes()) / secondsPerToken))
	}
	return h, nil
}

// measuredMachine is the machine of a profile's worker. If price is 0, each of its GPUs costs 1, as does a worker without a GPU.
func measuredMachine(w *batonv1.Worker, price float64) *machine {
	m := &machine{Name: "measured", GPUs: len(w.GetGpus()), kind: simulate.Kind{Costs: w.GetCosts(), Capacity: w.GetCapacity()}}
	m.Price = cmp.Or(price, float64(max(1, m.GPUs)))
	if m.GPUs > 0 {
		m.Name = w.GetGpus()[0].GetName()
		m.product = strings.ReplaceAll(m.Name, " ", "-")
	}
	return m
}
