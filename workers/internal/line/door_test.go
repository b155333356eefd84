package line

import (
	"testing"

	"github.com/baton/baton/services/policy/sched"
)

func TestBegunRequestsPassAFullQueueButNotWithoutBound(t *testing.T) {
	const full = sched.MaxWaiting
	for _, c := range []struct {
		members, waiting int
		begun, admitted  bool
	}{
		{full, full - 1, false, true},
		{full, full, false, false},
		{maxMembers - 1, full, true, true},
		{maxMembers, 0, true, false},
	} {
		if err := CheckRoom(c.members, c.waiting, c.begun); (err == nil) != c.admitted {
			t.Errorf("%+v: %v", c, err)
		}
	}
}
