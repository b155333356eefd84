package testkit

import (
	"flag"
	"strconv"
	"sync"
	"testing"

	"pgregory.net/rapid"
)

// Property runs a property test on 1,000 cases from a fixed seed, so that runs repeat. The flag -rapid.seed chooses another seed.
func Property(t *testing.T, holds func(*rapid.T)) {
	t.Helper()
	SlowProperty(t, 1000, holds)
}

var seedIsGiven = sync.OnceValue(func() bool { return flag.Lookup("rapid.seed").Value.String() != "0" })

// SlowProperty is Property with fewer cases, for one that runs a real engine.
func SlowProperty(t *testing.T, cases int, holds func(*rapid.T)) {
	t.Helper()
	if !seedIsGiven() {
		Check(t, flag.Set("rapid.seed", "1"))
		Check(t, flag.Set("rapid.checks", strconv.Itoa(cases)))
	}
	Check(t, flag.Set("rapid.nofailfile", "true"))
	rapid.Check(t, holds)
}
