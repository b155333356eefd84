// Package testkit holds what the tests of several packages share:
//   - assertions and waits (Check, Must, WantError, Eventually, Receive, Property);
//   - the real llama.cpp and the default model (Library, DefaultModel);
//   - tiny seeded models in GGUF and in safetensors (Tiny, Checkpoint);
//   - fakes of the outside world (Link, Mirror, NVML, Certificates).
//
// If a test needs something that cannot be fetched or built, the test fails and is never skipped.
package testkit

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/baton/baton/services/host/cache"
	"github.com/baton/baton/services/models"
	"github.com/baton/baton/services/models/llamalib"
	"github.com/baton/baton/services/term/progress"
)

// Patience is how long a test waits for something that should happen at once. It only ends a hang, and is not a speed target.
const Patience = 3 * time.Minute

// Must returns value, or panics if err is set. It is for a test's set-up.
func Must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// CacheDir returns the user's real cache folder, so that the engine and the model are fetched only once.
func CacheDir() string { return Must(cache.Dir(os.Getenv("BATON_CACHE_DIR"))) }

// library installs llama.cpp through `baton engine install`, which loads each candidate in a separate process to check it.
var library = sync.OnceValues(func() (string, error) {
	if own := os.Getenv("BATON_LLAMA_LIB"); own != "" {
		return llamalib.Locate(own)
	}
	if installed, ok := llamalib.Installed(CacheDir()); ok {
		return installed.Dir, nil
	}
	install := exec.CommandContext(context.Background(), "go", "run", "github.com/baton/baton/cmd/baton", "engine", "install")
	install.Stderr = os.Stderr
	dir, err := install.Output()
	return strings.TrimSpace(string(dir)), err
})

// InstallEngine installs llama.cpp from TestMain, because a build from source takes minutes that must not count against
// any test's Patience. If it fails, only the tests that call Library report the error.
func InstallEngine() { _, _ = library() }

// Library returns the folder of llama.cpp, installing it if need be.
func Library(t testing.TB) string {
	t.Helper()
	dir, err := library()
	if err != nil {
		t.Fatalf("the tests need llama.cpp: %v", err)
	}
	return dir
}

// DefaultModel returns the default model's GGUF file in a quantization, fetching it if need be.
func DefaultModel(t testing.TB, quant string) string {
	t.Helper()
	model, err := models.Resolve(t.Context(), models.Default+":"+quant, CacheDir(), progress.To(os.Stderr))
	if err != nil {
		t.Fatalf("the tests need the default model: %v", err)
	}
	return model.Path
}

// Prompt returns seeded random token ids that are valid in every tiny model.
func Prompt(seed, length int) []int32 {
	random := rand.New(rand.NewPCG(uint64(seed), 0))
	tokens := make([]int32, length)
	for i := range tokens {
		tokens[i] = random.Int32N(byteTokens)
	}
	return tokens
}

// Eventually polls until holds returns true, and fails the test after Patience.
func Eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	poll := time.NewTicker(2 * time.Millisecond)
	defer poll.Stop()
	for deadline := time.Now().Add(Patience); !holds(); <-poll.C {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// Receive waits for a value or for the channel to close, and fails the test after Patience.
func Receive[T any](t testing.TB, what string, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(Patience):
		t.Fatalf("gave up waiting for %s", what)
	}
	return value
}

// WantError requires an error that mentions every part.
func WantError(t testing.TB, err error, parts ...string) {
	t.Helper()
	if err == nil {
		t.Fatalf("no error; want one that mentions %q", parts)
	}
	WantText(t, fmt.Sprint(err), parts...)
}

// WantText requires that text mentions every part.
func WantText(t testing.TB, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from: %s", part, text)
		}
	}
}

// Check ends the test on an error.
func Check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
