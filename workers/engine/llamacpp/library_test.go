package llamacpp

import (
	"os"
	"os/exec"
	"slices"
	"testing"

	"github.com/baton/baton/services/testkit"
)

// inOwnProcess reports whether this process was started for this test alone. If not, it runs the test in such a process,
// with env added to its environment, and the caller should return.
func inOwnProcess(t *testing.T, env ...string) bool {
	if os.Getenv("OWN_PROCESS_OF") == t.Name() {
		return true
	}
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	child.Env = slices.Concat(os.Environ(), env, []string{"OWN_PROCESS_OF=" + t.Name()})
	if output, err := child.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%.1000s", err, output)
	}
	return false
}

// With gccheckmark, the runtime ends the process if a collection misses a pointer that C has stored.
func TestTheGarbageCollectorMissesNoPointer(t *testing.T) {
	if !inOwnProcess(t, "GODEBUG=gccheckmark=1", "GOGC=1") {
		return
	}
	for range 300 {
		check(t, bind(testkit.Library(t)))
	}
	c := Config{Model: testkit.Tiny{Kind: testkit.Experts}.Write(t)}
	from, to := open(t, c), open(t, c)
	for i := range 20 {
		prefill(t, from, 0, from.Vocabulary().Tokenize("the collector runs all the while"))
		handOff(t, from, 0, to, 0, nil)
		wantClose(t, "under collection", step(t, to, 0, int32(i)), step(t, from, 0, int32(i)), 0)
		from.Clear(0)
		to.Clear(0)
	}
}
