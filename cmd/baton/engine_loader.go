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

// draftShare is the fraction of a worker's memory that its draft model gets.
const draftShare = 0.25

// engineLoader loads the engines of one worker: the model's, and the draft model's if there is one.
// The worker calls load only after it has announced itself, so gateways know that the model is loading during a long download.
type engineLoader struct {
	*workerCommand
	ctx    context.Context
	app    app
	loaded []*llamacpp.Engine
}

func (l *engineLoader) close() {
	for _, e := range l.loaded {
		e.Close()
	}
}

func (l *engineLoader) load() (engine.Engine, error) {
	if !l.Supervised {
		if err := l.fetchModel(l.ctx, l.app); err != nil {
			return nil, err
		}
	}
	l.Threads = cmp.Or(l.Threads, len(cores.Physical(l.Cores)))
	if len(l.Cores) > 0 {
		if err := cores.Pin(l.Cores); err != nil {
			return nil, err
		}
	}
	if l.simulated() {
		return l.loadSim(l.SimProfile, sim.Config{
			Prefill:    l.Role == roles.Prefill,
			Context:    l.Context,
			Slots:      l.Slots,
			Batch:      l.Batch,
			KVType:     l.KVType,
			TokenBytes: l.SimTokenBytes,
		})
	}
	memoryShare := 1.0
	if l.DraftModel != "" {
		memoryShare -= draftShare
	}
	config := l.llamaConfig(l.Model, memoryShare)
	config.Context = l.Context
	config.GPULayers = l.GPULayers
	config.CPUMoE = l.CPUMoE
	config.GPUSplitMode = l.GPUSplitMode
	config.TensorSplit = l.TensorSplit
	e, err := l.loadLlama(config)
	if err == nil && !e.Info().OnGPU {
		cores.YieldTo(l.Threads)
	}
	return e, err
}

func (l *engineLoader) loadDraft(target engine.Info) (engine.Engine, error) {
	slots := int(target.Capacity.GetSlots())
	if l.simulated() {
		// A draft model's KV is never transferred, so the smallest size that sim allows is enough.
		return l.loadSim(l.DraftModel, sim.Config{Slots: slots, TokenBytes: 4})
	}
	config := l.llamaConfig(l.DraftModel, draftShare)
	config.Slots = slots
	config.KVType = "auto"
	return l.loadLlama(config)
}

// llamaConfig returns the settings that the model and the draft model share. The engine gets memoryShare of the worker's memory.
func (l *engineLoader) llamaConfig(model string, memoryShare float64) llamacpp.Config {
	return llamacpp.Config{
		Library:   l.LlamaLib,
		Model:     model,
		CacheDir:  l.app.cacheDir,
		Prefill:   l.Role == roles.Prefill,
		Slots:     l.Slots,
		Batch:     l.Batch,
		Threads:   l.Threads,
		KVType:    l.KVType,
		GPUs:      l.GPUs,
		Devices:   l.Devices,
		GPUShare:  l.GPUShare * memoryShare,
		HostShare: l.HostShare * memoryShare,
	}
}

func (l *engineLoader) loadLlama(config llamacpp.Config) (engine.Engine, error) {
	e, err := llamacpp.Open(l.ctx, config)
	if err != nil {
		return nil, err
	}
	l.loaded = append(l.loaded, e)
	return e, nil
}

func (l *engineLoader) loadSim(profile string, config sim.Config) (_ engine.Engine, err error) {
	config.Profile, err = sim.LoadProfile(profile)
	if err != nil {
		return nil, err
	}
	config.Speed = l.SimSpeed
	e, err := sim.Open(config)
	if err != nil {
		return nil, fmt.Errorf("simulate %s: %w", profile, err)
	}
	return e, nil
}
