package sim

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers/engine"
)

func write(t *testing.T, dir, name, content string) string {
	t.Helper()
	path := filepath.Join(dir, name)
	testkit.Check(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

// variant returns the instant profile with the given YAML keys overridden.
func variant(t *testing.T, keys string) Profile {
	t.Helper()
	return testkit.Must(LoadProfile(write(t, t.TempDir(), "variant.yaml", "version: 1\nbase: instant\n"+keys)))
}

var instant = testkit.Must(LoadProfile("instant"))

func open(c Config) *Engine {
	if c.Profile.Name == "" {
		c.Profile = instant
	}
	return testkit.Must(Open(c))
}

// compute appends tokens to a slot, and returns a copy of the last token's logits.
func compute(e *Engine, slot int, tokens ...int32) []float32 {
	span := engine.Span{Slot: slot, Start: len(e.slots[slot].tokens), Tokens: tokens, Logits: true}
	return slices.Clone(testkit.Must(e.Compute(context.Background(), []engine.Span{span}))[0])
}

func likeliest(logits []float32) int32 { return int32(slices.Index(logits, slices.Max(logits))) }

// greedy appends the prompt to a slot, and returns the count tokens that greedy decoding then generates.
func greedy(e *Engine, slot int, prompt []int32, count int) (output []int32) {
	for next := prompt; len(output) < count; next = output[len(output)-1:] {
		output = append(output, likeliest(compute(e, slot, next...)))
	}
	return output
}
