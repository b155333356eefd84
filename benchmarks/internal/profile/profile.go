// Package profile stores what a fleet's workers have learned of their own speed, for the capacity simulator.
package profile

import (
	"fmt"
	"math"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/benchmarks/internal/report"
	"github.com/baton/baton/benchmarks/load"
	"github.com/baton/baton/benchmarks/score"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
)

const file = "profile.json"

var header = report.Header{Format: "baton-profile", Version: 1}

// Profile is measured.
type Profile struct {
	report.Header
	report.Origin
	// Overhead is what a request's first token takes outside the workers' engines and queues.
	Overhead float64 `json:"overhead_ms"`
	// Workers has one of each role, with its costs and capacity.
	Workers load.Workers `json:"workers"`
}

// Save writes the profile of the workers that served the samples. Without a decode worker there is none.
func Save(folder report.Folder, workers load.Workers, samples []score.Sample) error {
	p := Profile{Header: header, Origin: report.Here()}
	for _, role := range []string{roles.Prefill, roles.Decode} {
		var busiest *batonv1.Worker
		for _, w := range workers {
			if w.GetRole() == role && (busiest == nil || w.GetCounters().GetEngineSeconds() > busiest.GetCounters().GetEngineSeconds()) {
				busiest = w
			}
		}
		if busiest != nil {
			p.Workers = append(p.Workers, essence(busiest))
		}
	}
	if p.Of(roles.Decode) == nil {
		return nil
	}
	var outside score.Measure = func(s score.Sample) (float64, bool) {
		return s.TTFT - s.Stages.GetPrefill() - s.Stages.GetTransfer() - s.Stages.GetFirstStep(), s.Stages != nil
	}
	// Among the least, so that it holds no wait for other requests.
	if least := outside.Percentile(5)(samples); !math.IsNaN(least) {
		p.Overhead = max(0, least)
	}
	return report.WriteJSON(folder, file, p)
}

// essence leaves out what names a process or an address.
func essence(w *batonv1.Worker) *batonv1.Worker {
	kept := &batonv1.Worker{
		Role: w.GetRole(), Model: w.GetModel(), Engine: w.GetEngine(), Placement: w.GetPlacement(), Simulated: w.GetSimulated(), RandomWeights: w.GetRandomWeights(),
		Fingerprint: w.GetFingerprint(), Capacity: w.GetCapacity(), Costs: proto.CloneOf(w.GetCosts()),
	}
	if kept.GetCosts() != nil {
		kept.Costs.Links = nil
	}
	for _, gpu := range w.GetGpus() {
		kept.Gpus = append(kept.Gpus, &batonv1.GPU{Name: gpu.GetName()})
	}
	return kept
}

// Of returns the worker of a role, or nil.
func (p Profile) Of(role string) *batonv1.Worker {
	if i := slices.IndexFunc(p.Workers, func(w *batonv1.Worker) bool { return w.GetRole() == role }); i >= 0 {
		return p.Workers[i]
	}
	return nil
}

// Read takes the file, or its folder.
func Read(path string) (Profile, error) {
	p, err := report.ReadJSON[Profile](path, file, header)
	if err != nil {
		return p, err
	}
	if p.Of(roles.Decode) == nil || p.Overhead < 0 {
		return p, fmt.Errorf("%s has no decode worker, or a negative overhead_ms", path)
	}
	for _, w := range p.Workers {
		c, size := w.GetCosts(), w.GetCapacity()
		costs := []float64{c.GetChunk(), c.GetChunkToken(), c.GetChunkPair(), c.GetStep(), c.GetStepSequence(), c.GetStepContextToken(), c.GetImportToken(), c.GetLinkToken(),
			c.GetStepForeignPair(), c.GetSampleSequence(), c.GetExportToken(), c.GetExportFixed()}
		const longest = 3600
		if c == nil || !(slices.Min(costs) >= 0 && slices.Max(costs) < longest) ||
			min(size.GetContextTokens(), size.GetKvTokens(), size.GetSlots(), size.GetBatchTokens(), size.GetKvTokenBytes()) < 1 {
			return p, fmt.Errorf("%s: the %.20s worker needs costs of 0 to %d seconds, and a capacity above 0 in each part", path, w.GetRole(), longest)
		}
	}
	return p, nil
}
