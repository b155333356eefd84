package llamacpp

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/hybridgroup/yzma/pkg/llama"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/models"
	"github.com/baton/baton/services/term/progress"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/internal/sampling"
)

// plainSoftmax draws with an exponential for every logit. It is the baseline for Baton's draw.
type plainSoftmax struct{ logits, weights []float32 }

func (p *plainSoftmax) draw(logits []float32, random *rand.Rand) int {
	p.logits = append(p.logits[:0], logits...)
	p.weights = p.weights[:0]
	best := float32(math.Inf(-1))
	for _, logit := range p.logits {
		if logit > best {
			best = logit
		}
	}
	total := 0.0
	for _, logit := range p.logits {
		weight := math.Exp(float64(logit - best))
		p.weights = append(p.weights, float32(weight))
		total += weight
	}
	rest := random.Float64() * total
	return slices.IndexFunc(p.weights, func(weight float32) bool {
		rest -= float64(weight)
		return rest < 0
	})
}

// BenchmarkDraw times Baton's sampler, llama.cpp's and a plain softmax in turn, on the same 151,936 synthetic logits.
func BenchmarkDraw(b *testing.B) {
	model := testkit.Must(models.Resolve(b.Context(), "random:qwen2.5-0.5b", testkit.CacheDir(), progress.Display{}))
	e := open(b, Config{Model: model.Path, CacheDir: testkit.CacheDir(), Context: 64, Slots: 1})
	// llama.cpp samples from its own buffer, so each row is copied there.
	buffer := testkit.Must(e.Compute(b.Context(), []engine.Span{{Tokens: []int32{1}, Logits: true}}))[0]
	random := rand.New(rand.NewPCG(1, 1))
	rows := make([][]float32, 16)
	for i := range rows {
		for range buffer {
			rows[i] = append(rows[i], float32(2*random.NormFloat64()))
		}
	}
	for _, c := range []struct {
		name    string
		ours    *batonv1.Parameters
		filters func() []llama.Sampler
	}{
		{"temperature=1", &batonv1.Parameters{}, func() []llama.Sampler { return nil }},
		{"top_k=40", &batonv1.Parameters{TopK: new(int32(40))}, func() []llama.Sampler { return []llama.Sampler{llama.SamplerInitTopK(40)} }},
		{"top_p=0.95", &batonv1.Parameters{TopP: new(0.95)}, func() []llama.Sampler { return []llama.Sampler{llama.SamplerInitTopP(0.95, 1)} }},
	} {
		b.Run(c.name, func(b *testing.B) {
			c.ours.IgnoreEos = true
			ours := testkit.Must(sampling.NewParams(e.Vocabulary(), &batonv1.DecodeStart{Parameters: c.ours})).Sampler(0)
			theirs := llama.SamplerChainInit(llama.SamplerChainDefaultParams())
			defer llama.SamplerFree(theirs)
			for _, link := range append(c.filters(), llama.SamplerInitDist(1)) {
				llama.SamplerChainAdd(theirs, link)
			}
			var plain plainSoftmax
			draws := map[string]func(){
				"baton":     func() { testkit.Must(ours.Next(buffer)) },
				"llama.cpp": func() { llama.SamplerSample(theirs, e.context, 0) },
				"softmax":   func() { plain.draw(buffer, random) },
			}
			took := map[string]time.Duration{}
			for b.Loop() {
				for name, draw := range draws {
					copy(buffer, rows[random.IntN(len(rows))])
					started := time.Now()
					draw()
					took[name] += time.Since(started)
				}
			}
			b.ReportMetric(0, "ns/op")
			for name, total := range took {
				b.ReportMetric(float64(total.Microseconds())/float64(b.N), "µs/"+name)
			}
		})
	}
}
