package testkit

import (
	"flag"
	"testing"

	"pgregory.net/rapid"
)

// Property runs a property test on 1,000 cases from a fixed seed, so that runs repeat. The flag -rapid.seed chooses another seed.
func Property(t *testing.T, holds func(*rapid.T)) {
	t.Helper()
	if flag.Lookup("rapid.seed").Value.String() == "0" {
		Check(t, flag.Set("rapid.seed", "1"))
		Check(t, flag.Set("rapid.checks", "1000"))
	}
	Check(t, flag.Set("rapid.nofailfile", "true"))
	rapid.Check(t, holds)
}
