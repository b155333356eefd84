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

// Header opens every JSON file.
type Header struct {
	Format  string `json:"format"`
	Version int    `json:"version"`
}

// Origin says what made a result.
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

// JSON is indented, and ends its line.
func JSON[T any](value T) (string, error) {
	content, err := json.MarshalIndent(value, "", "  ")
	return string(content) + "\n", err
}

// ReadJSON reads a file of a format. Of a folder, it reads the file of the usual name.
func ReadJSON[T any](path, usualName string, want Header) (value T, err error) {
	const maxBytes = 2 << 30
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		path = filepath.Join(path, usualName)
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

// Folder takes a result's files, each whole or not at all.
type Folder string

// Prepare finds out now, and not after the measurement, whether it can be written to.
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

// WriteText writes it as it is.
func (f Folder) WriteText(name, text string) error {
	return f.write(name, func(out io.Writer) error {
		_, err := io.WriteString(out, text)
		return err
	})
}

// WriteCSV keeps a spreadsheet from taking text for a formula.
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

// WritePage writes report.html, and each figure that has a file's name.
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
