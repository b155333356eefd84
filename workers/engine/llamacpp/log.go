package llamacpp

import (
	"fmt"
	"os"
	"strings"
	"sync"
	"unsafe"

	"github.com/hybridgroup/yzma/pkg/llama"
	"golang.org/x/sys/unix"
)

// exitOnAssertion is called by ggml when an assertion fails. It prints the reason as the last line of stderr and exits.
// Otherwise ggml would abort, and Go's dump of every goroutine would bury the reason.
func exitOnAssertion(message *byte) {
	// This is the exit status that a shell reports for SIGABRT.
	const aborted = 134
	reason := strings.Join(strings.Fields(unix.BytePtrToString(message)), " ")
	fmt.Fprintf(os.Stderr, "llama.cpp aborted: %s%s; it may not support this model with these settings\n", reason, engineLog.take())
	os.Exit(aborted)
}

// recentLog keeps llama.cpp's latest errors, which are the only account of why a call failed, and its latest warnings.
type recentLog struct {
	mu               sync.Mutex
	errors, warnings []string
}

var engineLog recentLog

// record is llama.cpp's log callback.
func (l *recentLog) record(level int32, text *byte, _ unsafe.Pointer) {
	const keptErrors, keptWarnings = 3, 32
	keep := func(lines []string, limit int) []string {
		return append(lines[max(0, len(lines)-limit+1):], strings.TrimSpace(unix.BytePtrToString(text)))
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	switch llama.LogLevel(level) {
	case llama.LogLevelError:
		l.errors = keep(l.errors, keptErrors)
	case llama.LogLevelWarn:
		l.warnings = keep(l.warnings, keptWarnings)
	}
}

// take removes the logged errors, and returns them in parentheses for the end of an error message. It returns "" if there
// are none.
func (l *recentLog) take() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	lines := l.errors
	l.errors = nil
	if len(lines) == 0 {
		return ""
	}
	return " (" + strings.Join(lines, "; ") + ")"
}

// takeWarnings removes the logged warnings, and returns them one to a line.
func (l *recentLog) takeWarnings() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	lines := l.warnings
	l.warnings = nil
	return strings.Join(lines, "\n")
}
