// Package progress shows how far long steps have got: as bars on a terminal, and as plain lines anywhere else.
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

// lineInterval is the least time between two progress lines, where there is no terminal to draw a bar on.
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

// Task is one step in progress. It counts either the bytes written to it or the items passed to Add.
// It is not safe for concurrent use.
type Task struct {
	display     Display
	label       string
	done, total int64
	// amount follows the percentage in a progress line, as in "40% of 2 GiB".
	amount   string
	bar      *progressbar.ProgressBar
	lastLine time.Time
}

// Start begins a task that counts bytes, of which done are already complete. A total of -1 is unknown.
func (d Display) Start(label string, done, total int64) *Task {
	return d.start(label, done, total, "")
}

// Count begins a task that counts items, such as "requests". A total of -1 is unknown.
func (d Display) Count(label string, total int, items string) *Task {
	return d.start(label, 0, int64(total), items)
}

// Percent begins a task that counts to 100.
func (d Display) Percent(label string) *Task {
	task := d.start(label, 0, 100, "percent")
	task.amount = ""
	return task
}

// start counts bytes if items is empty.
func (d Display) start(label string, done, total int64, items string) *Task {
	task := &Task{display: d, label: label, done: done, total: total, amount: " of " + humanize.IBytes(uint64(total)), lastLine: time.Now()}
	if items != "" {
		task.amount = fmt.Sprintf(" of %d %s", total, items)
	}
	if !d.terminal || total == 0 {
		d.Say(label)
		return task
	}
	task.bar = progressbar.NewOptions64(total,
		progressbar.OptionSetWriter(d.out),
		progressbar.OptionSetDescription(label),
		progressbar.OptionShowBytes(total > 0 && items == ""),
		progressbar.OptionSetWidth(16),
		progressbar.OptionThrottle(100*time.Millisecond),
		progressbar.OptionSpinnerType(14),
		progressbar.OptionSetRenderBlankState(true),
	)
	_ = task.bar.Set64(done)
	return task
}

// Write counts the bytes as done.
func (t *Task) Write(p []byte) (int, error) {
	t.Add(len(p))
	return len(p), nil
}

// Add records that count more bytes or items are done.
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

// End stops drawing, and leaves the bar on the screen as it is.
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
