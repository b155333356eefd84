package plan

import (
	"cmp"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/policy/sched"
)

const helmComment = "# A prediction by baton plan.\n"

// helmValues has the values of the Helm chart that a plan decides.
type helmValues struct {
	Model   string `yaml:"model"`
	KVType  string `yaml:"kvType"`
	Gateway struct {
		Split route.Split `yaml:"split"`
		Roles route.Roles `yaml:"roles,omitempty"`
		TTFT  string      `yaml:"ttft"`
		ITL   string      `yaml:"itl"`
	} `yaml:"gateway"`
	Prefill helmPool `yaml:"prefill"`
	Decode  helmPool `yaml:"decode"`
}

type helmPool struct {
	Replicas int      `yaml:"replicas"`
	GPU      *helmGPU `yaml:"gpu,omitempty,flow"`
	Chunk    string   `yaml:"chunk,omitempty"`
}

type helmGPU struct {
	Type  string `yaml:"type,omitempty"`
	Count int    `yaml:"count"`
}

func helmValuesOf(d design, h *hardware, objective score.Objective) string {
	v := helmValues{
		Model:  h.modelSource,
		KVType: h.KVType,
		Decode: helmPool{Replicas: d.Decode, GPU: &helmGPU{d.decodeOn.product, d.decodeOn.GPUs}, Chunk: sched.ChunkName(d.chunk)},
	}
	v.Gateway.Split = d.split
	v.Gateway.TTFT = objective.Class().TTFT.String()
	v.Gateway.ITL = objective.Class().ITL.String()
	if d.Prefill > 0 {
		v.Gateway.Roles = cmp.Or(d.roles, route.Fixed)
		v.Prefill = helmPool{Replicas: d.Prefill, GPU: &helmGPU{d.prefillOn.product, d.prefillOn.GPUs}}
	}
	return helmComment + encodeYAML(v)
}

func encodeYAML[T helmValues | simProfile | experiment](v T) string {
	var text strings.Builder
	encoder := yaml.NewEncoder(&text)
	encoder.SetIndent(2)
	// Encoding these plain types into a Builder cannot fail.
	_ = encoder.Encode(v)
	return text.String()
}
