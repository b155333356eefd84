package workload

import (
	"bufio"
	"bytes"
	"cmp"
	"compress/gzip"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/baton/baton/services/term/plaintext"
)

// headBytes is how much of a file is examined to tell its format. A table's header must lie within it.
const headBytes = 64 << 10

// units say what a trace's numbers count. A zero field is not known.
type units struct {
	timeUnit time.Duration
	// blockTokens is how many tokens each hash id stands for.
	blockTokens int
}

// trace is the requests of a recorded file or folder, at their recorded lengths.
type trace struct {
	requests []Request
	stated   units
	// timed is set if the rows have timestamps.
	timed bool
	// assumedTimeUnit is the unit of JSON timestamps that name none. The first of them decides it.
	assumedTimeUnit time.Duration
	// limit is the number of requests at which reading stops.
	limit int
	// emptyRows counts the rows that were left out because they have no input or no output.
	emptyRows int
	// notes tell the user what was left out or assumed.
	notes []string
	// globalPrompts has the prompts of the conversations whose hash ids hold across files.
	globalPrompts *prefixTree
}

// readTrace returns a file's or a folder's first requests in order of arrival: as many as wanted, or all for 0.
func readTrace(path string, wanted int, stated units) (trace, error) {
	parse := parseFile
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		parse = parseFolder
	}
	t := trace{limit: MaxRequests, stated: stated}
	if err := parse(&t, path, cmp.Or(wanted, MaxRequests)); err != nil {
		return trace{}, err
	}
	t.globalPrompts = nil
	if t.emptyRows > 0 {
		t.note("%d of its rows have no input or no output tokens, and are left out", t.emptyRows)
	}
	if len(t.requests) == 0 {
		return trace{}, errors.New(strings.Join(append([]string{"it has no requests"}, t.notes...), "; "))
	}
	if t.full() && wanted == 0 {
		t.note("only its first %d requests are read", t.limit)
	}
	t.sortByArrival()
	if t.assumedTimeUnit > 0 {
		t.notes = append(t.notes, assumedUnitNote(t.requests[len(t.requests)-1].At))
	}
	if !t.timed && !t.hasText() && !t.hasConversations() {
		t.note("it has no column or field called timestamp, so only its lengths are used")
	}
	if wanted > len(t.requests) && !t.hasConversations() {
		t.note("it has only %d requests", len(t.requests))
	}
	t.requests = t.requests[:min(len(t.requests), cmp.Or(wanted, MaxRequests))]
	return t, nil
}

func parseFile(t *trace, path string, wanted int) error {
	file, err := os.Open(path)
	if err != nil {
		return errors.Unwrap(err) // the caller names the path
	}
	defer func() { _ = file.Close() }()
	return parseTrace(t, file, wanted)
}

// parseTrace tells a file's format by its content, and adds its rows to t. A file of conversations is read only as far as it is wanted.
// Any other is read to its end, because its rows may be out of order.
func parseTrace(t *trace, file io.Reader, wanted int) error {
	const gzipMagic = "\x1f\x8b"
	raw := bufio.NewReader(file)
	if magic, _ := raw.Peek(len(gzipMagic)); string(magic) == gzipMagic {
		unzipped, err := gzip.NewReader(raw)
		if err != nil {
			return err
		}
		raw = bufio.NewReader(unzipped)
	}
	text := bufio.NewReaderSize(lineFeedReader{bufio.NewReader(plaintext.Decode(raw))}, headBytes)
	head, err := text.Peek(headBytes)
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	if bytes.IndexByte(head, 0) >= 0 {
		return errors.New("it is not text; save it as CSV or JSON, in UTF-8")
	}
	start := bytes.TrimSpace(head)
	if len(start) == 0 {
		return errors.New("it has no requests")
	}
	// A bracket before a letter begins a table's title, such as "[November]", and not a JSON list.
	isList := start[0] == '[' && !bytes.ContainsFunc(start[1:min(len(start), 2)], unicode.IsLetter)
	if isList || start[0] == '{' {
		return parseJSON(t, text, isList, wanted)
	}
	if t.hasConversations() {
		return errors.New("it is not JSON")
	}
	return parseCSV(t, text, string(head))
}

func (t *trace) full() bool { return len(t.requests) >= t.limit }

// hasText reports whether the prompts are real text.
func (t *trace) hasText() bool { return len(t.requests) > 0 && t.requests[0].Messages != nil }

// hasConversations reports whether the requests are turns, which wait for each other.
func (t *trace) hasConversations() bool { return len(t.requests) > 0 && t.requests[0].Conversation > 0 }

func (t *trace) note(format string, values ...any) {
	t.notes = append(t.notes, fmt.Sprintf(format, values...))
}

// add takes one row, and reports whether it became a request. A row without Parts gets a prompt that shares no prefix.
func (t *trace) add(r Request) bool {
	if r.Input == 0 || r.Output == 0 {
		t.emptyRows++
		return false
	}
	if r.Parts == nil {
		// The top bit keeps the ID apart from Mooncake's hash ids.
		r.Parts = []Part{{uint64(len(t.requests)) | 1<<63, r.Input}}
	}
	t.requests = append(t.requests, r)
	return true
}

// sortByArrival also shifts the arrivals so that the first is at 0.
func (t *trace) sortByArrival() {
	byArrival := func(a, b Request) int { return cmp.Compare(a.At, b.At) }
	if !slices.IsSortedFunc(t.requests, byArrival) {
		t.note("its rows are not in the order of time, and are sorted")
		slices.SortStableFunc(t.requests, byArrival)
	}
	first := t.requests[0].At
	for i := range t.requests {
		t.requests[i].At -= first
	}
}

// digest identifies the requests, however their file was formatted.
func (t *trace) digest() string {
	hash := sha256.New()
	for _, r := range t.requests {
		_, _ = fmt.Fprintln(hash, int64(r.At), r.Input, r.Output, r.Parts[len(r.Parts)-1].ID)
		if r.Conversation > 0 {
			_, _ = fmt.Fprintln(hash, r.After, int64(r.Think), r.Parts)
		}
	}
	return hex.EncodeToString(hash.Sum(nil))
}
