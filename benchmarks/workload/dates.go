package workload

import (
	"cmp"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
)

// dateTime splits a lower-case timestamp into its date, its time of day and its offset from UTC.
// A zone's name is accepted but not used, since such names are ambiguous and a trace needs only the differences between its times.
var dateTime = regexp.MustCompile(`^(?P<date>.+?)(?: at |[ t:-])` +
	`(?P<hour>\d\d?):(?P<minute>\d\d?)(?::(?P<second>\d\d?)(?:[.,:](?P<fraction>\d+))?)?(?: ?(?P<half>[ap]m))?` +
	zoneName + `(?: ?(?P<sign>[+-])(?P<offsetHours>\d\d?):?(?P<offsetMinutes>\d\d)?)?` + zoneName +
	// ctime puts the year last. Mail, JavaScript and Java end with the zone's name in brackets, and Go with a monotonic clock reading.
	`(?P<year> \d{4})?(?: \(.*\)|\[.*\]| m=\S+)?$`)

// zoneName matches an optional "z", "cet" or "europe/berlin", or the "+04" that Go prints for a zone without a name.
const zoneName = `(?: ?[a-z]{1,5}| [a-z]+/[a-z_/]+| [+-]\d\d)??`

// These are layouts for time.Parse, of a date whose fields are separated by single spaces.
var (
	unambiguousDates = []string{"2006 1 2", "Jan 2 2006", "2 Jan 2006", "2006 Jan 2", "Jan 2 06", "2 Jan 06", "20060102", "060102"}
	monthFirstDates  = slices.Concat([]string{"1 2 2006", "1 2 06"}, unambiguousDates)
	dayFirstDates    = slices.Concat([]string{"2 1 2006", "2 1 06"}, unambiguousDates)
)

// parseDateTime reads a date with a time of day, as logs, databases and spreadsheets write it. Without an offset, it is in UTC.
func parseDateTime(text string, dateLayouts []string) (time.Time, bool) {
	// Most traces have one of these two forms, and time.Parse reads them many times faster than the regular expression does.
	for _, layout := range []string{time.DateTime, time.RFC3339} {
		if at, err := time.Parse(layout, text); err == nil {
			return at, true
		}
	}
	match := dateTime.FindStringSubmatch(strings.Join(strings.Fields(strings.ToLower(text)), " "))
	if match == nil {
		return time.Time{}, false
	}
	field := func(name string) string { return match[dateTime.SubexpIndex(name)] }
	number := func(name string) int {
		value, _ := strconv.Atoi(field(name)) // a field that is absent is 0
		return value
	}
	hour, minute, second := number("hour"), number("minute"), number("second")
	if hour > 23 || minute > 59 || second > 59 {
		return time.Time{}, false
	}
	switch {
	case field("half") == "pm" && hour < 12:
		hour += 12
	case field("half") == "am" && hour == 12:
		hour = 0
	}
	fraction, _ := time.ParseDuration("0." + cmp.Or(field("fraction"), "0") + "s")
	offsetMinutes := 60*number("offsetHours") + number("offsetMinutes")
	if field("sign") == "-" {
		offsetMinutes = -offsetMinutes
	}
	midnight, ok := parseDate(field("date")+field("year"), dateLayouts)
	seconds := 3600*hour + 60*(minute-offsetMinutes) + second
	return midnight.Add(time.Duration(seconds)*time.Second + fraction), ok
}

var weekdays = []string{"mon", "tue", "wed", "thu", "fri", "sat", "sun"}

// parseDate reads a lower-case date, whatever separates its fields.
func parseDate(text string, layouts []string) (time.Time, bool) {
	isSeparator := func(r rune) bool { return (r < 'a' || r > 'z') && (r < '0' || r > '9') }
	var fields []string
	for field := range strings.FieldsFuncSeq(text, isSeparator) {
		abbreviation := field[:min(3, len(field))]
		switch {
		case unicode.IsDigit(rune(field[0])):
			fields = append(fields, strings.TrimRight(field, "stndrh")) // as in 1st, 2nd, 3rd and 4th
		case !slices.Contains(weekdays, abbreviation):
			fields = append(fields, abbreviation)
		}
	}
	text = strings.Join(fields, " ")
	for _, layout := range layouts {
		if date, err := time.Parse(layout, text); err == nil {
			return date, true
		}
	}
	return time.Time{}, false
}
