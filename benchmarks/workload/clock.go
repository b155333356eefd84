package workload

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"
)

// clockTime matches h:mm:ss or mm:ss.
var clockTime = regexp.MustCompile(`^(?:(\d{1,3}):)?(\d{1,2}):(\d\d(?:\.\d+)?)$`)

func clockFormat(text string) (time.Duration, bool) {
	match := clockTime.FindStringSubmatch(strings.Replace(text, ",", ".", 1))
	if match == nil {
		return 0, false
	}
	at, err := time.ParseDuration("0" + match[1] + "h" + match[2] + "m" + match[3] + "s")
	return at, err == nil
}

// unwrapClock restores what a column of clock times has lost. A spreadsheet saves 18:59:59.5 as 59:59.5, so such a column starts again
// every hour, as a time of day does at midnight. If statedUnit is a minute, a cell such as 15:46 has hours and minutes.
func unwrapClock(cells []cell, times []time.Duration, statedUnit time.Duration) (_ []time.Duration, notes []string, _ error) {
	period, periodName := day, "day"
	hasThreeFields := slices.ContainsFunc(cells, func(c cell) bool { return strings.Count(c.text, ":") == 2 })
	switch {
	case !hasThreeFields && statedUnit == time.Minute:
		for i := range times {
			times[i] *= 60
		}
	case statedUnit != 0 && statedUnit != time.Second:
		return nil, nil, fmt.Errorf("line %d: the timestamp %.40q cannot be in the unit of --trace-time-unit", cells[0].line, cells[0].text)
	case !hasThreeFields:
		period, periodName = time.Hour, "hour"
		note := "its timestamps are taken as minutes and seconds, in which a pause of an hour or more does not show"
		hasFraction := func(at time.Duration) bool { return at%time.Second != 0 }
		if statedUnit == 0 && slices.Max(times) < 24*time.Minute && !slices.ContainsFunc(times, hasFraction) {
			note += "; if they are hours and minutes, give --trace-time-unit min"
		}
		notes = append(notes, note)
	}
	// A column that passes its period, as 25:00:00 does, counts elapsed time and never starts again.
	if slices.IsSorted(times) || slices.Max(times) >= period {
		return times, notes, nil
	}
	unwrapped := slices.Clone(times)
	wraps := false
	for i := 1; i < len(times); i++ {
		// Each row is taken to be as near to the row above as it can be, so the rows may also be a little out of order, or newest first.
		step := times[i] - times[i-1]
		nearest := step - step.Round(period)
		if nearest.Abs() > period/4 {
			return nil, nil, fmt.Errorf("line %d: the timestamp %.40q follows %.40q, and neither says which %s it is in; "+
				"save the column with its dates, as yyyy-mm-dd hh:mm:ss.000", cells[i].line, cells[i].text, cells[i-1].text, periodName)
		}
		wraps = wraps || nearest != step
		unwrapped[i] = unwrapped[i-1] + nearest
	}
	if wraps {
		notes = append(notes, fmt.Sprintf("its timestamps start again with each %s, and are taken to span %s", periodName, span(unwrapped)))
	}
	return unwrapped, notes, nil
}
