package workload_test

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/services/testkit"
)

// threeTurns has blocks of 10 tokens, of which the tools fill two and the system prompt a third. Its last turn drops a block.
const threeTurns = `{"block_size": 10, "hash_id_scope": "local", "tool_tokens": 25, "system_tokens": 10,
"requests": [
{"t": 0, "in": 45, "out": 5, "hash_ids": [1, 2, 3, 4], "api_time": 2, "think_time": 0},
{"t": 6, "in": 63, "out": 6, "hash_ids": [1, 2, 3, 4, 5, 6], "api_time": 1, "think_time": 3},
{"t": 900, "in": 70, "out": 7, "hash_ids": [1, 2, 3, 4, 5, 7, 8], "api_time": 1, "think_time": 893}]}`

func readFolder(t *testing.T, spec workload.Spec, files ...string) (*workload.Source, error) {
	spec.Trace = t.TempDir()
	for i, content := range files {
		testkit.Check(t, os.WriteFile(filepath.Join(spec.Trace, fmt.Sprintf("%d.json", i)), []byte(content), 0o600))
	}
	for _, ignored := range []string{"notes.txt", "._0.json"} {
		testkit.Check(t, os.WriteFile(filepath.Join(spec.Trace, ignored), []byte("\x00"), 0o600))
	}
	return workload.Open(spec)
}

func turnsOf(t *testing.T, spec workload.Spec, files ...string) []workload.Request {
	return testkit.Must(readFolder(t, spec, files...)).Generate(0, 0, 0)
}

func describeWaits(turns []workload.Request) (text string) {
	for _, r := range turns {
		text += fmt.Sprintf("%v+%s;", r.After, r.Think)
	}
	return text
}

func sharedTokens(a, b workload.Request) int {
	x, y := a.Tokens(0, 1), b.Tokens(0, 1)
	// Two made-up tokens can be equal by chance, so only whole blocks count.
	shared := 0
	for shared+10 <= min(len(x), len(y)) && slices.Equal(x[shared:shared+10], y[shared:shared+10]) {
		shared += 10
	}
	return shared
}

func TestTurnsWaitForAnswersAndThinkTimes(t *testing.T) {
	untimed := `{"requests": [{"t": 0, "in": 1, "out": 1, "api_time": 2}, {"t": 5, "in": 1, "out": 1},
		{"t": 7, "in": 1, "out": 0}, {"t": 9, "in": 1, "out": 1, "think_time": 7}]}`
	for _, c := range []struct {
		file string
		spec workload.Spec
		want string
	}{
		{threeTurns, workload.Spec{}, "[]+0s;[1]+3s;[1]+1m0s;"},
		{threeTurns, workload.Spec{MaxThinkSeconds: 100, Speed: 2}, "[]+0s;[1]+1.5s;[1]+50s;"},
		{untimed, workload.Spec{}, "[]+0s;[1]+3s;[1]+4s;"},
	} {
		if got := describeWaits(turnsOf(t, c.spec, c.file)); got != c.want {
			t.Errorf("with %+v, the turns wait %s and not %s", c.spec, got, c.want)
		}
	}
	notes := testkit.Must(readFolder(t, workload.Spec{MaxInput: 50}, threeTurns)).Notes
	testkit.WantText(t, strings.Join(notes, "\n"), "3 turns in 1 conv", "1 think times are cut to 60 s", "new from 2 turns")
}

