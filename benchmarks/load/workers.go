package load

import (
	"cmp"
	"encoding/json"
	"slices"
	"strings"

	"github.com/dustin/go-humanize/english"
	"google.golang.org/protobuf/encoding/protojson"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// Workers is a list of Baton's workers. Its JSON has the form of the REST API.
type Workers []*batonv1.Worker

// RandomWeights reports whether any worker serves a model that was never trained.
func (ws Workers) RandomWeights() bool {
	return slices.ContainsFunc(ws, (*batonv1.Worker).GetRandomWeights)
}

// Devices counts the workers' distinct GPUs. A worker without a GPU counts as one device.
func (ws Workers) Devices() (count int) {
	seen := map[string]bool{}
	for _, w := range ws {
		if len(w.GetGpus()) == 0 {
			count++
		}
		for _, gpu := range w.GetGpus() {
			seen[gpu.GetUuid()] = true
		}
	}
	return count + len(seen)
}

// Describe says what the workers are, such as "2 decode workers: simulated h100-8b (llama-3.1-8b), KV in f16".
// Workers that differ only in their cores or GPUs are described by the first of them.
func (ws Workers) Describe() string {
	type kind struct{ role, model, engine, kvType string }
	var kinds []kind
	members := map[kind]Workers{}
	for _, w := range ws {
		k := kind{w.GetRole(), w.GetModel(), w.GetEngine(), w.GetFingerprint().GetKvType()}
		if members[k] == nil {
			kinds = append(kinds, k)
		}
		members[k] = append(members[k], w)
	}
	// Prefill comes before decode.
	slices.SortStableFunc(kinds, func(a, b kind) int { return cmp.Compare(b.role, a.role) })
	var parts []string
	for _, k := range kinds {
		first := members[k][0]
		var details []string
		// A simulated worker's placement names the model that it stands for, whatever name it serves.
		if !first.GetSimulated() {
			details = append(details, k.model+" on "+k.engine)
		}
		details = append(details, first.GetPlacement())
		if k.kvType != "" {
			details = append(details, "KV in "+k.kvType)
		}
		details = slices.DeleteFunc(details, func(detail string) bool { return detail == "" })
		parts = append(parts, english.Plural(len(members[k]), k.role+" worker", "")+": "+strings.Join(details, ", "))
	}
	return strings.Join(parts, "; ")
}

// MarshalJSON implements json.Marshaler.
func (ws Workers) MarshalJSON() (_ []byte, err error) {
	list := make([]json.RawMessage, len(ws))
	for i, w := range ws {
		list[i], err = (protojson.MarshalOptions{UseProtoNames: true}).Marshal(w)
		if err != nil {
			return nil, err
		}
	}
	return json.Marshal(list)
}

// UnmarshalJSON implements json.Unmarshaler.
func (ws *Workers) UnmarshalJSON(content []byte) error {
	var list []json.RawMessage
	if err := json.Unmarshal(content, &list); err != nil {
		return err
	}
	*ws = make(Workers, len(list))
	for i, item := range list {
		(*ws)[i] = new(batonv1.Worker)
		if err := (protojson.UnmarshalOptions{DiscardUnknown: true}).Unmarshal(item, (*ws)[i]); err != nil {
			return err
		}
	}
	return nil
}

// meanCosts averages one worker's engine costs over many polls. Each poll is weighted by how long the engine worked since the last.
type meanCosts struct {
	terms []float64
	// firstWork and latestWork are the worker's count of engine seconds at the first poll and at the latest.
	firstWork, latestWork float64
}

// update adds a poll's costs to the mean, and then overwrites them with the mean.
func (m meanCosts) update(c *batonv1.Costs, engineSeconds float64) meanCosts {
	terms := []*float64{
		&c.Chunk, &c.ChunkToken, &c.ChunkPair, &c.Step, &c.StepSequence, &c.StepContextToken, &c.StepDraft, &c.StepDraftPair,
		&c.StepForeignPair, &c.SampleSequence, &c.ExportToken, &c.CheckpointCopy,
	}
	if m.terms == nil {
		m = meanCosts{terms: make([]float64, len(terms)), firstWork: engineSeconds, latestWork: engineSeconds}
	}
	// The count can seem to run backwards, because the gateways behind one address may have reports of different ages.
	engineSeconds = max(engineSeconds, m.latestWork)
	weight := 1.0
	if engineSeconds > m.firstWork {
		weight = (engineSeconds - m.latestWork) / (engineSeconds - m.firstWork)
	}
	for i, term := range terms {
		m.terms[i] += weight * (*term - m.terms[i])
		*term = m.terms[i]
	}
	m.latestWork = engineSeconds
	return m
}
