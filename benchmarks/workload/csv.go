package workload

import (
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"
)

// headBytes is where the header must be.
const headBytes = 64 << 10

// layout is where a table has what. A column that it lacks is -1.
type layout struct {
	separator           rune
	line                int
	names               []string
	time, input, output int
}

func newRows(text io.Reader, separator rune) *csv.Reader {
	rows := csv.NewReader(text)
	rows.Comma, rows.FieldsPerRecord, rows.LazyQuotes, rows.TrimLeadingSpace = separator, -1, true, separator != '\t'
	return rows
}

func findHeader(head string) (layout, error) {
	for i, line := range strings.Split(head, "\n") {
		for _, separator := range ",;\t| " {
			names, _ := newRows(strings.NewReader(line), separator).Read()
			column := func(known []string) int {
				return slices.IndexFunc(names, func(name string) bool { return slices.Contains(known, plainName(name)) })
			}
			l := layout{separator, i + 1, names, column(timeNames), column(inputNames), column(outputNames)}
			if l.input >= 0 && l.output >= 0 {
				return l, nil
			}
		}
	}
	first, _, _ := strings.Cut(strings.TrimSpace(head), "\n")
	return layout{}, fmt.Errorf("line 1: it begins with %.60q, and no line names the columns ContextTokens and GeneratedTokens (Azure), "+
		"or Request tokens and Response tokens (BurstGPT)", first)
}

// cell is a value with its place.
type cell struct {
	text string
	line int
}

func (t *trace) readCSV(text io.Reader, head string) error {
	l, err := findHeader(head)
	if err != nil {
		return err
	}
	counter := &lineCounter{Reader: text}
	// Title rows are passed over as lines, since they need not be CSV.
	titles := strings.Join(strings.SplitAfter(head, "\n")[:l.line], "")
	if _, err := io.CopyN(io.Discard, counter, int64(len(titles))); err != nil {
		return err
	}
	var stamps []cell
	for rows := newRows(counter, l.separator); !t.full(); counter.rowBytes = 0 {
		row, err := rows.Read()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return fmt.Errorf("near line %d: %w", counter.lines, err)
		}
		line, _ := rows.FieldPos(0)
		line += l.line
		if l.passesOver(row) {
			continue
		}
		r, err := l.request(row)
		if err != nil {
			return fmt.Errorf("line %d: %w", line, err)
		}
		t.add(r)
		if l.time >= 0 && len(t.requests) > len(stamps) {
			stamps = append(stamps, cell{strings.Clone(strings.TrimSpace(row[l.time])), line})
		}
	}
	t.timed = len(stamps) > 0
	if !t.timed {
		return nil
	}
	return t.setArrivals(stamps, unitOf(l.names[l.time], time.Second))
}

// passesOver is true of a blank row, a comment, and the header of a file that was appended.
func (l layout) passesOver(row []string) bool {
	joined := strings.TrimSpace(strings.Join(row, ""))
	return joined == "" || joined[0] == '#' || len(row) > l.input && plainName(row[l.input]) == plainName(l.names[l.input])
}

func (l layout) request(row []string) (r Request, err error) {
	if len(row) <= max(l.time, l.input, l.output) || len(row) > len(l.names) && strings.TrimSpace(strings.Join(row[len(l.names):], "")) != "" {
		return r, fmt.Errorf("it has %d values, but the header names %d", len(row), len(l.names))
	}
	for _, column := range []struct {
		at   int
		into *int
	}{{l.input, &r.Input}, {l.output, &r.Output}} {
		var ok bool
		*column.into, ok = countOf(row[column.at])
		if !ok {
			return r, fmt.Errorf("%s is %.40q, and not a count of up to %d", strings.TrimSpace(l.names[column.at]), row[column.at], maxTokens)
		}
	}
	return r, nil
}
