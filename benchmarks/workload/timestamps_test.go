package workload_test

import (
	"fmt"
	"slices"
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

// table returns a trace with a request at each of the timestamps, which have spaces between them.
func table(timestamps string) string {
	return "timestamp;input_tokens;output_tokens\n" + strings.ReplaceAll(timestamps, " ", ";1;1\n") + ";1;1\n"
}

// objects returns a JSON trace with a request of 40 tokens at each of the timestamps. Each also has the given fields.
func objects(timestamps, fields string) (text string) {
	for timestamp := range strings.FieldsSeq(timestamps) {
		text += fmt.Sprintf(`{%s "timestamp": %s, "input_length": 40, "output_length": 1}`+"\n", fields, timestamp)
	}
	return text
}

func TestTimesThatLostTheirHourDayOrUnitGiveTheRightArrivals(t *testing.T) {
	const bailian = `"chat_id": 7, "parent_chat_id": -1, "hash_ids": [1, 2, 3],`
	// The error value is in a column that is not read, so its row counts.
	const commented = "model,timestamp,input_tokens,output_tokens\n# a, b\n#N/A,1,1,1\n########\n#x,2,1,1\nx,3,1,1\n"
	for _, c := range []struct {
		name, trace string
		spec        workload.Spec
		want, note  string
	}{
		{"mm:ss.0 across an hour", table("59:58.5 59:59.5 00:01.0"), workload.Spec{}, "0s 1s 2.5s", "start again with each hour"},
		{"with a decimal comma", table("59:58,5 59:59,5 00:01,0"), workload.Spec{}, "0s 1s 2.5s", ""},
		{"newest first", table("00:01.0 59:59.5 59:58.5"), workload.Spec{}, "0s 1s 2.5s", "are sorted"},
		{"a little out of order", table("59:58.5 00:01.0 59:59.5"), workload.Spec{}, "0s 1s 2.5s", "are sorted"},
		{
			"across two hours", table("50:00.0 05:00.0 20:00.0 35:00.0 50:00.0 05:00.0"), workload.Spec{},
			"0s 15m0s 30m0s 45m0s 1h0m0s 1h15m0s", "",
		},
		{"across midnight", table("23:59:58.5 23:59:59.5 0:00:01"), workload.Spec{}, "0s 1s 2.5s", "start again with each day"},
		{"elapsed hours", table("25:00:00 1:00:00"), workload.Spec{}, "0s 24h0m0s", ""},
		{"minutes or hours", table("18:15 18:16"), workload.Spec{}, "0s 1s", "--trace-time-unit min"},
		{"hours and minutes", table("23:59 0:01"), workload.Spec{TimeUnit: "min"}, "0s 2m0s", ""},
		{"serial dates", table("45246.75 45246.7500115741"), workload.Spec{TimeUnit: "day"}, "0s 1s", ""},
		{"serial dates after 2026", table("47000,5 47000,75"), workload.Spec{TimeUnit: "day"}, "0s 6h0m0s", ""},
		{"seconds that look like them", table("45246.75 45247"), workload.Spec{TimeUnit: "s"}, "0s 250ms", ""},
		{"whole seconds", table("45246 45247"), workload.Spec{}, "0s 1s", "name no unit"},
		{
			"whole minutes", table("2023-11-16T18:05 2023-11-16T18:05 2023-11-16T18:06 2023-11-16T18:06"), workload.Spec{},
			"0s 0s 1m0s 1m0s", "rounded to a minute",
		},
		{"Mooncake as a table", "timestamp,input_length,output_length,hash_ids\n0,1,1,[1]\n1500,1,1,[2]\n", workload.Spec{}, "0s 1.5s", ""},
		{"Qwen-Bailian", objects("0 2 61.114", bailian), workload.Spec{}, "0s 2s 1m1.114s", "taken to span 1m1.114s"},
		{"Unix seconds", objects("1700000000 1700000001.5", ""), workload.Spec{}, "0s 1.5s", ""},
		{"Unix milliseconds", objects("1700000000000 1700000001500.25", ""), workload.Spec{}, "0s 1.5s", ""},
		{"Mooncake with fractions", objects("0 1500.25", `"hash_ids": [1],`), workload.Spec{}, "0s 1.5s", ""},
		{"stated", objects("0 1.5", `"hash_ids": [1, 2],`), workload.Spec{TimeUnit: "s", BlockTokens: 32}, "0s 1.5s", ""},
		{"comments", commented, workload.Spec{}, "0s 2s", "3 of its rows"},
	} {
		source, err := read(t, c.trace, c.spec)
		if err != nil {
			t.Errorf("%s: %v", c.name, err)
			continue
		}
		var got []string
		for _, r := range source.Generate(0, 0, 0) {
			got = append(got, r.At.Round(time.Millisecond).String())
		}
		if notes := strings.Join(source.Notes, " "); strings.Join(got, " ") != c.want || !strings.Contains(notes, c.note) {
			t.Errorf("%s: the arrivals are %s, want %s; the notes are %q", c.name, got, c.want, notes)
		}
	}
}

func TestWhatASpreadsheetLeftInDoubtIsRefusedWithItsLine(t *testing.T) {
	doubtful := map[string][]string{
		table("45246.76 45246.77"):             {"line 2", "--trace-time-unit day"},
		table("45246,76 45246,77"):             {"line 2", "--trace-time-unit day"},
		table("0.760949074 0.760960648"):       {"line 2", "--trace-time-unit day"},
		table("10:00.0 50:00.0 20:00.0"):       {"line 3", "which hour"},
		objects("0 1.5", ""):                   {"line 2", "--trace-time-unit s"},
		objects("0", `"hash_ids": [1, 2, 3],`): {"line 1", "such as 16", "--trace-block-size"},
		"input_tokens,output_tokens\n#N/A,1\n": {"line 2", "input_tokens", "#N/A"},
	}
	for _, value := range []string{"#N/A", "#n/a", "########", "#VALUE!", "#DIV/0!", "#NAME?", "#NV", "#¡REF!", "#Н/Д"} {
		doubtful[table("1 "+value+" 3")] = []string{"line 3", value, "spreadsheet"}
	}
	for trace, want := range doubtful {
		_, err := read(t, trace, workload.Spec{})
		testkit.WantError(t, err, want...)
	}
}

func TestStatedUnitsMustApply(t *testing.T) {
	for want, c := range map[string]struct {
		trace string
		spec  workload.Spec
	}{
		"ns, us, ms":            {table("1"), workload.Spec{TimeUnit: "weeks"}},
		"cannot be in the unit": {table("1:00:00"), workload.Spec{TimeUnit: "ms"}},
		"called timestamp":      {"input_tokens,output_tokens\n1,1\n", workload.Spec{TimeUnit: "s"}},
		"block_size is 64":      {`{"block_size": 64, "requests": []}`, workload.Spec{BlockTokens: 16}},
	} {
		_, err := read(t, c.trace, c.spec)
		testkit.WantError(t, err, want)
	}
}

func TestQwenBailiansBlocksHave16Tokens(t *testing.T) {
	requests := testkit.Must(read(t, objects("0", `"chat_id": 0, "hash_ids": [1, 2, 3],`)+objects("1", `"chat_id": 1, "hash_ids": [1, 4, 5],`),
		workload.Spec{})).Generate(0, 0, 0)
	a, b := requests[0].Tokens(0, 1), requests[1].Tokens(0, 1)
	if len(a) != 40 || !slices.Equal(a[:16], b[:16]) || slices.Equal(a[16:24], b[16:24]) {
		t.Errorf("want 16 shared tokens of 40, in %d and %d", a, b)
	}
}