func TestSubAgentsRunBesideEachOtherAndTheirParentWaits(t *testing.T) {
	const file = `{"requests": [
		{"t": 0, "in": 1, "out": 1, "api_time": 2},
		{"t": 3, "type": "subagent", "requests": [
			{"t": %[1]d, "in": 1, "out": 1, "api_time": 1, "think_time": 0},
			{"t": %[2]d, "in": 1, "out": 1, "api_time": 1, "think_time": 4}]},
		{"t": 3, "type": "subagent", "requests": [{"t": %[1]d, "in": 1, "out": 1, "api_time": 20}]},
		{"t": 3, "type": "subagent", "status": "async_launched", "requests": [{"t": %[1]d, "in": 1, "out": 1}]},
		{"t": 3, "type": "subagent", "requests": []},
		{"t": 11, "in": 1, "out": 1, "api_time": 1, "think_time": 9},
		{"t": 30, "in": 1, "out": 1, "think_time": 18}]}`
	for name, origin := range map[string]int{"its own start": 0, "the conversation's": 3} {
		turns := turnsOf(t, workload.Spec{}, fmt.Sprintf(file, origin, origin+5))
		if got := describeWaits(turns); got != "[]+0s;[1]+1s;[1]+4s;[3]+1s;[4]+1s;[3 5]+2s;[3 1]+7s;" {
			t.Errorf("with a sub-agent's times from %s, the turns wait %s", name, got)
		}
		agents := make([]int, len(turns))
		for i, turn := range turns {
			agents[i] = slices.IndexFunc(turns, func(r workload.Request) bool { return r.CacheKey == turn.CacheKey })
		}
		if !slices.Equal(agents, []int{0, 1, 1, 3, 4, 0, 0}) {
			t.Errorf("the turns have the cache keys of turns %v", agents)
		}
	}
}

func TestConversationsShareOnlyWhatTheirScopeAllows(t *testing.T) {
	with := func(old, replacement string) string { return strings.Replace(threeTurns, old, replacement, 1) }
	global := with("local", "global")
	for name, c := range map[string]struct {
		first, second string
		want          int
	}{
		"tools and system prompt": {threeTurns, threeTurns, 30},
		"another system prompt":   {threeTurns, with(`"system_tokens": 10`, `"system_tokens": 11`), 20},
		"other tools":             {threeTurns, with(`"tool_tokens": 25`, `"tool_tokens": 26`), 0},
		"global hash ids":         {global, global, 60},
	} {
		turns := turnsOf(t, workload.Spec{}, c.first, c.second)
		if got := sharedTokens(turns[1], turns[4]); got != c.want || turns[1].CacheKey == turns[4].CacheKey {
			t.Errorf("%s: %d tokens are shared, under the keys %s and %s", name, got, turns[1].CacheKey, turns[4].CacheKey)
		}
	}
	const turn = `{"t": 0, "in": 20, "out": 1, "hash_ids": [1, 2]}`
	for scope, want := range map[string]int{"local": 20, "per_context": 0} {
		file := fmt.Sprintf(`{"block_size": 10, "hash_id_scope": %q, "requests": [%s, {"t": 0, "requests": [%[2]s]}]}`, scope, turn)
		if turns := turnsOf(t, workload.Spec{}, file); sharedTokens(turns[0], turns[1]) != want {
			t.Errorf("in the scope %s, a sub-agent does not share %d tokens with its parent", scope, want)
		}
	}
}

func TestTurnsShareAsManyBlocksAsTheirHashIDs(t *testing.T) {
	rapid.Check(t, func(r *rapid.T) {
		prompts := rapid.SliceOfN(rapid.SliceOfN(rapid.IntRange(1, 2), 1, 6), 2, 8).Draw(r, "hash ids")
		var entries []string
		for _, ids := range prompts {
			list := strings.ReplaceAll(fmt.Sprint(ids), " ", ",")
			entries = append(entries, fmt.Sprintf(`{"t": 0, "in": %d, "out": 1, "hash_ids": %s}`, 10*len(ids)+3, list))
		}
		tools := rapid.IntRange(0, 40).Draw(r, "tool tokens")
		file := fmt.Sprintf(`{"block_size": 10, "tool_tokens": %d, "system_tokens": 15, "requests": [%s]}`, tools, strings.Join(entries, ","))
		turns := testkit.Must(read(t, file, workload.Spec{})).Generate(0, 0, 0)
		for i, a := range prompts {
			for j, b := range prompts[:i] {
				want := 0
				for want < min(len(a), len(b)) && a[want] == b[want] {
					want++
				}
				if got := sharedTokens(turns[i], turns[j]); got != 10*want || turns[i].Input != 10*len(a)+3 {
					r.Fatalf("%v of %d tokens shares %d with %v", a, turns[i].Input, got, b)
				}
			}
		}
	})
}

