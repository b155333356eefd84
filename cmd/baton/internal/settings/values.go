package settings

import (
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/host/cores"
	"github.com/baton/baton/services/policy/sched"
)

// Bytes is a size such as "256MiB".
type Bytes int64

// UnmarshalText implements encoding.TextUnmarshaler.
func (b *Bytes) UnmarshalText(text []byte) error {
	const least = 1 << 20
	size, err := humanize.ParseBytes(string(text))
	// The parser would read the decimal comma of "1,5GiB" as 15.
	if err != nil || size < least || size > math.MaxInt64/2 || strings.Contains(string(text), ",") {
		return fmt.Errorf("%q is not a size of 1MiB or more, such as 256MiB or 1.5GiB", text)
	}
	*b = Bytes(size)
	return nil
}

// GPUs is a list of devices. Nil leaves the choice to Baton; "none" is the empty list.
type GPUs cores.List

// UnmarshalText implements encoding.TextUnmarshaler.
func (g *GPUs) UnmarshalText(text []byte) error {
	if strings.EqualFold(string(text), "none") {
		*g = GPUs{}
		return nil
	}
	return (*cores.List)(g).UnmarshalText(text)
}

func (g GPUs) String() string {
	if len(g) == 0 {
		return "none"
	}
	return cores.List(g).String()
}

// Chunk is the size of a prefill chunk on a decode worker: "auto", "off" or a number of tokens.
type Chunk int

// UnmarshalText implements encoding.TextUnmarshaler.
func (c *Chunk) UnmarshalText(text []byte) error {
	tokens, err := strconv.Atoi(string(text))
	switch {
	case strings.EqualFold(string(text), "auto"):
		*c = 0
	case strings.EqualFold(string(text), "off"):
		*c = sched.Unchunked
	case err != nil || tokens < 0 || tokens%kvtransfer.BlockTokens != 0:
		return fmt.Errorf("it must be a multiple of %d, auto or off, not %q", kvtransfer.BlockTokens, text)
	default:
		*c = Chunk(tokens)
	}
	return nil
}

func (c Chunk) String() string { return sched.ChunkName(int(c)) }
