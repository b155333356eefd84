package jsonbody

import (
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/services/testkit"
)

func TestAnOutlineCountsValuesAndNotTheirLookalikesInStrings(t *testing.T) {
	for body, want := range map[string]api.Outline{
		`{"model": "a\u0062", "prompt": [1, 2, 3]}`:                       {Model: "ab", Values: 2, LongestPrompt: 3},
		` {"prompt": [[1], [1, 2]], "stop": ["a", "b"]}`:                  {Values: 6, LongestPrompt: 2},
		`{"prompts": [{"token_ids": [1, 2], "text": "a"}]}`:               {Values: 4, LongestPrompt: 2},
		`{"prompt": ["a", "b", "c"], "other": [1, 2, 3]}`:                 {Values: 8},
		`{"prompt": "[1, \"{,\\", "other": {"model": "a"}, "model": "b"}`: {Model: "b", Values: 4},
		`{"prompt": [1, 2, 3`:                                             {Values: 4},
	} {
		if got := testkit.Must(Outline([]byte(body))); *got != want {
			t.Errorf("%s has %+v, want %+v", body, *got, want)
		}
	}
}

func TestAnyBytesHaveAnOutline(t *testing.T) {
	testkit.Property(t, func(t *rapid.T) {
		parts := rapid.SliceOf(rapid.SampledFrom([]string{"{", "}", "[", "]", ",", `"`, `\`, ":", "1", "prompt"})).Draw(t, "parts")
		body := "{" + strings.Join(parts, "")
		if outline, err := Outline([]byte(body)); err != nil || outline.Values < 0 || outline.Values > len(body) {
			t.Fatalf("got %+v, %v", outline, err)
		}
	})
}
