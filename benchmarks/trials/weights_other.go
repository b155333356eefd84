//go:build !linux

package main

import (
	"context"
	"errors"

	"github.com/shirou/gopsutil/v4/process"
)

func proportionalMiB(context.Context, *process.Process) (float64, error) {
	return 0, errors.New("only Linux tells a process's share of the pages that it maps")
}
