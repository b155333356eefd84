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

// errorLog keeps llama.cpp's latest errors, which say why a call failed.
type errorLog struct {
	mu    sync.Mutex
	lines []string
}

var engineLog errorLog

func (l *errorLog) record(level int32, text *byte, _ unsafe.Pointer) {
	const kept = 3
	if llama.LogLevel(level) != llama.LogLevelError {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lines = append(l.lines[max(0, len(l.lines)-kept+1):], strings.TrimSpace(unix.BytePtrToString(text)))
}

// take returns the errors since the last take, as a suffix for a message.
func (l *errorLog) take() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	lines := l.lines
	l.lines = nil
	if len(lines) == 0 {
		return ""
	}
	return " (" + strings.Join(lines, "; ") + ")"
}
