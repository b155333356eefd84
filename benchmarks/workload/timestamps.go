package workload

import (
	"cmp"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

var (
	// These match a number with a decimal point and a number with a decimal comma. The other mark may group thousands.
	pointNumber = regexp.MustCompile(`^(\d+|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?([eE][-+]?\d+)?$`)
	commaNumber = regexp.MustCompile(`^(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?([eE][-+]?\d+)?$`)
)

// timeFormat reads a timestamp as the time since some origin, which is the same for a whole column.
type timeFormat func(text string) (time.Duration, bool)

// numberFormat reads numbers that match a pattern. The replacer rewrites them as Go writes numbers.
func numberFormat(pattern *regexp.Regexp, toGo *strings.Replacer, unit time.Duration) timeFormat {
	return func(text string) (time.Duration, bool) {
		text = dropDigitSpacers.Replace(text)
		if !pattern.MatchString(text) {
			return 0, false
		}
		number, err := strconv.ParseFloat(toGo.Replace(text), 64)
		if err != nil {
			return 0, false
		}
		return toDuration(number, unit)
	}
}

func dateFormat(dateLayouts []string) timeFormat {
	return func(text string) (time.Duration, bool) {
		at, ok := parseDateTime(text, dateLayouts)
		return time.Duration(at.UnixNano()), ok && at.Year() >= 1970 && at.Year() <= 2200
	}
}

// toDuration reads a number in the given unit. A number too large for seconds or a part of them can only be a Unix time in a finer unit.
func toDuration(number float64, unit time.Duration) (time.Duration, bool) {
	const latestUnixTime, longest = 4e9 * float64(time.Second), 9e9 * float64(time.Second)
	for number*float64(unit) > latestUnixTime && unit > 1 && unit <= time.Second {
		unit /= 1000
	}
	if at := number * float64(unit); at >= 0 && at <= longest {
		// The whole part is converted alone, because a float64 cannot hold a Unix time to the nanosecond.
		whole, fraction := math.Modf(number)
		return time.Duration(whole)*unit + time.Duration(math.Round(fraction*float64(unit))), true
	}
	return 0, false
}

// cell is a value of a table, with its line in the file.
type cell struct {
	text string
	line int
}

// parseTimeColumn reads a table's timestamps. statedUnit is the unit that the user or the column's name gives, or 0.
// Without one, plain numbers are in usualUnit. The notes tell the user what was assumed.
func parseTimeColumn(cells []cell, statedUnit, usualUnit time.Duration) (times []time.Duration, notes []string, err error) {
	times, notes, err = parseInOneFormat(cells, cmp.Or(statedUnit, usualUnit))
	if err != nil {
		return nil, nil, err
	}
	_, isClock := clockFormat(cells[0].text)
	isNumber := !strings.Contains(cells[0].text, ":")
	switch {
	case isClock:
		times, notes, err = unwrapClock(cells, times, statedUnit)
		if err != nil {
			return nil, nil, err
		}
	case isNumber && statedUnit == 0 && couldBeSerialDates(cells, times):
		return nil, nil, fmt.Errorf("line %d: the timestamp %.40q could be a spreadsheet's count of days, or seconds; "+
			"give --trace-time-unit day, or --trace-time-unit s", cells[0].line, cells[0].text)
	case isNumber && statedUnit == 0:
		notes = append(notes, assumedUnitNote(span(times)))
	}
	return times, append(notes, resolutionNotes(times)...), nil
}

func assumedUnitNote(span time.Duration) string {
	return fmt.Sprintf("its timestamps name no unit, and are taken to span %s; if that is wrong, give --trace-time-unit",
		span.Round(time.Millisecond))
}

// resolutionNotes warn of timestamps that a spreadsheet has rounded, as it does when it shows a date with its minutes only.
func resolutionNotes(times []time.Duration) []string {
	if len(times) > 2 && span(times) == 0 {
		return []string{"all its timestamps are equal, so every request arrives at once unless --rate is given"}
	}
	distinct := slices.Compact(slices.Sorted(slices.Values(times)))
	if 2*len(distinct) > len(times) || len(distinct) < 2 {
		return nil
	}
	for i := 1; i < len(distinct); i++ {
		if distinct[i]-distinct[i-1] < time.Minute {
			return nil
		}
	}
	return []string{"its timestamps seem rounded to a minute or more, so its requests arrive in bursts; save the column with its seconds"}
}

// parseInOneFormat reads all timestamps in one format, because a single cell such as 1,500 or 01/02/2024 10:00 can be read in several.
// If two formats fit the whole column, it prefers the one that keeps the rows in order, and then the one with the shorter span.
func parseInOneFormat(cells []cell, unit time.Duration) (times []time.Duration, notes []string, err error) {
	formats := []timeFormat{
		numberFormat(pointNumber, strings.NewReplacer(",", ""), unit),
		numberFormat(commaNumber, strings.NewReplacer(".", "", ",", "."), unit),
		clockFormat,
		dateFormat(monthFirstDates),
		dateFormat(dayFirstDates),
	}
	var readings [][]time.Duration
	mostParsed := 0
	for _, parse := range formats {
		var reading []time.Duration
		for _, c := range cells {
			at, ok := parse(c.text)
			if !ok {
				break
			}
			reading = append(reading, at)
		}
		mostParsed = max(mostParsed, len(reading))
		if len(reading) == len(cells) {
			readings = append(readings, reading)
		}
	}
	if readings == nil {
		bad := cells[mostParsed]
		return nil, nil, fmt.Errorf(
			"line %d: the timestamp %.40q is neither a number nor a date with a time, in the spelling of the rows above it", bad.line, bad.text)
	}
	slices.SortStableFunc(readings, likelierFirst)
	times = readings[0]
	other := readings[len(readings)-1]
	if span(other) != span(times) && slices.IsSorted(other) == slices.IsSorted(times) {
		const twoWays = "its timestamps can be read in two ways, and are taken to span %s and not %s"
		notes = append(notes, fmt.Sprintf(twoWays, span(times), span(other)))
	}
	return times, notes, nil
}

// couldBeSerialDates reports whether times that were read as seconds could be dates that lost their format in a spreadsheet, which counts
// days from 1900. Those lie between the years 2000 and 2050, within a year of each other, and have fractions. A time of day without a date
// becomes a long fraction of one day.
func couldBeSerialDates(cells []cell, times []time.Duration) bool {
	const year2000, year2050, year = 36_526 * time.Second, 54_789 * time.Second, 366 * time.Second
	if slices.Max(times) < time.Second {
		return times[0] > 0 && slices.ContainsFunc(cells, func(c cell) bool { return len(c.text) >= len("0.760949") })
	}
	hasFraction := func(at time.Duration) bool { return at%time.Second != 0 }
	return times[0] >= year2000 && times[0] < year2050 && span(times) < year && slices.ContainsFunc(times, hasFraction)
}

func span(times []time.Duration) time.Duration { return slices.Max(times) - slices.Min(times) }

func likelierFirst(a, b []time.Duration) int {
	aInOrder, bInOrder := slices.IsSorted(a), slices.IsSorted(b)
	switch {
	case aInOrder == bInOrder:
		return cmp.Compare(span(a), span(b))
	case aInOrder:
		return -1
	default:
		return 1
	}
}
