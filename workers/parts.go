package workers

import (
	"cmp"
	"context"

	"github.com/shirou/gopsutil/v4/mem"

	"github.com/KimMachineGun/automemlimit/memlimit"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/internal/draft"
	"github.com/baton/baton/workers/internal/line"
)

// Cache sizes a worker's block store.
type Cache struct {
	// Bytes of 0 goes by the engine's KV space and by HostShare of the host's free memory.
	Bytes     int64
	HostShare float64
	// RetainShare is how much of it one tenant can have kept for longer.
	RetainShare float64
	// DiskBytes above 0 adds a disk tier under DiskDir.
	DiskBytes int64
	DiskDir   string
}

const (
	leastDefaultStore = 512 << 20
	hostPartForStore  = 0.125
)

func (c Cache) size(info engine.Info) int64 {
	if c.Bytes > 0 {
		return c.Bytes
	}
	var free uint64
	if host, err := mem.VirtualMemory(); err == nil && !info.Simulated {
		free = host.Available
	}
	if limit, err := memlimit.FromCgroup(); err == nil {
		free = min(free, limit)
	}
	space := int64(info.Capacity.GetKvTokens()) / kvtransfer.BlockTokens * int64(info.BlockBytes)
	return max(leastDefaultStore, min(space, int64(float64(free)*c.HostShare*hostPartForStore)))
}

func tokenBytes(info engine.Info) int32 {
	return cmp.Or(info.Capacity.GetKvTokenBytes(), int32(max(1, info.BlockBytes/kvtransfer.BlockTokens)))
}

// newLink allows for a simulation that moves fewer bytes than it stands for.
func (c Config) newLink(info engine.Info) *kvtransfer.Link {
	return kvtransfer.NewLink(c.Link * kvtransfer.Rate(info.BlockBytes) / kvtransfer.BlockTokens / kvtransfer.Rate(tokenBytes(info)))
}

// parts is what a worker of either role works with.
type parts struct {
	line.Kit
	driver
	disk  *kvtransfer.DiskTier // nil without one
	draft *draft.Model         // nil without one
	// speculation is empty if the worker does not guess ahead.
	speculation string
	// devices counts the GPUs that the engine is known to use.
	devices       int
	speed         speedometer
	latest        *account
	beginDraining context.CancelCauseFunc
}
