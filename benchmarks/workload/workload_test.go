package workload_test

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"
	"gonum.org/v1/gonum/stat"
	"pgregory.net/rapid"

	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/services/testkit"
)

func read(t testing.TB, content string, spec workload.Spec) (*workload.Source, error) {
	spec.Trace = filepath.Join(t.TempDir(), "trace")
	testkit.Check(t, os.WriteFile(spec.Trace, []byte(content), 0o600))
	return workload.Open(spec)
}

func describe(requests []workload.Request) (text string) {
	for _, r := range requests {
		text += fmt.Sprintf("%s %d %d;", r.At, r.Input, r.Output)
	}
	return text
}

func lengths(text string) (l workload.Lengths) {
	testkit.Must(l, l.UnmarshalText([]byte(text)))
	return l
}

const azure = "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.50,1374,44\n2023-11-16 18:15:48.00,96,109\n"

func TestTracesReadAsPeopleSaveThem(t *testing.T) {
	var zipped bytes.Buffer
	zipper := gzip.NewWriter(&zipped)
	testkit.Must(zipper.Write([]byte(azure)))
	testkit.Check(t, zipper.Close())
	utf16 := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder()
	for name, content := range map[string]string{
		"Azure":        azure,
		"Windows":      "\ufeff" + strings.ReplaceAll(azure, "\n", "\r\n"),
		"old Mac":      strings.ReplaceAll(azure, "\n", "\r"),
		"UTF-16":       testkit.Must(utf16.String(strings.ReplaceAll(azure, ",", "\t"))),
		"gzip":         zipped.String(),
		"titles":       "Our \"trace, of November\n\n,,\n" + strings.ToLower(azure) + ",,\n\n",
		"German":       "Timestamp;Context Tokens;Generated Tokens\n16.11.2023 18:15:46,5;1.374;44\n16.11.2023 18:15:48;96;109\n",
		"American":     "timestamp,context_tokens,generated_tokens\n11/16/2023 6:15:46.5 PM,\"1,374\",44\n11/16/2023 6:15:48 PM,96,109\n",
		"zones":        "TIMESTAMP|ContextTokens|GeneratedTokens\n2023-11-16T18:15:46.5Z|1374|44\n2023-11-16T19:15:48+01:00|96.0|109\n",
		"out of order": "TIMESTAMP,ContextTokens,GeneratedTokens\n18:15:48,96,109\n18:15:46.5,1374,44\n",
		"BurstGPT": "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n" +
			"5,GPT-4,1374,44,1418,API log\n6,GPT-4,7,0,7,API log\n6.5,ChatGPT,96,109,205,API log\n",
		"Mooncake": `{"timestamp": 0, "input_length": 1374, "output_length": 44, "hash_ids": [0, 1, 2]}` + "\n\n" +
			`{"Timestamp": 1500, "Input_Length": 96, "output_length": "109", "hash_ids": [3]}`,
		"units": "arrival_time_ms,input_tokens,output_tokens\n0,1374,44\n1500,96,109",
		"seconds": `{"timestamp_s": 1, "input_length": 1374, "output_length": 44} ` +
			`{"timestamp_s": 2.5, "input_length": 96, "output_length": 109}`,
		"a list": `[{"timestamp": 0, "input_length": 1374, "output_length": 44},` + "\n" +
			`{"timestamp": 1500, "input_length": 96, "output_length": 109}]`,
	} {
		source, err := read(t, content, workload.Spec{})
		if err != nil {
			t.Errorf("%s: %v", name, err)
			continue
		}
		if got := describe(source.Generate(0, 0, 0)); got != "0s 1374 44;1.5s 96 109;" {
			t.Errorf("%s reads as %s", name, got)
		}
	}
}

func TestAFaultyTraceNamesItsLineAndCause(t *testing.T) {
	const row = `{"timestamp": 5, "input_length": 513, "output_length": 1, "hash_ids": [0, 1]}` + "\n"
	for content, want := range map[string][]string{
		"":                                         {"no requests"},
		"a,b\n1,2\n":                               {"line 1", "ContextTokens"},
		"PK\x03\x04\x00":                           {"not text"},
		azure + "2023-11-16 18:15:49,many,1\n":     {"line 4", "ContextTokens", "many"},
		azure + "2023-11-16 18:15:49,-5,1\n":       {"line 4", "-5"},
		azure + "2023-11-16 18:15:49,1,374,1\n":    {"line 4", "4 values"},
		azure + "2023-11-16 18:15:49,1\n":          {"line 4", "2 values"},
		"x\n" + azure + "\nsoon,1,1\n":             {"line 6", "soon"},
		row + "{}\n":                               {"line 2", "input_length"},
		row + row + `{"timestamp": 5`:              {"line 3"},
		row + strings.Replace(row, ", 1]", "]", 1): {"line 2", "1 hash_ids"},
	} {
		for _, lineEnd := range []string{"\n", "\r\n", "\r"} {
			_, err := read(t, strings.ReplaceAll(content, "\n", lineEnd), workload.Spec{})
			testkit.WantError(t, err, want...)
		}
	}
}

