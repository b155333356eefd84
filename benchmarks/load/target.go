// Package load sends a workload to Baton or to any OpenAI endpoint, in an open or a closed loop.
package load

import (
	"context"
	"encoding/json"
	"slices"
	"time"

	"google.golang.org/protobuf/encoding/protojson"

	"github.com/baton/baton/benchmarks/workload"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/openaiclient"
)

const askLimit = 30 * time.Second

// The ways to send a prompt.
const (
	Auto        = "auto"
	Completions = "completions"
	Chat        = "chat"
)

// Asking is how requests are put.
type Asking struct {
	Model string `json:"model"`
	// API is Completions for token ids, or Chat for text. Auto takes the first if the workload and the server allow.
	API         string  `json:"api"`
	Temperature float64 `json:"temperature"`
	IgnoreEOS   bool    `json:"ignore_eos"`
	// Vocabulary is the model's size, or 0 if that is not known.
	Vocabulary int `json:"vocabulary,omitempty"`
}

// Target is a server.
type Target struct {
	// Address has no secret in it.
	Address  string `json:"address"`
	Protocol string `json:"protocol"`
	Asking
	// Workers are Baton's, as of the latest Survey. Their engines' costs are means since the first.
	Workers Workers `json:"workers,omitempty"`

	protocol
	speeds map[process]speed
}

// call sends a request that has been prepared. Its error is safe to show.
type call func(context.Context) (openaiclient.Answer, error)

type protocol interface {
	prepare(a Asking, r workload.Request, salt uint64) call
	workers(context.Context) ([]*batonv1.Worker, error)
	close()
}

// failure is a request's, with what can be done about it.
type failure struct {
	message string
	// lasting is set if every request would fail alike, and noRoute if the server lacks the route.
	lasting, noRoute bool
}

func (f failure) Error() string { return f.message }

// Close ends its connections.
func (t *Target) Close() { t.close() }

// Survey asks Baton for the model's workers. Another server has none.
func (t *Target) Survey(ctx context.Context) error {
	workers, err := t.look(ctx)
	if err != nil {
		return err
	}
	// Under an alias, no worker has the name.
	if slices.ContainsFunc(workers, func(w *batonv1.Worker) bool { return w.GetModel() == t.Model }) {
		workers = slices.DeleteFunc(workers, func(w *batonv1.Worker) bool { return w.GetModel() != t.Model })
	}
	for _, w := range workers {
		if size := int(w.GetVocabularySize()); t.Vocabulary == 0 || size > 0 && size < t.Vocabulary {
			t.Vocabulary = size
		}
	}
	t.Workers = workers
	return nil
}

// Workers are stored in the form of the REST API.
type Workers []*batonv1.Worker

// RandomWeights reports whether any of them serves a model that was never trained.
func (ws Workers) RandomWeights() bool {
	return slices.ContainsFunc(ws, (*batonv1.Worker).GetRandomWeights)
}

// Devices counts their GPUs. A worker without one is a device.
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
