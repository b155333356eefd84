package plan

import (
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/policy/sched"
)

type helmValues struct {
	Model   string `yaml:"model"`
	KVType  string `yaml:"kvType"`
	Gateway struct {
		Split route.Split `yaml:"split"`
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

func (p *planner) helmValues(d design) string {
	v := helmValues{Model: p.source, KVType: p.hardware.KVType, Decode: helmPool{d.Decode, &helmGPU{d.decoder.product, d.decoder.GPUs}, sched.ChunkName(d.chunk)}}
	v.Gateway.Split, v.Gateway.TTFT, v.Gateway.ITL = d.split, p.Objective.Class().TTFT.String(), p.Objective.Class().ITL.String()
	if d.Prefill > 0 {
		v.Prefill = helmPool{Replicas: d.Prefill, GPU: &helmGPU{d.prefiller.product, d.prefiller.GPUs}}
	}
	var text strings.Builder
	encoder := yaml.NewEncoder(&text)
	encoder.SetIndent(2)
	// Neither these types nor a Builder can fail.
	_ = encoder.Encode(v)
	return "# A prediction by baton plan.\n" + text.String()
}
