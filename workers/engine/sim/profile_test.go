package sim

import (
	"reflect"
	"strings"
	"testing"

	"github.com/baton/baton/services/testkit"
)

func TestEmbeddedProfilesOpen(t *testing.T) {
	for name := range strings.SplitSeq(embeddedNames(), ", ") {
		info := open(Config{Profile: testkit.Must(LoadProfile(name))}).Info()
		if !strings.HasPrefix(info.Placement, "simulated "+name+" (") || !info.Simulated || info.Capacity.GetContextTokens() != 131072 {
			t.Errorf("%s has %+v", name, info)
		}
	}
	_, err := LoadProfile("h100")
	testkit.WantError(t, err, `no sim profile "h100"`, "h100-1b, h100-8b, instant")
}

func TestAFileSavedOnWindowsReadsTheSame(t *testing.T) {
	content := "\ufeff" + strings.ReplaceAll(string(testkit.Must(embeddedText(DefaultProfile))), "\n", "\r\n")
	got := testkit.Must(LoadProfile(write(t, t.TempDir(), DefaultProfile+".yml", content)))
	want := testkit.Must(LoadProfile(DefaultProfile))
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestBadProfilesNameTheLine(t *testing.T) {
	const head = "version: 1\nbase: instant\n"
	dir := t.TempDir()
	write(t, dir, "large.jsonl", "[1]\n[259]")
	write(t, dir, "words.jsonl", "one two")
	write(t, dir, "empty.jsonl", "[]")
	for content, want := range map[string]string{
		"# nothing":                             "it is empty",
		"- 1":                                   "line 1: there is no version",
		"future: 1\nversion: 2":                 `line 2: this Baton reads version 1, not "2"`,
		"version: 1\nmodel: m":                  "line 1: a profile lacks context",
		"version: 1\nbase: p.yaml":              "line 2: base must be one of",
		head + "contxt: 64":                     `line 3: a profile has no key "contxt"`,
		head + "model: a\nmodel: b":             "line 4: model is given twice",
		head + "model:":                         "line 3: model must be a name",
		head + "context: 100.5":                 "line 3: context must be a whole number",
		head + "vocabulary: 1e12":               "line 3: vocabulary must be a whole number from 259",
		head + "agreement: NaN":                 "line 3: agreement must be a number from 0 to 1",
		head + "decode: fast":                   "line 3: decode must be a mapping",
		head + "decode:\n  call_seconds: -1":    "line 4: call_seconds must be a number",
		head + "decode:\n  call_seconds: 6ms":   `not "6ms"`,
		head + "prefill:\n  pair_seconds: 1.06": "line 4: pair_seconds must be a number",
		head + "prefill:\n  batch: 100":         "line 4: batch must be a multiple of 64",
		head + "---\ncontext: 64":               "line 3: a second document",
		head + "\tcontext: 64":                  "line ",
		head + "replay: absent.jsonl":           "line 3: replay: open",
		head + "replay: large.jsonl":            "token id 259",
		head + "replay: words.jsonl":            "line 1 of",
		head + "replay: empty.jsonl":            "has no tokens",
	} {
		_, err := LoadProfile(write(t, dir, "p.yaml", content))
		testkit.WantError(t, err, "p.yaml", want)
	}
}
