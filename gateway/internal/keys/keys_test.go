package keys

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/baton/baton/services/testkit"
)

func TestAReloadKeepsWhatAKeyHasUsedAndRevokesTheRest(t *testing.T) {
	stays := Key{Secret: "stays", Limits: Limits{RequestsPerMinute: 1}}
	ring := NewRing([]Key{stays, {Secret: "goes"}}, Limits{})
	goes := ring.Find("Bearer goes")
	testkit.Must(ring.Find("Bearer stays").Enter())
	stays.Weight = 2
	if added, revoked := ring.Replace([]Key{{Secret: "new"}, stays}); added != 1 || revoked != 1 {
		t.Errorf("%d keys were added and %d revoked", added, revoked)
	}
	after := ring.Find("Bearer stays")
	_, err := after.Enter()
	testkit.WantError(t, err, "1 requests a minute")
	if ring.Find("Bearer goes") != nil || !errors.Is(context.Cause(goes.Valid), ErrRevoked) || after.Valid.Err() != nil {
		t.Error("the wrong key was revoked")
	}
	if after.Share.GetWeight() != 2 {
		t.Errorf("the share is %v", after.Share)
	}
}

func TestATenantHasTheLargestWeightOfItsKeys(t *testing.T) {
	ring := NewRing([]Key{{Secret: "a", Tenant: "t"}, {Secret: "b", Tenant: "t", Weight: 0.5}, {Secret: "c"}}, Limits{})
	a, b, c := ring.Find("Bearer a").Share, ring.Find("Bearer b").Share, ring.Find("Bearer c").Share
	if a.GetId() != b.GetId() || a.GetWeight() != 0.5 || c.GetId() == a.GetId() || c.GetWeight() != 1 {
		t.Errorf("the shares are %v, %v and %v", a, b, c)
	}
}

func TestNamesAreBoundedAndHoldNoSecret(t *testing.T) {
	keys := []Key{
		{Secret: "sk-secret-1"}, {Secret: "sk-secret-2", Name: "Ann's sk-secret-2"}, {Secret: "a", Name: strings.Repeat("\xffa", 99)},
	}
	for i := range 3 * maxNames {
		keys = append(keys, Key{Secret: fmt.Sprint("sk-secret-of-", i), Name: fmt.Sprint("team ", i)})
	}
	ring := NewRing(keys, Limits{})
	ring.Find(fmt.Sprint("Bearer sk-secret-of-", 2*maxNames)).Usage.Add(Amounts{Requests: 1})
	usage := ring.Usage()
	for _, key := range usage {
		if strings.Contains(key.GetKey(), "secret") || len(key.GetKey()) > 64 || (key.GetRequests() == 1) != (key.GetKey() == otherNames) {
			t.Errorf("the usage has %v", key)
		}
	}
	ring.Replace([]Key{{Secret: "b", Name: "later"}})
	if len(usage) != maxNames+1 || ring.Find("Bearer b").Usage.Snapshot().GetKey() != "later" {
		t.Errorf("there were %d names, or revoked ones keep a new one out", len(usage))
	}
}

func TestChoicesTakeTurnsWithinAKeysConcurrency(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		account := NewRing(nil, Limits{Concurrency: 4}).Find("")
		many := testkit.Must(account.AwaitTurn(t.Context()))
		wantRunning := func(unfinished, want int) {
			t.Helper()
			if got := many.Adjust(unfinished); got != want {
				t.Errorf("of %d choices %d may run, want %d", unfinished, got, want)
			}
		}
		wantRunning(128, 4)
		second := make(chan *Turn)
		go func() { second <- testkit.Must(account.AwaitTurn(t.Context())) }()
		synctest.Wait()
		wantRunning(128, 3)
		(<-second).End()
		wantRunning(128, 4)
		wantRunning(2, 2)
		wantRunning(9, 4)

		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		_, err := account.AwaitTurn(ctx)
		many.End()
		if !errors.Is(err, context.Canceled) || account.turns.taken+len(account.turns.waiting) != 0 {
			t.Errorf("a cancelled wait gave %v, and %d places are taken", err, account.turns.taken)
		}
	})
}
