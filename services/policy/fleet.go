package policy

import (
	"fmt"
	"strconv"
	"strings"
)

// Fleet counts workers by role. Without prefill workers it is colocated.
type Fleet struct{ Prefill, Decode int }

// MaxFleet bounds the workers of each role.
const MaxFleet = 1024

func (f Fleet) String() string { return fmt.Sprintf("%d:%d", f.Prefill, f.Decode) }

// MarshalText implements encoding.TextMarshaler.
func (f Fleet) MarshalText() ([]byte, error) { return []byte(f.String()), nil }

// UnmarshalText reads the form "2:1", which is two prefill workers and one decode worker.
func (f *Fleet) UnmarshalText(text []byte) (err error) {
	prefill, decode, _ := strings.Cut(strings.ReplaceAll(string(text), " ", ""), ":")
	f.Prefill, err = strconv.Atoi(prefill)
	if err == nil {
		f.Decode, err = strconv.Atoi(decode)
	}
	if err != nil || f.Prefill < 0 || f.Decode < 1 || max(f.Prefill, f.Decode) > MaxFleet {
		return fmt.Errorf("%q is not prefill and decode workers as in 2:1, each up to %d", text, MaxFleet)
	}
	return nil
}
