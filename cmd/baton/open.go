package main

import (
	"cmp"
	"context"
	"fmt"

	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/host/cores"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/engine/llamacpp"
	"github.com/baton/baton/workers/engine/sim"
)

// draftShare is the part of a worker's memory that is left to its draft model.
const draftShare = 0.25

// opener opens one worker's engines, and closes them.
type opener struct {
	*workerCommand
	ctx    context.Context
	app    app
	opened []*llamacpp.Engine
}

func (o *opener) close() {
	for _, e := range o.opened {
		e.Close()
	}
}

func (o *opener) open() (engine.Engine, error) {
	if !o.Supervised {
		if err := o.fetchModel(o.ctx, o.app); err != nil {
			return nil, err
		}
	}
	o.Threads = cmp.Or(o.Threads, len(cores.Physical(o.Cores)))
	if len(o.Cores) > 0 {
		if err := cores.Pin(o.Cores); err != nil {
			return nil, err
		}
	}
	if o.simulated() {
		return o.openSim(o.SimProfile, sim.Config{Prefill: o.Role == roles.Prefill, Context: o.Context, Slots: o.Slots, Batch: o.Batch, KVType: o.KVType, TokenBytes: o.SimTokenBytes})
	}
	config := o.llamaConfig(o.Model, 1)
	if o.DraftModel != "" {
		config = o.llamaConfig(o.Model, 1-draftShare)
	}
	config.Context, config.GPULayers, config.CPUMoE = o.Context, o.GPULayers, o.CPUMoE
	config.GPUSplitMode, config.TensorSplit = o.GPUSplitMode, o.TensorSplit
	e, err := o.openLlama(config)
	if err == nil && !e.Info().OnGPU {
		cores.YieldTo(o.Threads)
	}
	return e, err
}

func (o *opener) openDraft(target engine.Info) (engine.Engine, error) {
	slots := int(target.Capacity.GetSlots())
	if o.simulated() {
		// Its KV never leaves it.
		return o.openSim(o.DraftModel, sim.Config{Slots: slots, TokenBytes: 4})
	}
	config := o.llamaConfig(o.DraftModel, draftShare)
	config.Slots, config.KVType = slots, "auto"
	return o.openLlama(config)
}

func (o *opener) llamaConfig(model string, share float64) llamacpp.Config {
	return llamacpp.Config{
		Library: o.LlamaLib, Model: model, CacheDir: o.app.cacheDir, Prefill: o.Role == roles.Prefill,
		Slots: o.Slots, Batch: o.Batch, Threads: o.Threads, KVType: o.KVType, GPUs: o.GPUs, Devices: o.Devices,
		GPUShare: o.GPUShare * share, HostShare: o.HostShare * share,
	}
}

func (o *opener) openLlama(config llamacpp.Config) (engine.Engine, error) {
	e, err := llamacpp.Open(o.ctx, config)
	if err != nil {
		return nil, err
	}
	o.opened = append(o.opened, e)
	return e, nil
}

func (o *opener) openSim(profile string, config sim.Config) (_ engine.Engine, err error) {
	config.Profile, err = sim.LoadProfile(profile)
	if err != nil {
		return nil, err
	}
	config.Speed = o.SimSpeed
	e, err := sim.Open(config)
	if err != nil {
		return nil, fmt.Errorf("simulate %s: %w", profile, err)
	}
	return e, nil
}
