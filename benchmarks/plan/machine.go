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
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/models"
	"github.com/baton/baton/services/term/progress"
)

// machine is what one worker runs on.
type machine struct {
	Name string `json:"name"`
	GPUs int    `json:"gpus"`
	// Price is for an hour of the whole worker.
	Price float64 `json:"price"`

	product string
	kind    simulate.Kind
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
	// Overhead is added to every TTFT.
	Overhead float64 `json:"overhead_ms"`

	// Colocated workers are whole ones, and can be of either role's GPUs.
	prefill, decode, whole []*machine
	// linkToken is the measured time for a token's KV, if there is one.
	linkToken float64
	source    string
	notes     []string
}

const (
	giga = 1e9
	// memoryShare is the part of a GPU's memory that holds weights and KV.
	memoryShare = 0.9
	// attentionShare is the speed of attention beside that of matrix products.
	attentionShare = 5.0 / 6
	// reduceLatency is that of one sum across a worker's GPUs.
	reduceLatency = 15e-6
	// usualOverhead is for the gateway, in milliseconds.
	usualOverhead = 2
	maxKVTokens   = 1 << 30
)

var kvValueBytes = map[string]float64{"f16": 2, "q8_0": 34.0 / 32}

// kindOf estimates a worker from data sheets. A call reads the weights once; to that it adds its arithmetic and the KV that it reads.
func kindOf(m models.Shape, g gpu, count int, kvType, role string) simulate.Kind {
	n := float64(count)
	flops, bandwidth := n*g.TFLOPs*1e12*g.ComputeShare, n*g.Bandwidth*giga*g.BandwidthShare
	weights, tokenBytes := m.Parameters*m.WeightBits/8, 2*m.Layers*m.KVHeads*m.HeadSize*kvValueBytes[kvType]
	// GPUs beyond the KV heads hold copies.
	held := tokenBytes * max(1, n/m.KVHeads)
	call, token := weights/bandwidth, 2*m.Active/flops
	if reductions := 2 * m.Layers; count > 1 {
		call += reductions * reduceLatency
		token += reductions * 2 * m.Width * 2 * (n - 1) / n / (g.PeerBandwidth * giga * g.BandwidthShare)
	}
	pair := 4 * m.Layers * m.Heads * m.HeadSize / (flops * attentionShare)
	space := max(0, min(maxKVTokens, (n*g.Memory*giga*memoryShare-weights)/held))
	capacity := &batonv1.Capacity{
		ContextTokens: int32(min(space, m.Context)), KvTokens: int32(space), Slots: 256, BatchTokens: 2048,
		StoreBytes: int64(space * tokenBytes), KvTokenBytes: int32(max(1, min(tokenBytes, maxKVTokens))),
	}
	if role == roles.Prefill {
		capacity.Slots = 16
	}
	hostCopy := held / (n * g.HostBandwidth * giga * g.BandwidthShare)
	return simulate.Kind{Capacity: capacity, Costs: &batonv1.Costs{
		Chunk: call, ChunkToken: token, ChunkPair: pair, Step: call, StepSequence: token, StepContextToken: held/bandwidth + pair,
		ImportToken: hostCopy, ExportToken: hostCopy,
	}}
}

// fromCatalogue offers only machines with room for a sequence of so many tokens.
func (c Config) fromCatalogue(ctx context.Context, longest int, display progress.Display) (*hardware, error) {
	all, err := readCatalogue(c.Catalogue)
	if err != nil {
		return nil, err
	}
	given, err := prices(c.Prices, func(name string) bool { return all.gpus[name] != gpu{} }, names(all.gpus))
	if err != nil {
		return nil, err
	}
	m, listed := all.models[strings.ToLower(c.Model)]
	if !listed {
		m.Source = c.Model
		m.Shape, err = models.ShapeOf(ctx, c.Model, c.CacheDir, display)
		if err != nil {
			return nil, fmt.Errorf("--model: %w; or add it to a --catalogue, which has %s", err, names(all.models))
		}
	}
	m.WeightBits = cmp.Or(c.WeightBits, m.WeightBits)
	if float64(longest) > m.Context {
		return nil, fmt.Errorf("a request has %d tokens, and the context of %s holds %.0f; cut them with --max-input-tokens and --max-output-tokens", longest, c.Model, m.Context)
	}
	h := &hardware{Model: c.Model, Shape: &m.Shape, GPUs: map[string]gpu{}, KVType: c.KVType, Overhead: usualOverhead, source: m.Source, notes: []string{
		"Speeds are estimated from data sheets, for an engine that reaches the catalogue's shares of each peak. " +
			"For figures of your own engine and GPUs, pass --profile the folder that bench or compare wrote.",
	}}
	if c.WeightBits > 0 {
		h.notes = append(h.notes, fmt.Sprintf("In the Helm values, name a copy of the model whose weights have %g bits.", c.WeightBits))
	}
	if c.Catalogue == "" && len(given) == 0 {
		h.notes = append(h.notes, "The prices are examples; give yours with --price or --catalogue.")
	}
	every := slices.Sorted(maps.Keys(all.gpus))
	prefill, decode := firstGiven(c.PrefillGPUs, c.GPUs, every), firstGiven(c.DecodeGPUs, c.GPUs, every)
	for _, pool := range []struct {
		role  string
		names []string
		into  *[]*machine
	}{{roles.Prefill, prefill, &h.prefill}, {roles.Decode, decode, &h.decode}, {roles.Decode, slices.Concat(decode, prefill), &h.whole}} {
		for _, name := range pool.names {
			name = strings.ToLower(name)
			g, known := all.gpus[name]
			if !known {
				return nil, fmt.Errorf("the catalogue has no GPU %q; choose from %s, or add it with --catalogue", name, names(all.gpus))
			}
			g.Price = cmp.Or(given[name], g.Price)
			if !slices.ContainsFunc(*pool.into, func(m *machine) bool { return m.Name == name }) {
				h.GPUs[name], *pool.into = g, append(*pool.into, c.machines(m.Shape, name, g, pool.role, longest)...)
			}
		}
		if len(*pool.into) == 0 {
			return nil, fmt.Errorf("no %s worker has room for the weights and %d tokens; raise --tensor-parallel, or choose larger GPUs", pool.role, longest)
		}
	}
	return h, nil
}

