// Package testkit gives tests the real llama.cpp, the default model, and tiny
// seeded models. What cannot be had fails the test.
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

// Patience is how long a test waits for what should happen at once. It is no speed target.
const Patience = 3 * time.Minute

// Must returns value, and panics on a failure of a test's set-up.
func Must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// CacheDir is the user's own cache, so that the engine and the model are fetched once.
func CacheDir() string { return Must(cache.Dir(os.Getenv("BATON_CACHE_DIR"))) }

// library installs through `baton engine install`, which checks each candidate in a process of its own.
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

// InstallEngine is for TestMain. A build from source takes minutes, which must not count against any test's patience.
// A failure is left to the tests that need the engine.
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

// Prompt returns seeded tokens that every tiny model reads.
func Prompt(seed, length int) []int32 {
	random := rand.New(rand.NewPCG(uint64(seed), 0))
	tokens := make([]int32, length)
	for i := range tokens {
		tokens[i] = random.Int32N(byteTokens)
	}
	return tokens
}

// Eventually waits until holds is true.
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

// Receive waits for a value, or for the channel to close.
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
