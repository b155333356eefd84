package kvtransfer

import (
	"context"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"time"
)

// Rate is a speed in bytes per second. Zero means no limit.
type Rate float64

var ratePattern = regexp.MustCompile(`^(\d+(?:\.\d+)?) ?([kKMGT])(bit|bit/s|b/s|bps|B/s)$`)

// UnmarshalText reads "25Gbit", "3GB/s" or "none".
func (r *Rate) UnmarshalText(text []byte) error {
	*r = 0
	if strings.EqualFold(string(text), "none") {
		return nil
	}
	normalized := strings.Replace(strings.TrimSpace(string(text)), "gbit", "Gbit", 1)
	if match := ratePattern.FindStringSubmatch(normalized); match != nil {
		exponent := 3 + 3*strings.Index("KMGT", strings.ToUpper(match[2]))
		// The pattern allows only what parses.
		number, _ := strconv.ParseFloat(match[1]+"e"+strconv.Itoa(exponent), 64)
		*r = Rate(number)
		if match[3] != "B/s" {
			*r /= 8
		}
	}
	if !(*r >= 1e3 && *r <= 1e15) {
		return fmt.Errorf("%q is not a speed such as 25Gbit or 3GB/s, or none", text)
	}
	return nil
}

func (r Rate) String() string {
	switch bits := float64(r) * 8; {
	case r == 0:
		return "none"
	case bits < 1e9:
		return strconv.FormatFloat(bits/1e6, 'f', -1, 32) + "Mbit"
	default:
		return strconv.FormatFloat(bits/1e9, 'f', -1, 32) + "Gbit"
	}
}

// MarshalText implements encoding.TextMarshaler.
func (r Rate) MarshalText() ([]byte, error) { return []byte(r.String()), nil }

// Link limits the combined rate of a worker's transfers in one direction, to emulate a slower network. A nil Link sets no limit.
type Link struct {
	rate Rate

	mu sync.Mutex
	// free is when the bytes that have been accepted so far will have passed.
	free time.Time
}

// NewLink returns nil for no limit.
func NewLink(rate Rate) *Link {
	if rate == 0 {
		return nil
	}
	return &Link{rate: rate}
}

// wait returns when so many bytes would have passed the link. The sender and the receiver both call it
// right after a block's header, so their waits overlap and do not add up.
func (l *Link) wait(ctx context.Context, bytes int64) error {
	if l == nil {
		return nil
	}
	// A timer can fire this late. A shorter pause is therefore not taken for idle time, or the link would fall below its rate.
	const slack = 2 * time.Millisecond
	l.mu.Lock()
	if now := time.Now(); now.Sub(l.free) > slack {
		l.free = now
	}
	l.free = l.free.Add(time.Duration(float64(bytes) / float64(l.rate) * float64(time.Second)))
	passed := time.After(time.Until(l.free))
	l.mu.Unlock()
	select {
	case <-passed:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