func firstGiven[T any](lists ...[]T) []T {
	return lists[slices.IndexFunc(lists, func(list []T) bool { return len(list) > 0 })]
}

// machines are those of each given size that fits, or of the two smallest that do.
func (c Config) machines(m models.Shape, name string, g gpu, role string, longest int) (fitting []*machine) {
	for _, count := range firstGiven(c.TensorParallel, []int{1, 2, 4, 8}) {
		kind := kindOf(m, g, count, c.KVType, role)
		if int(kind.Capacity.GetContextTokens()) >= longest && (len(fitting) < 2 || len(c.TensorParallel) > 0) {
			fitting = append(fitting, &machine{name, count, float64(count) * g.Price, g.Product, kind})
		}
	}
	return fitting
}

func (c Config) fromProfile(longest int) (*hardware, error) {
	if c.Catalogue != "" || len(c.GPUs)+len(c.PrefillGPUs)+len(c.DecodeGPUs)+len(c.TensorParallel) > 0 || c.WeightBits > 0 {
		return nil, errors.New("--profile takes the place of --catalogue, the GPU types, --tensor-parallel and --weight-bits; leave them out")
	}
	p, err := profile.Read(c.Profile)
	if err != nil {
		return nil, fmt.Errorf("--profile: %w", err)
	}
	given, err := prices(c.Prices, func(name string) bool { return name == roles.Prefill || name == roles.Decode }, "a profile's prefill and decode workers")
	if err != nil {
		return nil, err
	}
	decoder := p.Of(roles.Decode)
	h := &hardware{
		Model: decoder.GetModel(), KVType: decoder.GetFingerprint().GetKvType(), Overhead: p.Overhead, source: decoder.GetModel(),
		notes: []string{"The model, the KV type and the speeds are those of the profile, which holds best for lengths like those that it saw."},
	}
	if decoder.GetSimulated() {
		h.notes = append(h.notes, "The profile is of simulated workers.")
	}
	if len(given) == 0 {
		h.notes = append(h.notes, "Each GPU, or worker without one, costs 1; give prices with --price prefill=X,decode=Y.")
	}
	if p.Of(roles.Prefill) == nil {
		h.notes = append(h.notes, "The profile has no prefill worker, so one is taken to be like its decode worker, and the link to be as --link says.")
	} else {
		h.linkToken = decoder.GetCosts().GetLinkToken()
	}
	for role, into := range map[string]*[]*machine{roles.Prefill: &h.prefill, roles.Decode: &h.decode} {
		w := cmp.Or(p.Of(role), decoder)
		m := &machine{Name: "measured", GPUs: len(w.GetGpus()), kind: simulate.Kind{Costs: w.GetCosts(), Capacity: w.GetCapacity()}}
		m.Price = cmp.Or(given[role], float64(max(1, m.GPUs)))
		if m.GPUs > 0 {
			m.Name = w.GetGpus()[0].GetName()
			m.product = strings.ReplaceAll(m.Name, " ", "-")
		}
		*into = []*machine{m}
	}
	h.whole = h.decode
	if longest > int(decoder.GetCapacity().GetContextTokens()) {
		return nil, fmt.Errorf("a request has %d tokens, and the profile's context holds %d; cut them with --max-input-tokens and --max-output-tokens", longest, decoder.GetCapacity().GetContextTokens())
	}
	return h, nil
}
