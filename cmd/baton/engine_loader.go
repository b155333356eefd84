package main

import (
	"cmp"
	"context"
	"fmt"

	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/host/cores"
	"github.com/baton/baton/services/policy/route"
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
	ctx context.Context
	app app
	// closers free what has been loaded.
	closers []func()
}

func (l *engineLoader) close() {
	for _, closeEngine := range l.closers {
		closeEngine()
	}
}

func (l *engineLoader) load() (engine.Engine, error) {
	if err := l.prepare(); err != nil {
		return nil, err
	}
	if l.simulated() {
		profile, err := l.simProfile(l.ctx, l.app)
		if err != nil {
			return nil, err
		}
		return l.loadSim(sim.Config{
			Profile:    profile,
			Prefill:    l.Role == roles.Prefill,
			Context:    l.Context,
			Slots:      l.Slots,
			Batch:      l.Batch,
			KVType:     l.KVType,
			TokenBytes: l.SimTokenBytes,
		})
	}
	e, err := l.loadLlama(l.modelConfig())
	if err == nil && !e.Info().OnGPU {
		cores.YieldTo(l.Threads)
	}
	return e, err
}

// loadPair is load for a decode worker and the prefill worker that shares its weights.
func (l *engineLoader) loadPair(prefill *workerCommand) (engine.Pauser, engine.Engine, error) {
	if err := l.prepare(); err != nil {
		return nil, nil, err
	}
	prefillLoader := &engineLoader{workerCommand: prefill, app: l.app}
	decode := l.modelConfig()
	// Both contexts are sized within the decode engine's share of the host's memory.
	decode.HostShare = min(1, decode.HostShare+prefill.HostShare)
	pair, err := llamacpp.OpenPair(l.ctx, prefillLoader.modelConfig(), decode)
	if err != nil {
		return nil, nil, err
	}
	l.closers = append(l.closers, pair.Close)
	if !pair.Decode().Info().OnGPU {
		cores.YieldTo(max(l.Threads, prefill.Threads))
	}
	return pair.Prefill(), pair.Decode(), nil
}

// prepare fetches the model unless `up` has, and moves the process to its cores.
func (l *engineLoader) prepare() error {
	if !l.Supervised {
		if err := l.fetchModel(l.ctx, l.app); err != nil {
			return err
		}
	}
	l.Threads = cmp.Or(l.Threads, len(cores.Physical(l.Cores)))
	if len(l.Cores) == 0 {
		return nil
	}
	return cores.Pin(l.Cores)
}

func (l *engineLoader) modelConfig() llamacpp.Config {
	memoryShare := 1.0
	if l.DraftModel != "" {
		memoryShare -= draftShare
	}
	config := l.llamaConfig(l.Model, memoryShare)
	config.Elastic = l.Roles == route.Elastic
	config.Context = l.Context
	config.GPULayers = l.GPULayers
	config.CPUMoE = l.CPUMoE
	config.GPUSplitMode = l.GPUSplitMode
	config.TensorSplit = l.TensorSplit
	return config
}

func (l *engineLoader) loadDraft(target engine.Info) (engine.Engine, error) {
	slots := int(target.Capacity.GetSlots())
	if l.simulated() {
		profile, err := sim.LoadProfile(l.DraftModel)
		if err != nil {
			return nil, err
		}
		// A draft model's KV is never transferred, so the smallest size that sim allows is enough.
		return l.loadSim(sim.Config{Profile: profile, Slots: slots, TokenBytes: 4})
	}
	config := l.llamaConfig(l.DraftModel, draftShare)
	config.Slots = slots
	config.Speculate = false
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
		Speculate: l.Speculate != "off",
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
	l.closers = append(l.closers, e.Close)
	return e, nil
}

func (l *engineLoader) loadSim(config sim.Config) (engine.Engine, error) {
	config.Speed = l.SimSpeed
	e, err := sim.Open(config)
	if err != nil {
		return nil, fmt.Errorf("simulate %s: %w", config.Profile.Name, err)
	}
	return e, nil
}
