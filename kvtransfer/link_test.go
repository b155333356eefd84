package kvtransfer

import (
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/baton/baton/services/testkit"
)

func TestTransfersShareALink(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		link, began := NewLink(1000), time.Now()
		var all sync.WaitGroup
		for range 4 {
			all.Go(func() { testkit.Check(t, link.wait(t.Context(), 500)) })
		}
		all.Wait()
		if time.Since(began) != 2*time.Second {
			t.Errorf("2,000 bytes took %s", time.Since(began))
		}
	})
}

func TestRatesTellBitsFromBytes(t *testing.T) {
	var r Rate
	for text, want := range map[string]string{
		"25Gbit": "25Gbit", "1 GB/s": "8Gbit", "100Mbps": "100Mbit", "0.5Gb/s": "500Mbit", "None": "none",
	} {
		testkit.Check(t, r.UnmarshalText([]byte(text)))
		if r.String() != want {
			t.Errorf("%s reads as %s", text, r)
		}
	}
	for _, text := range []string{"", "25", "25G", "25gb", "1,5Gbit", "0Gbit"} {
		testkit.WantError(t, r.UnmarshalText([]byte(text)), "such as 25Gbit")
	}
}
