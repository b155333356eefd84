package main

import (
	"context"
	"os"

	"github.com/shirou/gopsutil/v4/process"
)

// weightsTrial shows that two workers on one device hold the weights once. It counts a page that processes
// share only once in all, so it is also right for a mapped model file. It sees a GPU's memory only on a software device.
func weightsTrial(ctx context.Context, e *env) error {
	path, err := e.baton.Output(ctx, "model", "pull", e.model)
	if err != nil {
		return err
	}
	file, err := os.Stat(path)
	if err != nil {
		return err
	}
	weights := float64(file.Size()) / (1 << 20)
	r := newReport("weights: the workers' memory in MiB, with small contexts, for %s of %.0f MiB", e.model, weights)
	var colocated float64
	for i, arm := range []struct {
		name  string
		flags []string
	}{
		{"One worker", []string{"--prefill", "0"}},
		{"Two in one process", nil},
		{"Two processes", []string{"--prefill-cores", "0", "--decode-cores", "1"}},
	} {
		flags := e.realFlags(append(arm.flags,
			"--prefill-context", "512", "--decode-context", "512", "--prefill-batch", "64", "--decode-batch", "64", "--kv-store", "32MiB")...)
		mebibytes, placements, err := workersMemory(ctx, e, flags)
		if err != nil {
			return err
		}
		if i == 0 {
			colocated = mebibytes
		}
		r.row(arm.name, "%.0f, which is one worker's and %.2f of the weights (%s)", mebibytes, (mebibytes-colocated)/weights, placements)
		e.figures.add(arm.name+" (MiB)", mebibytes, 0)
	}
	return r.print()
}

// workersMemory returns the proportional set size of a fleet's workers after one request, and where they ran.
func workersMemory(ctx context.Context, e *env, flags []string) (mebibytes float64, placements string, _ error) {
	f, err := startFleet(ctx, e.baton, flags)
	if err != nil {
		return 0, "", err
	}
	defer f.stop()
	if _, err := f.generateAlone(ctx, wordTokens(seeded(0, 0), 16), 2); err != nil {
		return 0, "", err
	}
	for _, pid := range f.workerPIDs() {
		size, err := proportionalMiB(ctx, &process.Process{Pid: pid})
		if err != nil {
			return 0, "", err
		}
		mebibytes += size
	}
	return mebibytes, f.placements(), nil
}
