package e2e

import (
	"fmt"
	"os"
	"strconv"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/baton/baton/services/host/cores"
	"github.com/baton/baton/services/testkit"
)

func TestWorkersKeepToCoresOfTheirOwnOrSayOtherwise(t *testing.T) {
	b, s := up(t, "--model", testkit.Tiny{}.Write(t), "--prefill=0", "--decode=2", "--decode-gpus=none")
	s.wantRoute("local")
	var used [2]unix.CPUSet
	for i, w := range s.workers() {
		for _, thread := range testkit.Must(os.ReadDir(fmt.Sprintf("/proc/%d/task", w.PID))) {
			var set unix.CPUSet
			_ = unix.SchedGetaffinity(testkit.Must(strconv.Atoi(thread.Name())), &set)
			for word := range set {
				used[i][word] |= set[word]
			}
		}
	}
	if len(cores.Physical(nil)) == 1 {
		testkit.WantText(t, b.all.String(), "slow each other")
		return
	}
	for word := range used[0] {
		if used[0][word]&used[1][word] != 0 || used[0].Count() == 0 {
			t.Errorf("the workers' threads may run on %b and %b", used[0][word], used[1][word])
		}
	}
}