func TestConversationsStartAtTheRateOfTheirTurnsAndRepeatAsNewOnes(t *testing.T) {
	turns := testkit.Must(readFolder(t, workload.Spec{Requests: 8}, threeTurns)).Generate(2, 0, 0)
	var starts []time.Duration
	for _, i := range workload.Starts(turns) {
		starts = append(starts, turns[i].At)
	}
	if !slices.Equal(starts, []time.Duration{0, 1500 * time.Millisecond, 3 * time.Second}) || math.Abs(workload.Rate(turns)-2) > 1e-9 {
		t.Errorf("the conversations start at %v", starts)
	}
	if len(turns) != 8 || sharedTokens(turns[0], turns[3]) != 0 || sharedTokens(turns[3], turns[4]) != 40 {
		t.Errorf("a second pass shares tokens with the first, or not with itself: %+v", turns)
	}
	if got := turnsOf(t, workload.Spec{Requests: 2}, threeTurns, "not read"); len(got) != 2 {
		t.Errorf("--requests 2 gives %d turns", len(got))
	}
}

func TestConversationsReadAlikeHoweverTheyAreSaved(t *testing.T) {
	want := testkit.Must(readFolder(t, workload.Spec{}, threeTurns, threeTurns))
	windows := "\ufeff" + strings.ReplaceAll(threeTurns, "\n", "\r\n")
	for name, got := range map[string]*workload.Source{
		"Windows":    testkit.Must(readFolder(t, workload.Spec{}, windows, windows)),
		"JSON lines": testkit.Must(read(t, threeTurns+"\n"+threeTurns, workload.Spec{})),
		"a list":     testkit.Must(read(t, "["+threeTurns+","+threeTurns+"]", workload.Spec{})),
	} {
		if got.Digest != want.Digest || !reflect.DeepEqual(got.Generate(1, 0, 0), want.Generate(1, 0, 0)) {
			t.Errorf("%s gives other turns", name)
		}
	}
}

func TestABadConversationIsNamedWithItsFault(t *testing.T) {
	with := func(old, replacement string) string { return strings.Replace(threeTurns, old, replacement, 1) }
	for content, want := range map[string]string{
		"":                               "it has no requests",
		"hello":                          "it is not JSON",
		threeTurns[:100]:                 "is not JSON",
		`{"name": "settings"}`:           "it has no requests",
		`{"requests": 3}`:                "requests is 3, and not a list",
		with(`"in": 63,`, ""):            "requests[1]: it needs in and out",
		with(`"t": 6,`, ""):              "requests[1]: it has no t",
		with(`"in": 63`, `"in": 3e6`):    "requests[1]: in is 3e6, and not a count of up to 2000000",
		with(`893`, `-1`):                "requests[2]: think_time is -1",
		with(`[1, 2, 3, 4]`, `["a"]`):    "requests[0]: hash_ids is",
		with("local", "galactic"):        `hash_id_scope is "galactic"`,
		with(`"t": 6,`, `"t": "never",`): `t is "never"`,
		strings.Repeat(`{"t": 0, "requests": [`, 20) + strings.Repeat("]}", 20): "nested more than 8 deep",
	} {
		_, err := readFolder(t, workload.Spec{}, threeTurns, content)
		testkit.WantText(t, fmt.Sprint(err), "1.json: ", want)
	}
	_, err := readFolder(t, workload.Spec{})
	testkit.WantText(t, fmt.Sprint(err), "no .json")
	_, err = readFolder(t, workload.Spec{}, `{"input_length": 1, "output_length": 1}`)
	testkit.WantText(t, fmt.Sprint(err), "0.json: it is not a conversation")
	_, err = read(t, azure, workload.Spec{MaxThinkSeconds: 1})
	testkit.WantText(t, fmt.Sprint(err), "--max-think-time needs")
}
