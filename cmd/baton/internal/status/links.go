package status

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/dustin/go-humanize"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/term/plaintext"
)

// Link describes the check of one link in a line.
func Link(c *batonv1.LinkCheck) string {
	verdict := "ok    "
	text := ""
	if c.RoundTripMs != nil {
		text += fmt.Sprintf("  round trip %.2f ms", c.GetRoundTripMs())
	}
	if c.BytesPerSecond != nil {
		text += ", " + humanize.IBytes(uint64(c.GetBytesPerSecond())) + "/s"
	}
	switch {
	case c.GetError() != "":
		verdict = "FAILED"
		text += "  " + c.GetError()
	case c.GetSkipped() != "":
		verdict = "skip  "
		text = "  " + c.GetSkipped()
	case slices.Contains(c.GetHandOff().GetUnknown(), "kv_bytes"):
		text += ", handed over by a ticket"
	case c.GetHandOff() != nil:
		text += ", handed over " + humanize.IBytes(uint64(c.GetHandOff().GetKvBytes()))
	}
	return plaintext.Printable(fmt.Sprintf("%s %s → %s at %s%s\n", verdict, cmp.Or(c.GetFrom(), "gateway"), c.GetTo(), c.GetAddress(), text))
}
