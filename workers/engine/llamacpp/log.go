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

// exitOnAssertion makes ggml's reason the process's last words, in place of a dump of every goroutine.
func exitOnAssertion(message *byte) {
	const aborted = 134
	reason := strings.Join(strings.Fields(unix.BytePtrToString(message)), " ")
	fmt.Fprintf(os.Stderr, "llama.cpp aborted: %s%s; it may not support this model with these settings\n", reason, engineLog.take())
	os.Exit(aborted)
}

// recentLog keeps llama.cpp's latest errors, which say why a call failed, and its latest warnings.
type recentLog struct {
	mu               sync.Mutex
	errors, warnings []string
}

var engineLog recentLog

func (l *recentLog) record(level int32, text *byte, _ unsafe.Pointer) {
	const keptErrors, keptWarnings = 3, 32
	keep := func(lines []string, most int) []string {
		return append(lines[max(0, len(lines)-most+1):], strings.TrimSpace(unix.BytePtrToString(text)))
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

// take returns the errors since the last take, as a suffix for a message.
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

// takeWarnings returns the warnings since the last takeWarnings.
func (l *recentLog) takeWarnings() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	lines := l.warnings
	l.warnings = nil
	return strings.Join(lines, "\n")
}
