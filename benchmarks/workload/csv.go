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

// parseCSV adds the rows of a table, such as Azure's or BurstGPT's, to t. The head is the beginning of text, which is still unread.
func parseCSV(t *trace, text io.Reader, head string) error {
	h, err := findHeader(head)
	if err != nil {
		return err
	}
	counter := &lineCounter{text: text}
	// The header and the titles above it are skipped as plain lines, because a title need not be valid CSV.
	skipped := strings.Join(strings.SplitAfter(head, "\n")[:h.line], "")
	if _, err := io.CopyN(io.Discard, counter, int64(len(skipped))); err != nil {
		return err
	}
	var timestamps []cell
	rows := newCSVReader(counter, h.separator)
	for !t.full() {
		row, err := rows.Read()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return fmt.Errorf("near line %d: %w", counter.lines, err)
		}
		counter.endRow()
		if h.skips(row) {
			continue
		}
		line, _ := rows.FieldPos(0)
		line += h.line
		r, err := h.request(row)
		if err != nil {
			return fmt.Errorf("line %d: %w", line, err)
		}
		added := t.add(r)
		if added && h.time >= 0 {
			// The clone lets the rest of the row's memory go.
			timestamps = append(timestamps, cell{strings.Clone(strings.TrimSpace(row[h.time])), line})
		}
	}
	if len(timestamps) == 0 {
		return nil
	}
	arrivals, notes, err := parseTimeColumn(timestamps, unitOf(h.names[h.time], time.Second))
	if err != nil {
		return err
	}
	t.timed = true
	t.notes = append(t.notes, notes...)
	for i, at := range arrivals {
		t.requests[i].At = at
	}
	return nil
}

func newCSVReader(text io.Reader, separator rune) *csv.Reader {
	rows := csv.NewReader(text)
	rows.Comma = separator
	rows.FieldsPerRecord = -1
	rows.LazyQuotes = true
	// With tabs, trimming would swallow the separator after an empty cell.
	rows.TrimLeadingSpace = separator != '\t'
	return rows
}

// header is the line that names a table's columns.
type header struct {
	separator rune
	line      int
	names     []string
	// These are the indexes of the columns. time is -1 in a table without timestamps.
	time, input, output int
}

// findHeader returns the first line that, under some separator, names an input and an output column.
func findHeader(head string) (header, error) {
	for i, line := range strings.Split(head, "\n") {
		for _, separator := range ",;\t| " {
			names, _ := newCSVReader(strings.NewReader(line), separator).Read()
			column := func(known []string) int {
				return slices.IndexFunc(names, func(name string) bool { return slices.Contains(known, normalizeName(name)) })
			}
			h := header{separator, i + 1, names, column(timeNames), column(inputNames), column(outputNames)}
			if h.input >= 0 && h.output >= 0 {
				return h, nil
			}
		}
	}
	first, _, _ := strings.Cut(strings.TrimSpace(head), "\n")
	return header{}, fmt.Errorf("line 1: it begins with %.60q, and no line names the columns ContextTokens and GeneratedTokens (Azure), "+
		"or Request tokens and Response tokens (BurstGPT)", first)
}

// skips reports whether a row holds no request: a blank row, a comment, or the header of a second file that was appended.
func (h header) skips(row []string) bool {
	joined := strings.TrimSpace(strings.Join(row, ""))
	repeatsHeader := len(row) > h.input && normalizeName(row[h.input]) == normalizeName(h.names[h.input])
	return joined == "" || joined[0] == '#' || repeatsHeader
}

// request reads a row's lengths. Its timestamp is read later, together with the whole column.
func (h header) request(row []string) (r Request, err error) {
	lacksValues := len(row) <= max(h.time, h.input, h.output)
	hasExtraValues := len(row) > len(h.names) && strings.TrimSpace(strings.Join(row[len(h.names):], "")) != ""
	if lacksValues || hasExtraValues {
		return r, fmt.Errorf("it has %d values, but the header names %d", len(row), len(h.names))
	}
	r.Input, err = h.count(row, h.input)
	if err != nil {
		return r, err
	}
	r.Output, err = h.count(row, h.output)
	return r, err
}

func (h header) count(row []string, column int) (int, error) {
	count, ok := parseCount(row[column])
	if !ok {
		return 0, fmt.Errorf("%s is %.40q, and not a count of up to %d", strings.TrimSpace(h.names[column]), row[column], maxTokens)
	}
	return count, nil
}
