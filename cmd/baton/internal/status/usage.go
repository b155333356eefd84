package status

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/dustin/go-humanize"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// shownKeys keeps the table within a screen.
const shownKeys = 10

// Usage returns a table of the keys that have used the most, and a blank line. It is empty if no key has been used.
func Usage(report *batonv1.UsageReport) string {
	keys := slices.DeleteFunc(slices.Clone(report.GetKeys()), func(k *batonv1.KeyUsage) bool {
		return k.GetRequests()+k.GetLimitedRequests() == 0
	})
	if len(keys) == 0 {
		return ""
	}
	slices.SortStableFunc(keys, func(a, b *batonv1.KeyUsage) int {
		return cmp.Or(cmp.Compare(b.GetDeviceSeconds(), a.GetDeviceSeconds()), cmp.Compare(b.GetGeneratedTokens(), a.GetGeneratedTokens()))
	})
	// Device time and energy are 0 where no worker measures them.
	measured := func(value float64, unit string) string {
		if value == 0 {
			return "-"
		}
		return fmt.Sprintf("%.1f %s", value, unit)
	}
	t := newTable()
	t.row("KEY", "REQUESTS", "LIMITED", "PROMPT", "CACHED", "GENERATED", "DEVICE TIME", "ENERGY")
	for _, k := range keys[:min(shownKeys, len(keys))] {
		t.row(k.GetKey(), humanize.Commaf(k.GetRequests()), humanize.Commaf(k.GetLimitedRequests()),
			humanize.Commaf(k.GetPromptTokens()), humanize.Commaf(k.GetCachedTokens()), humanize.Commaf(k.GetGeneratedTokens()),
			measured(k.GetDeviceSeconds(), "s"), measured(k.GetEnergyJoules(), "J"))
	}
	if len(keys) > shownKeys {
		t.row(fmt.Sprintf("%d more keys are in --json.", len(keys)-shownKeys))
	}
	t.row()
	return t.String()
}
