// Package progress shows long steps: as bars on a terminal, and as plain
// lines anywhere else.
package progress

import (
	"fmt"
	"io"
	"os"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"
)

const lineInterval = 5 * time.Second

// Display is where progress goes. The zero Display shows nothing.
type Display struct {
	out      io.Writer
	terminal bool
}

// To returns a Display that writes to out.
func To(out io.Writer) Display {
	file, isFile := out.(*os.File)
	return Display{out: out, terminal: isFile && term.IsTerminal(int(file.Fd()))}
}

// Say prints one line.
func (d Display) Say(line string) {
	if d.out != nil {
		_, _ = fmt.Fprintln(d.out, line)
	}
}

// Task counts the bytes written to it, or else things. It is for one goroutine at a time.
type Task struct {
	display     Display
	label       string
	done, total int64
	amount      string
	bar         *progressbar.ProgressBar
	lastLine    time.Time
}

// Start begins a task with done of total bytes behind it. A total of -1 is unknown.
func (d Display) Start(label string, done, total int64) *Task {
	return d.start(label, done, total, "")
}

// Count begins a task of so many things, such as "requests", or of an unknown number for -1.
func (d Display) Count(label string, total int, things string) *Task {
	return d.start(label, 0, int64(total), things)
}

// Percent begins a task that counts to 100.
func (d Display) Percent(label string) *Task {
	task := d.start(label, 0, 100, "percent")
	task.amount = ""
	return task
}

func (d Display) start(label string, done, total int64, things string) *Task {
	task := &Task{display: d, label: label, done: done, total: total, amount: " of " + humanize.IBytes(uint64(total)), lastLine: time.Now()}
	if things != "" {
		task.amount = fmt.Sprintf(" of %d %s", total, things)
	}
	if !d.terminal || total == 0 {
		d.Say(label)
		return task
	}
	task.bar = progressbar.NewOptions64(total,
		progressbar.OptionSetWriter(d.out),
		progressbar.OptionSetDescription(label),
		progressbar.OptionShowBytes(total > 0 && things == ""),
		progressbar.OptionSetWidth(16),
		progressbar.OptionThrottle(100*time.Millisecond),
		progressbar.OptionSpinnerType(14),
		progressbar.OptionSetRenderBlankState(true),
	)
	_ = task.bar.Set64(done)
	return task
}

func (t *Task) Write(p []byte) (int, error) {
	t.Add(len(p))
	return len(p), nil
}

// Add counts so many more as done.
func (t *Task) Add(count int) {
	t.done += int64(count)
	switch {
	case t.bar != nil:
		_ = t.bar.Add(count)
	case t.total > 0 && time.Since(t.lastLine) >= lineInterval:
		t.lastLine = time.Now()
		t.display.Say(fmt.Sprintf("%s: %d%%%s", t.label, 100*t.done/t.total, t.amount))
	}
}

// End leaves the bar where it stands.
func (t *Task) End() {
	if t.bar == nil {
		return
	}
	// A spinner redraws itself, over later output, until it is finished.
	if t.total < 0 {
		_ = t.bar.Finish()
	}
	_ = t.bar.Exit()
	t.display.Say("")
}
