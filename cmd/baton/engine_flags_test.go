package main

import (
	"regexp"
	"slices"
	"testing"

	"github.com/baton/baton/benchmarks/plan"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers/engine/sim"
)

func TestSimRunsEveryModelOfTheCatalogue(t *testing.T) {
	entries := regexp.MustCompile(`(?m)^  (\S+): \{parameters`).FindAllStringSubmatch(plan.Catalogue, -1)
	if len(entries) < 10 {
		t.Fatalf("found only %q", entries)
	}
	for _, entry := range entries {
		flags := testkit.Must(parse("up", "--engine=sim", "--model="+entry[1])).Up.engineFlags
		profile, err := flags.simProfile(t.Context(), app{})
		testkit.Check(t, err)
		_, err = sim.Open(sim.Config{Profile: profile})
		testkit.Check(t, err)
		if profile.Model != entry[1] || !slices.Contains(flags.joinArgs(), "--model="+entry[1]) {
			t.Errorf("for %s, sim runs %s, and a worker joins with %q", entry[1], profile.Model, flags.joinArgs())
		}
	}
}
