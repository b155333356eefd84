package llamacpp

import (
	"fmt"
	"os"
	"testing"

	"github.com/shirou/gopsutil/v4/process"
	"golang.org/x/sys/unix"

	"github.com/baton/baton/services/testkit"
)

// A limit on the address space makes llama.cpp's allocations fail, while the machine still reports free memory.
func TestAContextThatDoesNotFitIsRetriedSmaller(t *testing.T) {
	if !inOwnProcess(t) {
		return
	}
	// A cell takes 8 KiB, so the whole context would take 1 GiB.
	const context = 128 << 10
	model := testkit.Tiny{Context: context, HeadSize: 512, KVHeads: 2}.Write(t)
	open(t, Config{Model: model, Context: 64})
	used := testkit.Must((&process.Process{Pid: int32(os.Getpid())}).MemoryInfo()).VMS
	check(t, unix.Setrlimit(unix.RLIMIT_AS, &unix.Rlimit{Cur: used + 700<<20, Max: unix.RLIM_INFINITY}))

	_, err := tryOpen(t, Config{Model: model, Context: context})
	testkit.WantError(t, err, "cannot allocate a context", "lower")

	e := open(t, Config{Model: model})
	testkit.WantText(t, fmt.Sprint(e.Info().Warnings), "cannot allocate a context of 131072 tokens", "the worker runs with")
	if cells := e.Info().Capacity.GetKvTokens(); cells >= context || len(step(t, e, 0, 1)) != testkit.VocabularySize {
		t.Errorf("it has %d cells", cells)
	}
}
