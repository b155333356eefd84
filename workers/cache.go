package workers

import (
	"github.com/KimMachineGun/automemlimit/memlimit"
	"github.com/shirou/gopsutil/v4/mem"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/workers/engine"
)

// Cache sizes a worker's block store.
type Cache struct {
	// Bytes is the size of the memory tier. With 0, that follows from the engine's KV space and the host's free memory.
	Bytes int64
	// HostShare is the part of the host's free memory that belongs to this worker.
	HostShare float64
	// RetainShare is the part of the memory tier that one tenant can have retained by cache_control.
	RetainShare float64
	// DiskBytes, if above 0, adds a disk tier under DiskDir.
	DiskBytes int64
	DiskDir   string
}

const (
	leastDefaultStore = 512 << 20
	// storeShare is the most of a worker's host memory that its store takes by default.
	storeShare = 0.125
)

func (c Cache) memoryBytes(info engine.Info) int64 {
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
	kvSpace := int64(info.Capacity.GetKvTokens()) / kvtransfer.BlockTokens * int64(info.BlockBytes)
	// A chat leaves a checkpoint after its system prompt, its last message and its answer.
	const checkpointsPerSlot = 3
	slots := int(info.Capacity.GetSlots())
	kvSpace += int64(checkpointsPerSlot*slots) * info.CheckpointSize.At(int(info.Capacity.GetKvTokens())/max(1, slots))
	return max(leastDefaultStore, min(kvSpace, int64(float64(free)*c.HostShare*storeShare)))
}
