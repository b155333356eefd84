package report

import (
	"encoding/csv"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strconv"
	"strings"
	"time"

	"github.com/shirou/gopsutil/v4/cpu"

	"github.com/baton/baton/services/host/cache"
	"github.com/baton/baton/services/term/plaintext"
)

// Header begins every JSON file, and names its format.
type Header struct {
	Format  string `json:"format"`
	Version int    `json:"version"`
}

// Origin says when, by which build and on which machine a result was made.
type Origin struct {
	Time  time.Time `json:"time"`
	Build string    `json:"build"`
	OS    string    `json:"os"`
	CPU   string    `json:"cpu,omitempty"`
	Cores int       `json:"cores"`
}

// Here describes this process and its machine.
func Here() Origin {
	o := Origin{Time: time.Now().UTC().Truncate(time.Second), OS: runtime.GOOS + "/" + runtime.GOARCH, Cores: runtime.NumCPU()}
	if build, ok := debug.ReadBuildInfo(); ok {
		o.Build = build.Main.Version
	}
	if cpus, err := cpu.Info(); err == nil && len(cpus) > 0 {
		o.CPU = cpus[0].ModelName
	}
	return o
}

// JSON encodes a value with indentation and a final line feed.
func JSON[T any](value T) (string, error) {
	content, err := json.MarshalIndent(value, "", "  ")
	return string(content) + "\n", err
}

// ReadJSON reads a file that must have the wanted format and version. If path is a folder, it reads the file called defaultName in it.
func ReadJSON[T any](path, defaultName string, want Header) (value T, err error) {
	const maxBytes = 2 << 30
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		path = filepath.Join(path, defaultName)
	}
	file, err := os.Open(path)
	if err != nil {
		return value, err
	}
	defer func() { _ = file.Close() }()
	content, err := io.ReadAll(io.LimitReader(plaintext.Decode(file), maxBytes))
	if err != nil {
		return value, err
	}
	var header Header
	err = json.Unmarshal(content, &header)
	if broken, ok := errors.AsType[*json.SyntaxError](err); ok {
		line := 1 + strings.Count(plaintext.NormalizeLineEnds(string(content[:broken.Offset])), "\n")
		return value, fmt.Errorf("%s is not JSON: line %d: %w", path, line, err)
	}
	switch {
	case err != nil || header.Format != want.Format:
		return value, fmt.Errorf("%s is no %s file", path, want.Format)
	case header.Version != want.Version:
		return value, fmt.Errorf("%s has version %d, and this Baton reads version %d; upgrade it", path, header.Version, want.Version)
	}
	if err := json.Unmarshal(content, &value); err != nil {
		return value, fmt.Errorf("%s is damaged: %w", path, err)
	}
	return value, nil
}

// Folder is where a result's files go. Each file is written completely or not at all.
type Folder string

// Prepare creates the folder and checks that it can be written to, so that a failure shows before the measurement and not after it.
func (f Folder) Prepare() error {
	const trial = ".trial"
	if err := f.write(trial, func(io.Writer) error { return nil }); err != nil {
		return fmt.Errorf("--out: %w", err)
	}
	return os.Remove(filepath.Join(string(f), trial))
}

func (f Folder) write(name string, fill func(io.Writer) error) error {
	path := filepath.Join(string(f), name)
	if err := cache.Write(path, fill); err != nil {
		return fmt.Errorf("write %s: %w", path, err)
	}
	return nil
}

// WriteJSON writes a value that begins with a Header.
func WriteJSON[T any](f Folder, name string, value T) error {
	text, err := JSON(value)
	if err != nil {
		return err
	}
	return f.WriteText(name, text)
}

// WriteText writes a file with the given content.
func (f Folder) WriteText(name, text string) error {
	return f.write(name, func(out io.Writer) error {
		_, err := io.WriteString(out, text)
		return err
	})
}

// WriteCSV writes a table. Text that a spreadsheet would run as a formula gets an apostrophe in front, since a server may have sent it.
func (f Folder) WriteCSV(name string, table Table) error {
	for _, row := range table {
		for i, cell := range row {
			if _, err := strconv.ParseFloat(cell, 64); err != nil && cell != "" && strings.ContainsRune("=+-@\t\r\n", rune(cell[0])) {
				row[i] = "'" + cell
			}
		}
	}
	return f.write(name, func(out io.Writer) error { return csv.NewWriter(out).WriteAll(table) })
}

// WritePage writes report.html, and an SVG file for each figure that names one.
func (f Folder) WritePage(p Page) error {
	for _, section := range p.Sections {
		for _, figure := range section.Figures {
			if figure.File == "" {
				continue
			}
			svg, err := figure.svg()
			if err == nil {
				err = f.WriteText(figure.File+".svg", string(svg))
			}
			if err != nil {
				return err
			}
		}
	}
	return f.write("report.html", p.html)
}
