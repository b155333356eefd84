package main

import (
	"errors"
	"testing"
)

func TestACrashIsExplainedByTheLineThatHasItsReason(t *testing.T) {
	for _, c := range []struct {
		exitCode     int
		stderr, want string
	}{
		{2, "SIGILL: illegal instruction\n\ngoroutine 1 [syscall]:\n", "SIGILL: illegal instruction"},
		{134, "a warning\nan assertion failed\n", "an assertion failed"},
		{-1, "", ""},
	} {
		if got := newCrashError(errors.New("it ended"), c.exitCode, c.stderr).reason; got != c.want {
			t.Errorf("the status %d and %q gave %q", c.exitCode, c.stderr, got)
		}
	}
}
