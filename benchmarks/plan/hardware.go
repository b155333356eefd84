package plan

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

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

// gpuCount counts a measured worker without a GPU as having one.
func (m *machine) gpuCount() int { return max(1, m.GPUs) }

// storeTokens is how many tokens the worker's prefix cache holds.
func (m *machine) storeTokens() int64 {
	return m.kind.Capacity.GetStoreBytes() / int64(m.kind.Capacity.GetKvTokenBytes())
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

	// These are the machines that each kind of worker may run on. A colocated worker may have either role's GPU type, and any size.
	prefill, decode, colocated []*machine
	// measuredLink is the speed of the KV link in a profile, or 0 if none was measured.
	measuredLink kvtransfer.Rate
	// modelSource names the model in the Helm values.
	modelSource string
	notes       []string
}

const (
	// defaultOverheadMS is the gateway's part of a TTFT, where no profile has measured it.
	defaultOverheadMS = 2

	shortenAdvice = "shorten them with --length-scale, or cut them with --max-input-tokens and --max-output-tokens"
)

// usualSizes are the numbers of GPUs that a worker is tried with, unless others are given.
var usualSizes = []int{1, 2, 4, 8}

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
	m, err := all.findModel(ctx, c.Model, c.CacheDir, display)
	if err != nil {
		return nil, err
	}
	m.WeightBits = cmp.Or(c.WeightBits, m.WeightBits)
	if float64(longest) > m.Context {
		return nil, fmt.Errorf("a request has %d tokens, and the context of %s holds %.0f; %s", longest, c.Model, m.Context, shortenAdvice)
	}
	h := &hardware{
		Model: c.Model, Shape: &m.Shape, GPUs: map[string]gpu{}, KVType: c.KVType, Overhead: defaultOverheadMS,
		modelSource: m.Source, notes: catalogueNotes(c, m.Shape),
	}

	allTypes := slices.Sorted(maps.Keys(all.gpus))
	if c.GPUCount > 0 {
		allTypes = []string{defaultGPU}
	}
	prefillTypes := firstNonEmpty(c.PrefillGPUs, c.GPUs, allTypes)
	decodeTypes := firstNonEmpty(c.DecodeGPUs, c.GPUs, allTypes)
	var fitting []*machine
	for _, name := range slices.Concat(decodeTypes, prefillTypes) {
		name = strings.ToLower(name)
		g, known := all.gpus[name]
		if !known {
			return nil, fmt.Errorf("the catalogue has no GPU %q; choose from %s, or add it with --catalogue", name, listKeys(all.gpus))
		}
		g.Price = cmp.Or(prices[name], g.Price)
		if _, added := h.GPUs[name]; !added {
			fitting = append(fitting, machinesThatFit(c, m.Shape, name, g, longest)...)
		}
		h.GPUs[name] = g
	}
	h.prefill = machinesForRole(c, fitting, prefillTypes, c.PrefillTensorParallel)
	h.decode = machinesForRole(c, fitting, decodeTypes, c.DecodeTensorParallel)
	h.colocated = fitting
	if !c.mayBeSplit() {
		h.prefill = h.decode
		h.colocated = h.decode
	}
	if h.prefill == nil || h.decode == nil {
		role := roles.Decode
		if h.decode != nil {
			role = roles.Prefill
		}
		return nil, fmt.Errorf("no %s worker has room for the weights and %d tokens; raise --tensor-parallel, or choose larger GPUs",
			role, longest)
	}
	return h, nil
}

