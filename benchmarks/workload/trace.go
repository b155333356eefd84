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
	"maps"
	"math"
	"os"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/baton/baton/services/term/plaintext"
)

// trace is a file's requests, with their lengths still in Parts.
type trace struct {
	requests []Request
	timed    bool
	// most is how many are wanted.
	most int
	// unanswered and unasked count the rows that were left out.
	unanswered, unasked int
	notes               []string
}

func (t *trace) full() bool { return len(t.requests) >= t.most }

// add takes one row. Without parts, its prompt is like no other.
func (t *trace) add(r Request) {
	switch {
	case r.Input == 0:
		t.unasked++
	case r.Output == 0:
		t.unanswered++
	case r.Parts == nil:
		r.Parts = []Part{{uint64(len(t.requests)) | 1<<63, r.Input}}
		fallthrough
	default:
		t.requests = append(t.requests, r)
	}
}

func (s *Source) readTrace() error {
	file, err := os.Open(s.Trace)
	if err != nil {
		return errors.Unwrap(err)
	}
	defer func() { _ = file.Close() }()
	s.most = MaxRequests
	if err := s.read(file, cmp.Or(s.Requests, MaxRequests)); err != nil {
		return err
	}
	if s.unanswered+s.unasked > 0 {
		s.notes = append(s.notes, fmt.Sprintf("%d of its rows have no input or no output tokens, and are left out", s.unanswered+s.unasked))
	}
	if len(s.requests) == 0 {
		return errors.New(strings.Join(append([]string{"it has no requests"}, s.notes...), "; "))
	}
	if s.full() && s.Requests == 0 {
		s.notes = append(s.notes, fmt.Sprintf("only its first %d requests are read", s.most))
	}
	s.order()
	if !s.timed && !s.Text() {
		s.notes = append(s.notes, "it has no column or field called timestamp, so only its lengths are used")
	}
	if s.Requests > len(s.requests) {
		s.notes = append(s.notes, fmt.Sprintf("it has only %d requests", len(s.requests)))
	}
	s.requests = s.requests[:min(len(s.requests), cmp.Or(s.Requests, MaxRequests))]
	for _, note := range s.notes {
		s.Notes = append(s.Notes, "The trace: "+note+".")
	}
	digest := sha256.New()
	for _, r := range s.requests {
		_, _ = fmt.Fprintln(digest, int64(r.At), r.Input, r.Output, r.Parts[len(r.Parts)-1].ID)
	}
	s.Digest = hex.EncodeToString(digest.Sum(nil))
	return nil
}

// read tells the format by the content. A file without times is read only as far as it is wanted.
func (t *trace) read(file io.Reader, wanted int) error {
	raw := bufio.NewReader(file)
	if magic, _ := raw.Peek(2); string(magic) == "\x1f\x8b" {
		unzipped, err := gzip.NewReader(raw)
		if err != nil {
			return err
		}
		raw = bufio.NewReader(unzipped)
	}
	text := bufio.NewReaderSize(plaintext.Decode(raw), headBytes)
	head, err := text.Peek(headBytes)
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	switch begin := bytes.TrimSpace(head); {
	case bytes.IndexByte(head, 0) >= 0:
		return errors.New("it is not text; save it as CSV or JSON, in UTF-8")
	case len(begin) == 0:
		return nil
	case begin[0] == '{' || begin[0] == '[' && !bytes.ContainsFunc(bytes.TrimSpace(begin[1:min(len(begin), 2)]), unicode.IsLetter):
		return t.readJSON(text, begin[0] == '[', wanted)
	default:
		return t.readCSV(text, string(head))
	}
}

// order sorts by arrival, which it makes start at 0.
func (t *trace) order() {
	byArrival := func(a, b Request) int { return cmp.Compare(a.At, b.At) }
	if !slices.IsSortedFunc(t.requests, byArrival) {
		t.notes = append(t.notes, "its rows are not in the order of time, and are sorted")
		slices.SortStableFunc(t.requests, byArrival)
	}
	first := t.requests[0].At
	for i := range t.requests {
		t.requests[i].At -= first
	}
}

// sinceZero reads a number as a time in the unit, unless it can only be a Unix time in a finer one.
func sinceZero(number float64, unit time.Duration) (time.Duration, error) {
	const longest = 4e9 * float64(time.Second)
	for number*float64(unit) > longest && unit > 1 {
		unit /= 1000
	}
	if at := number * float64(unit); at >= 0 && at <= longest {
		whole, fraction := math.Modf(number)
		return time.Duration(whole)*unit + time.Duration(math.Round(fraction*float64(unit))), nil
	}
	return 0, fmt.Errorf("%g is no time", number)
}

// plainName leaves out case and everything but letters.
func plainName(name string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsLetter(r) {
			return unicode.ToLower(r)
		}
		return -1
	}, name)
}

// The names that traces give their fields.
var (
	timeNames   = withUnits("timestamp", "time", "arrival", "arrivaltime", "arrivedat")
	inputNames  = []string{"contexttokens", "requesttokens", "inputlength", "inputtokens", "prompttokens"}
	outputNames = []string{"generatedtokens", "responsetokens", "outputlength", "outputtokens", "completiontokens"}
)

var timeUnits = map[string]time.Duration{"s": time.Second, "sec": time.Second, "seconds": time.Second, "ms": time.Millisecond, "us": time.Microsecond, "ns": time.Nanosecond}

func withUnits(names ...string) []string {
	for _, name := range names {
		for _, unit := range slices.Sorted(maps.Keys(timeUnits)) {
			names = append(names, name+unit)
		}
	}
	return names
}

// unitOf returns the unit that a time's name ends in, as in "timestamp_ms".
func unitOf(name string, usual time.Duration) time.Duration {
	words := strings.FieldsFunc(strings.ToLower(name), func(r rune) bool { return !unicode.IsLetter(r) })
	if strings.HasSuffix(name, "Ms") {
		return time.Millisecond
	}
	return cmp.Or(timeUnits[words[len(words)-1]], usual)
}