func TestNoDamageToATracePanics(t *testing.T) {
	const shareGPT = `[{"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}]`
	testkit.Property(t, func(r *rapid.T) {
		content := []byte(rapid.SampledFrom([]string{azure, shareGPT}).Draw(r, "file"))
		for range rapid.IntRange(1, 4).Draw(r, "changes") {
			content[rapid.IntRange(0, len(content)-1).Draw(r, "at")] = rapid.SampledFrom([]byte("\n,;\"0-e{[] ")).Draw(r, "byte")
		}
		if source, err := read(t, string(content), workload.Spec{}); err == nil {
			for _, request := range source.Generate(0, 0, 0) {
				if request.At < 0 || request.Output < 1 || len(request.Tokens(0, 1)) != request.Input {
					r.Fatalf("%q gives %+v", content, request)
				}
			}
		}
	})
}

func TestScaledTracesKeepTheirSharedPrefixes(t *testing.T) {
	const trace = `{"timestamp": 0, "input_length": 1030, "output_length": 10, "hash_ids": [0, 1, 2]}
		{"timestamp": 4000, "input_length": 700, "output_length": 300, "hash_ids": [0, 3]}`
	requests := testkit.Must(read(t, trace, workload.Spec{Speed: 4, LengthScale: 0.5, MaxOutput: 100})).Generate(0, 0, 0)
	a, b := requests[0].Tokens(0, 7), requests[1].Tokens(0, 7)
	if got := describe(requests); got != "0s 515 5;1s 350 100;" || !slices.Equal(a[:256], b[:256]) || slices.Equal(a[256:264], b[256:264]) {
		t.Errorf("the requests are %s, or share another prefix", got)
	}
	if slices.Equal(a[:8], requests[0].Tokens(0, 8)[:8]) {
		t.Error("another salt begins alike")
	}
}

func TestShareGPTKeepsItsText(t *testing.T) {
	const file = `[{"conversations": []}, {"conversations": [{"from": "human", "value": "Why is it?"}, {"from": "gpt", "value": "Because."}]}]`
	source := testkit.Must(read(t, file, workload.Spec{}))
	r := source.Generate(0, 0, 0)[0]
	keepsText := r.Chat(0)[0].Content == "Why is it?" && strings.HasSuffix(r.Chat(1)[0].Content, "\nWhy is it?")
	if !source.HasText() || source.Timed() || r.Output != 2 || !keepsText {
		t.Errorf("it reads as %+v", r)
	}
	testkit.WantText(t, strings.Join(source.Notes, ""), "1 of its rows")
}

func TestArrivalsHaveTheirRateAndBurstiness(t *testing.T) {
	for _, burst := range []float64{0, 1, 3} {
		requests := testkit.Must(workload.Open(workload.Spec{Burst: burst, Requests: 20_000})).Generate(50, 0, 0)
		var gaps []float64
		for i := range requests[1:] {
			gaps = append(gaps, (requests[i+1].At - requests[i].At).Seconds())
		}
		if mean, deviation := stat.MeanStdDev(gaps, nil); math.Abs(mean*50-1) > 1e-6 || math.Abs(deviation/mean-burst) > 0.05*burst+1e-6 {
			t.Errorf("at burst %g the gaps are %g ± %g", burst, mean, deviation)
		}
	}
	got := testkit.Must(workload.Open(workload.Spec{Burst: 1, Seconds: 10})).Generate(5, 0, 0)
	if len(got) != 50 || got[49].At > 10*time.Second {
		t.Errorf("10 s have %d requests", len(got))
	}
}

func TestPresetsAreSeeded(t *testing.T) {
	for preset := range strings.FieldsSeq(strings.NewReplacer(",", "", " and", "").Replace(workload.Presets)) {
		generate := func(seed uint64, repeat int) []workload.Request {
			return testkit.Must(workload.Open(workload.Spec{Preset: preset, Burst: 1, Seed: seed})).Generate(2, repeat, 60)
		}
		first := generate(1, 0)
		repeatable := reflect.DeepEqual(first, generate(1, 0))
		if !repeatable || describe(first) == describe(generate(2, 0)) || describe(first) == describe(generate(1, 1)) {
			t.Errorf("%s does not follow its seed and repeat", preset)
		}
		if workload.SharesPrefixes(first) != (preset != "code") {
			t.Errorf("%s shares the wrong prefixes", preset)
		}
	}
}

func TestAShortRunHasTheWholeMix(t *testing.T) {
	counts := map[int]int{}
	for _, r := range testkit.Must(workload.Open(workload.Spec{Input: lengths("64*3 + 1024"), Requests: 12})).Generate(0, 0, 0) {
		counts[r.Input]++
	}
	if counts[64] != 9 || counts[1024] != 3 {
		t.Errorf("the lengths are %v", counts)
	}
	for _, bad := range []string{"", "0", "024", "9-1", "1k", "64*0", "64+", "99999999"} {
		testkit.WantError(t, new(workload.Lengths).UnmarshalText([]byte(bad)), "such as 512")
	}
}

func TestATraceThatIsCutKeepsTheRateAskedFor(t *testing.T) {
	trace := "timestamp,input_tokens,output_tokens\n"
	for i := range 100 {
		trace += fmt.Sprintf("%d,1,1\n", i*i*i)
	}
	got := testkit.Must(read(t, trace, workload.Spec{Seconds: 5})).Generate(2, 0, 0)
	if len(got) != 10 || math.Abs(workload.Rate(got)-2) > 1e-6 {
		t.Errorf("%d requests come at %g a second", len(got), workload.Rate(got))
	}
}
