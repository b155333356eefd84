package main

import (
	"context"

	"github.com/shirou/gopsutil/v4/process"
)

func proportionalMiB(ctx context.Context, p *process.Process) (float64, error) {
	totals, err := p.MemoryMapsWithContext(ctx, true)
	if err != nil {
		return 0, err
	}
	return float64((*totals)[0].Pss) / (1 << 10), nil
}
