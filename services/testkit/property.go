package testkit

import (
	"flag"
	"testing"

	"pgregory.net/rapid"
)

// Property checks a property on cases from a fixed seed, unless -rapid.seed names another.
func Property(t *testing.T, holds func(*rapid.T)) {
	t.Helper()
	if flag.Lookup("rapid.seed").Value.String() == "0" {
		Check(t, flag.Set("rapid.seed", "1"))
		Check(t, flag.Set("rapid.checks", "1000"))
	}
	Check(t, flag.Set("rapid.nofailfile", "true"))
	rapid.Check(t, holds)
}
