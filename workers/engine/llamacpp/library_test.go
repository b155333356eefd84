package llamacpp

import (
	"os"
	"os/exec"
	"testing"

	"github.com/baton/baton/services/fixtures"
)

// With gccheckmark, the runtime ends the process if a collection misses a pointer that C has stored.
func TestTheCollectorMissesNoPointer(t *testing.T) {
	const checked = "gccheckmark=1"
	if os.Getenv("GODEBUG") != checked {
		child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), "GODEBUG="+checked, "GOGC=1")
		if output, err := child.CombinedOutput(); err != nil {
			t.Fatalf("%v\n%.1000s", err, output)
		}
		return
	}
	for range 300 {
		check(t, bind(fixtures.Library(t)))
	}
	c := Config{Model: fixtures.Tiny{Kind: fixtures.Experts}.Write(t)}
	from, to := open(t, c), open(t, c)
	for i := range 20 {
		fill(t, from, 0, from.Vocabulary().Tokenize("the collector runs all the while"))
		handOver(t, from, 0, to, 0, nil)
		wantClose(t, "under collection", step(t, to, 0, int32(i)), step(t, from, 0, int32(i)), 0)
		from.Clear(0)
		to.Clear(0)
	}
}
