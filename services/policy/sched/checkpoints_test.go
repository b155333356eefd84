package sched

import (
	"slices"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/testkit"
)

func TestWhereAPromptTakesItsCheckpoints(t *testing.T) {
	const megabyte = 1 << 20
	for name, c := range map[string]struct {
		device      string
		budget      int64
		start, end  int
		marks, want []int
	}{
		"at each mark":                         {"cpu", 4000, 0, 900, []int{895, 500}, []int{500, 895}},
		"not soon after another":               {"cpu", 4000, 0, 900, []int{30, 500, 520, 900}, []int{500, 900}},
		"not soon after the one it began from": {"cpu", 4000, 500, 540, []int{500, 535}, nil},
		"at intervals, unless a mark is near":  {"cpu", 4000, 0, 4000, []int{2100}, []int{1024, 2100, 3072}},
		"at few intervals of a long prompt":    {"cpu", 40_000, 0, 30_000, nil, []int{4096, 8192, 12288, 16384, 20480, 24576}},
		"at fewer with a small budget":         {"cpu", 800, 0, 30_000, nil, []int{16384}},
		"nowhere without a budget":             {"cpu", 40, 0, 4000, []int{500}, nil},
		"not where computing is faster":        {"gpu", 4000, 0, 4000, []int{100, 3990}, []int{3990}},
	} {
		costs := proto.CloneOf(testkit.DeviceCosts[c.device])
		costs.CheckpointCopy = 0.02
		policy := Checkpoints{
			Costs: costs, BatchTokens: 512, Size: kvtransfer.CheckpointSize{Bytes: 50 * megabyte, GrowsFor: 64}, Budget: c.budget * megabyte,
		}
		var got []int
		for last, start := c.start, c.start; start < c.end; {
			next := policy.Next(last, start, c.end, c.marks)
			start = min(start+200, c.end)
			if next > 0 && next <= start {
				got = append(got, next)
				last, start = next, next
			}
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}
