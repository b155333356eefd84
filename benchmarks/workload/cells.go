package workload

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/araddon/dateparse"
)

var (
	// spacers group digits in every locale that uses them.
	spacers = strings.NewReplacer(" ", "", "\u00a0", "", "\u202f", "", "'", "", "’", "")
	// A count is whole, so three digits behind a point or a comma are thousands.
	groupedCount = regexp.MustCompile(`^[1-9]\d{0,2}([.,]\d{3})+$`)
	zeroDecimals = regexp.MustCompile(`[.,](0{1,2}|0{4,})$`)
	scientific   = regexp.MustCompile(`^(\d)[.,](\d+)[eE]\+?0*(\d)$`)
	// A number is read with a decimal point, or else with a decimal comma.
	pointNumber = regexp.MustCompile(`^(\d+|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?([eE][-+]?\d+)?$`)
	commaNumber = regexp.MustCompile(`^(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?([eE][-+]?\d+)?$`)

	commaFraction = regexp.MustCompile(`(:\d\d),(\d+)`)
	numericDate   = regexp.MustCompile(`^(\d{1,2})[./-](\d{1,2})[./-](\d{4}|\d{2}),? `)
	clockTime     = regexp.MustCompile(`^(?:(\d{1,3}):)?(\d{1,2}):(\d\d(?:\.\d+)?)$`)
)

// countOf reads a whole number as a spreadsheet of any locale writes it.
func countOf(text string) (int, bool) {
	count, err := strconv.Atoi(text)
	if err != nil {
		text = zeroDecimals.ReplaceAllString(withoutExponent(spacers.Replace(strings.TrimSpace(text))), "")
		if groupedCount.MatchString(text) {
			text = strings.NewReplacer(".", "", ",", "").Replace(text)
		}
		count, err = strconv.Atoi(text)
	}
	return count, err == nil && count >= 0 && count <= maxTokens
}

// withoutExponent leaves a number alone if it has a fraction, or has been rounded, as 1,024 is in 1.02E+03.
func withoutExponent(text string) string {
	match := scientific.FindStringSubmatch(text)
	if match == nil {
		return text
	}
	digits, whole := match[1]+match[2], 1+int(match[3][0]-'0')
	if whole > len(digits) || strings.Trim(digits[whole:], "0") != "" {
		return text
	}
	return digits[:whole]
}

// spelling is one way to read a column of times.
type spelling func(text string) (time.Duration, error)

var errNoTime = errors.New("not a time")

func asNumber(form *regexp.Regexp, plain *strings.Replacer, unit time.Duration) spelling {
	return func(text string) (time.Duration, error) {
		text = spacers.Replace(text)
		if !form.MatchString(text) {
			return 0, errNoTime
		}
		number, err := strconv.ParseFloat(plain.Replace(text), 64)
		if err != nil {
			return 0, err
		}
		return sinceZero(number, unit)
	}
}

func asClock(text string) (time.Duration, error) {
	match := clockTime.FindStringSubmatch(strings.Replace(text, ",", ".", 1))
	if match == nil {
		return 0, errNoTime
	}
	return time.ParseDuration("0" + match[1] + "h" + match[2] + "m" + match[3] + "s")
}

// asDate has a template for dates that begin with the day or the month.
func asDate(order string) spelling {
	return func(text string) (time.Duration, error) {
		at, err := time.Parse(time.DateTime, text)
		if err != nil && !strings.Contains(text, ":") {
			return 0, errNoTime
		}
		if err != nil {
			text = numericDate.ReplaceAllString(commaFraction.ReplaceAllString(strings.Join(strings.Fields(text), " "), "$1.$2"), order)
			at, err = dateparse.ParseIn(text, time.UTC)
		}
		if err != nil || at.Year() < 1970 || at.Year() > 2200 {
			return 0, errNoTime
		}
		return time.Duration(at.UnixNano()), nil
	}
}

// setArrivals reads the whole column in one spelling, since a single cell can be read in several.
// Of two that fit, it takes the one that keeps the rows in order, and then the one that keeps them close.
func (t *trace) setArrivals(cells []cell, unit time.Duration) error {
	spellings := []spelling{
		asNumber(pointNumber, strings.NewReplacer(",", ""), unit), asNumber(commaNumber, strings.NewReplacer(".", "", ",", "."), unit),
		asClock, asDate("$1/$2/$3 "), asDate("$2/$1/$3 "),
	}
	var readings [][]time.Duration
	farthest := 0
	for _, read := range spellings {
		var times []time.Duration
		for _, c := range cells {
			at, err := read(c.text)
			if err != nil {
				break
			}
			times = append(times, at)
		}
		farthest = max(farthest, len(times))
		if len(times) == len(cells) {
			readings = append(readings, times)
		}
	}
	if readings == nil {
		return fmt.Errorf("line %d: the timestamp %.40q is neither a number nor a date with a time, in the spelling of the rows above it", cells[farthest].line, cells[farthest].text)
	}
	slices.SortStableFunc(readings, likelierFirst)
	for i, at := range readings[0] {
		t.requests[i].At = at
	}
	if last := readings[len(readings)-1]; span(last) != span(readings[0]) && slices.IsSorted(last) == slices.IsSorted(readings[0]) {
		t.notes = append(t.notes, fmt.Sprintf("its timestamps can be read in two ways, and are taken to span %s and not %s", span(readings[0]), span(last)))
	}
	if len(cells) > 2 && span(readings[0]) == 0 {
		t.notes = append(t.notes, "all its timestamps are equal, so every request arrives at once unless --rate is given")
	}
	return nil
}

func span(times []time.Duration) time.Duration { return slices.Max(times) - slices.Min(times) }

func likelierFirst(a, b []time.Duration) int {
	switch sorted := slices.IsSorted(a); {
	case sorted == slices.IsSorted(b):
		return cmp.Compare(span(a), span(b))
	case sorted:
		return -1
	default:
		return 1
	}
}
