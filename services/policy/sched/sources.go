package sched

import (
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/cost"
)

// DiskBeatsPrefill reports whether reading the positions from inMemory to onDisk is at least as fast as computing them,
// for a prompt that ends at end.
func DiskBeatsPrefill(c *batonv1.Costs, batch, inMemory, onDisk, end int) bool {
	saved := cost.PrefillTime(c, inMemory, end, batch) - cost.PrefillTime(c, onDisk, end, batch)
	return float64(onDisk-inMemory)*c.GetDiskToken()+c.GetCheckpointDisk() <= saved
}

// DiskBeatsLink reports whether a hand-off should read the blocks that this worker has on disk, rather than pull them.
func DiskBeatsLink(c *batonv1.Costs) bool { return c.GetDiskToken() <= c.GetLinkToken() }

// FetchTimeout returns how long a peer gets to send the positions from start to end, before they are computed instead.
func FetchTimeout(c *batonv1.Costs, batch, start, end int) time.Duration {
	const grace = 2 * time.Second
	return grace + cost.Duration(2*cost.PrefillTime(c, start, end, batch))
}