func catalogueNotes(c Config, m models.Shape) []string {
	notes := []string{
		"Speeds are estimated from data sheets, for an engine that reaches the catalogue's shares of each peak. " +
			"For figures of your own engine and GPUs, pass --profile the folder that bench or compare wrote.",
	}
	if c.GPUCount > 0 && c.GPUs == nil {
		notes = append(notes, "The GPUs are taken to be H100s; name yours with --gpu-type.")
	}
	if m.Experts > 0 {
		notes = append(notes, "Tokens are taken to spread evenly over the experts, which are divided by tensor parallelism like the rest.")
	}
	if m.StateBytes > 0 {
		notes = append(notes, "A real worker reuses this model's prefixes only up to a checkpoint, so it gets fewer cache hits than shown.")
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
	for _, list := range lists {
		if len(list) > 0 {
			return list
		}
	}
	return nil
}

// machinesThatFit returns a machine of each size that has room, the smallest first. A size must be given, or divide the model's heads.
func machinesThatFit(c Config, m models.Shape, name string, g gpu, longest int) (fitting []*machine) {
	given := c.workerSizes()
	for _, count := range slices.Compact(slices.Sorted(slices.Values(slices.Concat(usualSizes, given)))) {
		kind := estimateWorker(m, g, count, c.KVType)
		fits := int(kind.Capacity.GetContextTokens()) >= longest
		if fits && (int(m.Heads)%count == 0 || slices.Contains(given, count)) {
			fitting = append(fitting, &machine{Name: name, GPUs: count, Price: float64(count) * g.Price, product: g.Product, kind: kind})
		}
	}
	return fitting
}

// machinesForRole returns the machines of some GPU types that have the role's sizes.
// If none are given, a search for the cheapest fleet takes each type's two smallest, which keeps it short.
func machinesForRole(c Config, fitting []*machine, gpuTypes []string, sizes []int) (machines []*machine) {
	sizes = firstNonEmpty(sizes, c.TensorParallel)
	taken := map[string]int{}
	for _, m := range fitting {
		hasType := slices.ContainsFunc(gpuTypes, func(name string) bool { return strings.EqualFold(name, m.Name) })
		hasSize := slices.Contains(sizes, m.GPUs) || sizes == nil && (c.GPUCount > 0 || taken[m.Name] < 2)
		if hasType && hasSize {
			machines = append(machines, m)
			taken[m.Name]++
		}
	}
	return machines
}

// hardwareFromProfile offers one machine for each role, with the speeds that a real worker measured.
func hardwareFromProfile(c Config, longest int) (*hardware, error) {
	if c.Catalogue != "" || len(c.GPUs)+len(c.PrefillGPUs)+len(c.DecodeGPUs)+len(c.workerSizes()) > 0 || c.WeightBits > 0 {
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
		notes: []string{"The model, the KV type and the speeds are those of the profile. " +
			"It holds best for the lengths and batch sizes that it saw, so measure it under a load like this one."},
	}
	h.colocated = h.decode
	if decode.GetSimulated() {
		h.notes = append(h.notes, "The profile is of simulated workers.")
	}
	if p.SharedDevice {
		h.notes = append(h.notes, "The profile's two workers shared one device, and here each has one to itself. "+
			"The fleet that was measured is slower than this one wherever its phases overlap.")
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
	m := &machine{Name: "measured", GPUs: len(w.GetGpus()), kind: simulate.Kind{Costs: w.GetCosts(), Capacity: proto.CloneOf(w.GetCapacity())}}
	m.Price = cmp.Or(price, float64(m.gpuCount()))
	// The sim engine keeps only a few bytes for each token, so its store holds more tokens than its size suggests.
	var keptBytes int64
	if _, err := fmt.Sscanf(w.GetFingerprint().GetStateFormat(), "sim/1/%d-bytes", &keptBytes); err == nil && keptBytes > 0 {
		m.kind.Capacity.StoreBytes = min(maxKVTokens, m.kind.Capacity.GetStoreBytes()/keptBytes) * int64(m.kind.Capacity.GetKvTokenBytes())
	}
	if m.GPUs > 0 {
		m.Name = w.GetGpus()[0].GetName()
		m.product = strings.ReplaceAll(m.Name, " ", "-")
	}
	return m
}
