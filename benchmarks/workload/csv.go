package workload

import (
	"cmp"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"regexp"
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
	var comments, firstComment int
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
		if isComment(row) {
			comments++
			firstComment = cmp.Or(firstComment, line)
			continue
		}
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
	if comments > 0 {
		t.note("%d of its rows, from line %d on, begin with # and are left out as comments", comments, firstComment)
	}
	if len(timestamps) == 0 {
		return nil
	}
	arrivals, notes, err := parseTimeColumn(timestamps, cmp.Or(t.stated.timeUnit, unitOf(h.names[h.time])), h.usualTimeUnit())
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

// usualTimeUnit is the unit of timestamps that name none: seconds, unless the table was made from one of Mooncake's files.
func (h header) usualTimeUnit() time.Duration {
	has := func(wanted string) bool {
		return slices.ContainsFunc(h.names, func(name string) bool { return normalizeName(name) == wanted })
	}
	if has("hashids") && !has(bailianField) {
		return time.Millisecond
	}
	return time.Second
}

// skips reports whether a row is blank, or the header of a second file that was appended.
func (h header) skips(row []string) bool {
	repeatsHeader := len(row) > h.input && normalizeName(row[h.input]) == normalizeName(h.names[h.input])
	return isBlank(row) || repeatsHeader
}

func isBlank(cells []string) bool { return strings.TrimSpace(strings.Join(cells, "")) == "" }

// errorValue matches what a spreadsheet of any language shows in place of a value, such as ########, #N/A, #DIV/0!, #NAME? and #NV.
var errorValue = regexp.MustCompile(`^#(#+|\pL/\pL|\S+[!?]|[\p{Lu}_]+)$`)

func isErrorValue(text string) bool {
	text = strings.TrimSpace(text)
	return strings.HasPrefix(text, "#") && errorValue.MatchString(text)
}

// isComment reports whether a row begins with #. If that is an error value with other values after it, the row is a request.
func isComment(row []string) bool {
	isRequest := isErrorValue(row[0]) && !isBlank(row[1:])
	return strings.HasPrefix(strings.TrimSpace(row[0]), "#") && !isRequest
}

// request reads a row's lengths. Its timestamp is read later, together with the whole column.
func (h header) request(row []string) (r Request, err error) {
	lacksValues := len(row) <= max(h.time, h.input, h.output)
	hasExtraValues := len(row) > len(h.names) && !isBlank(row[len(h.names):])
	if lacksValues || hasExtraValues {
		return r, fmt.Errorf("it has %d values, but the header names %d", len(row), len(h.names))
	}
	for _, column := range []int{h.time, h.input, h.output} {
		if column >= 0 && isErrorValue(row[column]) {
			return r, fmt.Errorf("%s is %.40q, which a spreadsheet shows for an error or in too narrow a column; "+
				"correct the cell, or delete the row", strings.TrimSpace(h.names[column]), row[column])
		}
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
