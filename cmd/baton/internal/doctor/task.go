package doctor

import (
	"context"
	"encoding/gob"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"

	"github.com/baton/baton/services/host/cache"
	"github.com/baton/baton/services/host/cores"
	"github.com/baton/baton/workers/checkup"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/engine/llamacpp"
)

type step string

const (
	// prefillStep writes the device's KV to the task's folder, and receiveStep imports each sender's KV from there.
	prefillStep step = "prefill"
	receiveStep step = "receive"
	timeStep    step = "time"
)

var timedStreams = []int{1, 8, 64}

// Task is one step on one device, for a process that sees only that device.
type Task struct {
	Step                     step
	Name                     string
	Library, Model, CacheDir string
	Folder                   string
	GPUs                     []int
	Devices                  []string
	Senders                  []string
}

// Result is what a Task found.
type Result struct {
	Placement            string
	OnGPU, RandomWeights bool
	Warnings             []string
	// Deviations has the deviation of the logits for each sender.
	Deviations                    []float64
	PredictedBytes, MeasuredBytes float64
	Times                         []checkup.Times
}

// Run does the task. It calls llama.cpp, which may crash the process.
func (t Task) Run(ctx context.Context) (r Result, err error) {
	threads := len(cores.Physical(nil))
	streams := 1
	if t.Step == timeStep {
		streams = slices.Max(timedStreams)
	}
	e, err := llamacpp.Open(ctx, llamacpp.Config{
		Library: t.Library, Model: t.Model, CacheDir: t.CacheDir, GPUs: t.GPUs, Devices: t.Devices,
		Slots: streams, Context: streams * checkup.StreamTokens, Threads: threads,
	})
	if err != nil {
		return r, err
	}
	defer e.Close()
	info := e.Info()
	r = Result{Placement: info.Placement, OnGPU: info.OnGPU, RandomWeights: info.RandomWeights, Warnings: info.Warnings}
	if !info.OnGPU {
		// A worker does the same, so this makes the times representative.
		cores.YieldTo(threads)
	}

	switch t.Step {
	case prefillStep:
		err = t.prefill(ctx, e)
	case receiveStep:
		r.Deviations, err = t.receive(ctx, e)
	default:
		r.Times, err = t.time(ctx, e)
		r.PredictedBytes, r.MeasuredBytes = e.Memory()
	}
	return r, err
}

func (t Task) prefill(ctx context.Context, e engine.Engine) error {
	prefilled, err := checkup.Prefill(ctx, e)
	if err != nil {
		return err
	}
	return cache.Write(filepath.Join(t.Folder, t.Name), func(w io.Writer) error { return gob.NewEncoder(w).Encode(prefilled) })
}

func (t Task) read(sender string) (prefilled checkup.Prefilled, err error) {
	file, err := os.Open(filepath.Join(t.Folder, sender))
	if err != nil {
		return prefilled, err
	}
	defer func() { _ = file.Close() }()
	err = gob.NewDecoder(file).Decode(&prefilled)
	return prefilled, err
}

func (t Task) receive(ctx context.Context, e engine.Engine) ([]float64, error) {
	receiver, err := checkup.NewReceiver(ctx, e)
	if err != nil {
		return nil, err
	}
	deviations := make([]float64, len(t.Senders))
	for i, sender := range t.Senders {
		prefilled, err := t.read(sender)
		if err == nil {
			deviations[i], err = receiver.Deviation(ctx, prefilled)
		}
		if err != nil {
			return nil, fmt.Errorf("from %s: %w", sender, err)
		}
	}
	return deviations, nil
}

func (t Task) time(ctx context.Context, e engine.Engine) (all []checkup.Times, err error) {
	prefilled, err := t.read(t.Name)
	if err != nil {
		return nil, err
	}
	for _, streams := range timedStreams {
		times, err := checkup.Time(ctx, e, prefilled, streams)
		if err != nil {
			return nil, fmt.Errorf("with %d streams: %w", streams, err)
		}
		all = append(all, times)
	}
	return all, nil
}
