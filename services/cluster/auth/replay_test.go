package auth

import (
	"testing"

	"github.com/baton/baton/services/testkit"
)

func TestEachMessageOpensOnceInAnyCloseOrder(t *testing.T) {
	member := testkit.Must(Open(Config{Secret: NewSecret()}))
	var sealed [][]byte
	for range 3 * reorderWindow {
		sealed = append(sealed, member.Seal("subject", []byte("a")))
	}
	var seen ReplayFilter
	for i := range sealed {
		// Each pair arrives swapped.
		testkit.Must(member.Unseal("subject", sealed[i^1], &seen))
	}
	for _, message := range sealed {
		_, err := member.Unseal("subject", message, &seen)
		testkit.WantError(t, err, "replay")
	}
}

func TestTheFilterIsBoundedAndKeepsLiveSenders(t *testing.T) {
	var seen ReplayFilter
	live := senderID{15: 1}
	for i := range uint64(5 * generationSenders) {
		if !seen.add(senderID{byte(i), byte(i >> 8)}, 0) || !seen.add(live, i+1) {
			t.Fatalf("message %d was refused", i)
		}
	}
	if seen.add(live, 1) || len(seen.current)+len(seen.previous) > 2*generationSenders {
		t.Errorf("a live sender was forgotten, or %d senders are kept", len(seen.current)+len(seen.previous))
	}
}
