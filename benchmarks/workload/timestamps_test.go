package workload_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/services/testkit"
)

// readAfter reads a trace of two rows, and returns how long after the first timestamp the second one is.
func readAfter(t *testing.T, first, second string) (time.Duration, error) {
	source, err := read(t, fmt.Sprintf("timestamp\tinput_tokens\toutput_tokens\n%s\t1\t1\n%s\t1\t1\n", first, second), workload.Spec{})
	if err != nil {
		return 0, err
	}
	return source.Generate(0, 0, 0)[1].At, nil
}

func TestDatesAreReadAsProgramsWriteThem(t *testing.T) {
	const reference = "2023-11-16 18:00:00"
	const minutes, seconds, millis = 5 * time.Minute, 5*time.Minute + 6*time.Second, 5*time.Minute + 6500*time.Millisecond
	for _, c := range []struct {
		writer, text string
		want         time.Duration
	}{
		{"SQL", "2023-11-16 18:05:06", seconds},
		{"SQL Server and Azure", "2023-11-16 18:05:06.5000000", millis},
		{"SQL Server's datetimeoffset", "2023-11-16 19:05:06.5000000 +01:00", millis},
		{"SQL Server's default", "Nov 16 2023  6:05PM", minutes},
		{"PostgreSQL", "2023-11-16 19:05:06.5+01", millis},
		{"PostgreSQL in India", "2023-11-16 23:35:06+05:30", seconds},
		{"PostgreSQL's own style", "Thu Nov 16 18:05:06.5 2023", millis},
		{"BigQuery", "2023-11-16 18:05:06.500000 UTC", millis},
		{"Trino, whose zone name is not used", "2023-11-16 18:05:06.500 Europe/London", millis},
		{"Java's ZonedDateTime", "2023-11-16T19:05:06.5+01:00[Europe/Berlin]", millis},
		{"Snowflake", "2023-11-16 10:05:06.500 -0800", millis},
		{"MySQL's log", "231116 18:05:06", seconds},
		{"Oracle", "16-Nov-23 18:05:06", seconds},
		{"Oracle, with the century", "16-Nov-2023 18:05:06", seconds},
		{"pandas", "2023-11-16 18:05:06.500000+00:00", millis},
		{"Python's logging", "2023-11-16 18:05:06,500", millis},
		{"RFC 3339", "2023-11-16T18:05:06.5Z", millis},
		{"RFC 3339 with an offset", "2023-11-16T10:05:06-08:00", seconds},
		{"ISO 8601 without a zone", "2023-11-16T18:05:06", seconds},
		{"ISO 8601 with a short offset", "2023-11-16T19:05:06.500+0100", millis},
		{"ISO 8601 with a comma", "2023-11-16T18:05:06,5Z", millis},
		{"ISO 8601 without seconds", "2023-11-16T18:05", minutes},
		{"a colon before the milliseconds", "2023-11-16T19:05:06:500+0100", millis},
		{".NET's universal form", "2023-11-16 18:05:06Z", seconds},
		{"Go", "2023-11-16 19:05:06.5 +0100 CET", millis},
		{"Go, in a zone without a name", "2023-11-16 22:05:06.5 +0400 +04", millis},
		{"Go, with a monotonic reading", "2023-11-16 18:05:06.5 +0000 UTC m=+0.000000001", millis},
		{"Go's log and nginx's errors", "2023/11/16 18:05:06", seconds},
		{"Apache's and nginx's access logs", "16/Nov/2023:19:05:06 +0100", seconds},
		{"HTTP", "Thu, 16 Nov 2023 18:05:06 GMT", seconds},
		{"RFC 850", "Thursday, 16-Nov-23 18:05:06 GMT", seconds},
		{"mail", "Thu, 16 Nov 2023 19:05:06 +0100 (CET)", seconds},
		{"ctime", "Thu Nov 16 18:05:06 2023", seconds},
		{"date and Java", "Thu Nov 16 18:05:06 UTC 2023", seconds},
		{"date, in a US locale", "Thu 16 Nov 2023 06:05:06 PM UTC", seconds},
		{"Ruby", "Thu Nov 16 19:05:06 +0100 2023", seconds},
		{"JavaScript", "Thu Nov 16 2023 19:05:06 GMT+0100 (Central European Standard Time)", seconds},
		{"JavaScript, in a US locale", "11/16/2023, 6:05:06 PM", seconds},
		{"Java, in a US locale", "Nov 16, 2023 6:05:06 PM", seconds},
		{"Redis", "16 Nov 2023 18:05:06.500", millis},
		{"Boost", "2023-Nov-16 18:05:06", seconds},
		{"Exif", "2023:11:16 18:05:06", seconds},
		{"Excel in the US", "11/16/2023 18:05", minutes},
		{"Excel in the US, with a short year", "11/16/23 6:05 PM", minutes},
		{"Excel in Britain", "16/11/2023 18:05:06", seconds},
		{"Excel in Germany", "16.11.2023 18:05:06,5", millis},
		{"Excel in Germany, with a short year", "16.11.23 18:05", minutes},
		{"Excel in the Netherlands", "16-11-2023 18:05", minutes},
		{"Excel in Japan", "2023/11/16 18:05", minutes},
		{"Excel in Canada", "2023-11-16 6:05:06 PM", seconds},
		{"Excel in China", "2023年11月16日 18:05:06", seconds},
		{"a long date", "November 16, 2023 at 6:05pm", minutes},
		{"a long date in Britain", "16 November 2023, 18:05", minutes},
		{"a long date with an ordinal", "November 16th, 2023 18:05:06", seconds},
		{"no leading zeros", "2023-11-17 1:5:6", 7*time.Hour + seconds},
		{"midnight", "11/17/2023 12:05:06 AM", 6*time.Hour + seconds},
		{"noon", "11/17/2023 12:05:06 PM", 18*time.Hour + seconds},
	} {
		got, err := readAfter(t, reference, c.text)
		if err != nil || got != c.want {
			t.Errorf("%s: %q is read as %s after %s, want %s (%v)", c.writer, c.text, got, reference, c.want, err)
		}
	}
}

func TestWhatIsNoDateWithATimeIsRefused(t *testing.T) {
	for _, text := range []string{
		"2023-11-17", "2023-11-31 18:05:06", "2023-11-16 25:05:06", "2023-11-16 18:65:06", "13/13/2023 18:05", "1969-11-16 18:05:06",
		"Nov 16 18:05:06", "soon 18:05:06",
	} {
		_, err := readAfter(t, "2023-11-16 18:00:00", text)
		testkit.WantError(t, err, "line 3", text)
	}
}

func TestAColumnThatFitsBothDayOrdersTakesTheShorterSpan(t *testing.T) {
	for _, pair := range [][2]string{{"01/02/2024 10:00", "02/02/2024 10:00"}, {"02/01/2024 10:00", "02/02/2024 10:00"}} {
		if got := testkit.Must(readAfter(t, pair[0], pair[1])); got != 24*time.Hour {
			t.Errorf("%q span %s", pair, got)
		}
	}
}

func TestNumbersThatCouldBeSpreadsheetDatesGetANote(t *testing.T) {
	for rows, wantNote := range map[string]bool{"45246.76,1,1\n45246.77,1,1\n": true, "45246,1,1\n45247,1,1\n": false, "5.5,1,1\n": false} {
		source := testkit.Must(read(t, "timestamp,input_tokens,output_tokens\n"+rows, workload.Spec{}))
		if got := strings.Contains(strings.Join(source.Notes, ""), "day numbers"); got != wantNote {
			t.Errorf("%q has the notes %q", rows, source.Notes)
		}
	}
}
