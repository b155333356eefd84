// Package profile stores the speeds that a fleet's workers measured during a benchmark, so that `baton plan` can simulate those workers.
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

// Profile is the content of profile.json.
type Profile struct {
	report.Header
	report.Origin
	// Overhead is the milliseconds that a request's first token spends outside the workers' engines and queues.
	Overhead float64 `json:"overhead_ms"`
	// SharedDevice is set if the prefill and the decode worker took turns on one device.
	SharedDevice bool `json:"shared_device,omitempty"`
	// Workers has at most one worker of each role, with its costs and capacity.
	Workers load.Workers `json:"workers"`
}

// Worker returns the profile's worker of a role, or nil.
func (p Profile) Worker(role string) *batonv1.Worker {
	if i := slices.IndexFunc(p.Workers, func(w *batonv1.Worker) bool { return w.GetRole() == role }); i >= 0 {
		return p.Workers[i]
	}
	return nil
}

// Save writes a profile with the busiest worker of each role. Without a decode worker it writes nothing.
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
			p.Workers = append(p.Workers, anonymize(busiest))
			p.SharedDevice = p.SharedDevice || busiest.GetPartner() != ""
		}
	}
	if p.Worker(roles.Decode) == nil {
		return nil
	}
	var outsideEngines score.Measure = func(s score.Sample) (float64, bool) {
		return s.TTFT - s.Stages.GetPrefill() - s.Stages.GetTransfer() - s.Stages.GetFirstStep(), s.Stages != nil
	}
	// A low percentile is taken, so that the overhead includes no time spent queueing behind other requests.
	if overhead := outsideEngines.Percentile(5)(samples); !math.IsNaN(overhead) {
		p.Overhead = max(0, overhead)
	}
	return report.WriteJSON(folder, file, p)
}

// anonymize copies a worker without the fields that name a process, a device or an address.
func anonymize(w *batonv1.Worker) *batonv1.Worker {
	kept := &batonv1.Worker{
		Role: w.GetRole(), Model: w.GetModel(), Engine: w.GetEngine(), Placement: w.GetPlacement(),
		Simulated: w.GetSimulated(), RandomWeights: w.GetRandomWeights(),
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

// Read reads and checks a profile. The path is that of the file or of its folder.
func Read(path string) (Profile, error) {
	const maxCostSeconds = 3600
	p, err := report.ReadJSON[Profile](path, file, header)
	if err != nil {
		return p, err
	}
	if p.Worker(roles.Decode) == nil || p.Overhead < 0 {
		return p, fmt.Errorf("%s has no decode worker, or a negative overhead_ms", path)
	}
	for _, w := range p.Workers {
		c := w.GetCosts()
		size := w.GetCapacity()
		costs := []float64{
			c.GetChunk(), c.GetChunkToken(), c.GetChunkPair(), c.GetStep(), c.GetStepSequence(), c.GetStepContextToken(),
			c.GetImportToken(), c.GetLinkToken(), c.GetStepForeignPair(), c.GetSampleSequence(), c.GetExportToken(),
		}
		validCosts := c != nil && slices.Min(costs) >= 0 && slices.Max(costs) < maxCostSeconds
		validCapacity := min(size.GetContextTokens(), size.GetKvTokens(), size.GetSlots(), size.GetBatchTokens(), size.GetKvTokenBytes()) > 0
		if !validCosts || !validCapacity {
			return p, fmt.Errorf("%s: the %.20s worker needs costs of 0 to %d seconds, and a capacity above 0 in each part",
				path, w.GetRole(), maxCostSeconds)
		}
	}
	return p, nil
}
