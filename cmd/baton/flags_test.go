package main

import (
	"cmp"
	"errors"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/baton/baton/cmd/baton/internal/completion"
	"github.com/baton/baton/cmd/baton/internal/settings"
	"github.com/baton/baton/gateway"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/testkit"
)

func parse(args ...string) (c commands, err error) {
	_, err = testkit.Must(newParser(&c)).Parse(args)
	return c, err
}

func file(t *testing.T, content string) string {
	return filepath.Join(testkit.Files{"baton.yaml": []byte(content)}.Write(t, t.TempDir()), "baton.yaml")
}

// Users have files of this form, so this file must keep its meaning.
const versionOne = `version: 1
model: "owner/name:Q4_K_M"
prefill: 2
decode: 3
http: 127.0.0.1:1
api_key: 0123
kv-store: 1.5GiB
cpu-moe: yes
tensor-split: [3, 1]
decode-cores: 0-2,8
prefill-gpus: [1, 0]
decode-gpus: none
chunk:
role: prefill # for another command
`

func TestFlagBeatsEnvironmentBeatsFile(t *testing.T) {
	t.Setenv("BATON_CONFIG", file(t, versionOne))
	t.Setenv("BATON_PREFILL", "5")
	t.Setenv("BATON_DECODE", "6")
	t.Setenv("BATON_DECODE_SLOTS", "9")
	c, err := parse("up", "--decode=7")
	testkit.Check(t, err)
	if up := c.Up; up.Prefill != 5 || up.Decode != 7 || up.DecodeRole.Slots != 9 || up.GRPC != "127.0.0.1:9000" ||
		up.Model != "owner/name:Q4_K_M" || up.HTTP != "127.0.0.1:1" || !slices.Equal(up.APIKey, []string{"0123"}) ||
		up.KVStore != 3<<29 || !up.CPUMoE ||
		!slices.Equal(up.TensorSplit, []float32{3, 1}) || up.DecodeRole.Cores.String() != "0-2,8" ||
		!slices.Equal(up.PrefillRole.GPUs, settings.GPUs{1, 0}) || up.DecodeRole.GPUs == nil || len(up.DecodeRole.GPUs) > 0 {
		t.Errorf("got %+v", up)
	}
	c, err = parse("worker")
	if err != nil || c.Worker.Role != "prefill" {
		t.Errorf("the same file must serve a worker; got %v", err)
	}
}

func TestBadSettingsAreNamed(t *testing.T) {
	for content, want := range map[string]string{
		"prefil: 2":                            `line 1: no flag is called "prefil"`,
		"version: 2":                           "reads version 1",
		"decode: 1\ndecode: 2":                 "line 2: decode is set twice",
		"decode:\n  slots: 2":                  "takes a value",
		"decode: many":                         "--decode",
		"split: sometimes":                     "--split",
		"kv-store: 1,5GiB":                     "1.5GiB",
		"decode-cores: 3-1":                    "such as 0-3,8",
		"decode-gpus: 1,1":                     "twice",
		"decode:\u00a01\n# a\nprefill:\u00a02": "plain space",
		"- decode":                             "name: value",
		"decode: 1\n---\nprefill: 2":           "one YAML document",
		"decode: 1\n\tprefill: 2 # tabs":       "line 2",
	} {
		// If the file were accepted, the last flag would still stop the command before it served.
		err := run(t.Context(), []string{"up", "--config", file(t, content), "--stall-timeout=0"})
		testkit.WantError(t, err, want)
		if strings.HasPrefix(err.Error(), "--help") {
			t.Errorf("another flag is blamed: %v", err)
		}
	}
}

func TestOnlyAGuardedAddressMayBeOpen(t *testing.T) {
	for _, c := range []struct {
		address                    string
		guarded, insecure, allowed bool
	}{
		{"127.0.0.1:1", false, false, true}, {"[::1]:1", false, false, true},
		{":1", false, false, false}, {"0.0.0.0:1", false, false, false},
		{":1", true, false, true}, {":1", false, true, true}, {"8000", true, true, false},
	} {
		if err := (exposureFlags{c.insecure}).allow("--http", c.address, c.guarded, ""); (err == nil) != c.allowed {
			t.Errorf("%+v gave %v", c, err)
		}
	}
}

func configOf(t *testing.T, args ...string) (gateway.Config, error) {
	c, err := parse(append([]string{"gateway", "--http=127.0.0.1:0", "--grpc=127.0.0.1:0"}, args...)...)
	testkit.Check(t, err)
	config, err := c.Gateway.gatewayConfig(nil)
	if err == nil {
		testkit.Check(t, errors.Join(config.HTTP.Close(), config.GRPC.Close()))
	}
	return config, err
}

func TestRoutesFromASettingsFile(t *testing.T) {
	c, err := configOf(t, "--config", file(t, `
alias: [gpt=big]
fallback:
  - big=small
  - "*=http://localhost:1/v1?version=2#their/name"
fallback-key: localhost:1=a=b
cors-origin: https://app.example/`))
	testkit.Check(t, err)
	if c.Aliases["gpt"] != "big" || c.Fallbacks[0] != (gateway.Fallback{For: "big", Model: "small"}) || c.Origins[0] != "https://app.example" {
		t.Errorf("got %+v", c)
	}
	remote := c.Fallbacks[1]
	if remote.For != "*" || remote.Model != "their/name" || remote.Key != "a=b" || remote.URL.String() != "http://localhost:1/v1?version=2" {
		t.Errorf("the second fallback is %+v", remote)
	}
	for argument, want := range map[string]string{
		"--alias=a":                       "NAME=MODEL",
		"--alias=a=b,b=c":                 "is an alias",
		"--fallback=http://x/v1?k=secret": "MODEL=TARGET",
		"--fallback=a=ftp://secret@x":     "http or https",
		"--fallback-key=secret":           "HOST=KEY",
		"--cors-origin=app.example":       "such as https://",
		"--realtime-ttft=0s":              "above 0",
		"--batch-on-miss=fallback":        "needs a --fallback",
		"--key-concurrency=-1":            "negative",
	} {
		_, err := configOf(t, argument)
		testkit.WantError(t, err, want)
		if strings.Contains(err.Error(), "secret") {
			t.Errorf("%q shows a secret", err)
		}
	}
}

// Users have files of this form, so this file must keep its meaning.
const keysVersionOne = `version: 1
keys:
  - first
  - key: "0123"
    name: Ann
    requests-per-minute: 1
    tokens_per_minute: 2
    concurrency: 0
`

func TestKeyFiles(t *testing.T) {
	fromFlags := gateway.Limits{Concurrency: 9}
	for content, second := range map[string]gateway.Key{
		keysVersionOne: {Secret: "0123", Name: "Ann", Limits: gateway.Limits{RequestsPerMinute: 1, TokensPerMinute: 2}},
		"\ufeff# keys: two\r\nfirst\t# Bob's\r\n\r\n 0123 \r\n": {Secret: "0123", Limits: fromFlags},
		"keys:\n- first\n- {key: 0123, Weight: 0.5}":            {Secret: "0123", Weight: 0.5, Limits: fromFlags},
	} {
		c, err := configOf(t, "--api-key-file", file(t, content), "--api-key=third", "--key-concurrency=9")
		want := []gateway.Key{{Secret: "first", Limits: fromFlags}, second, {Secret: "third", Limits: fromFlags}}
		if err != nil || !slices.Equal(c.Keys, want) {
			t.Errorf("%q gave %v, %v", content, c.Keys, err)
		}
	}
	for content, want := range map[string]string{
		"# none yet":                            "1 to 10000 keys",
		"keys: []":                              "1 to 10000 keys",
		"a\nann secret":                         "line 2: a key must be",
		"secret\nsecret":                        "already on line 1",
		"version: 2":                            "only version 1",
		"keys:\n- key: a\n  class: secret":      "line 3: class must be",
		"keys:\n- key: a\n  tenant: [secret]":   "line 3: tenant must be",
		"keys:\n- key: a\n  weight: 0":          "line 3: weight must be",
		"keys:\n- key: a\n  weight: 1,5":        "line 3: weight must be",
		"keys:\n- key: a\n  weight: NaN":        "line 3: weight must be",
		"keys: secret":                          "a list",
		"keys:\n- secret: 1":                    "line 2: an entry takes",
		"keys:\n- key: null":                    "line 2: a key must be",
		"keys:\n- key: a\n  key: secret":        "set twice",
		"keys:\n- key: a\n  concurrency: 1,000": "line 3: concurrency must be",
	} {
		_, err := configOf(t, "--api-key-file", file(t, content))
		testkit.WantError(t, err, want)
		if strings.Contains(err.Error(), "secret") {
			t.Errorf("%q shows a secret", err)
		}
	}
}

func TestAnEmptyCredentialNeverOpensAServer(t *testing.T) {
	for _, flag := range []string{"api-key", "api-key-file", "operator-key", "cluster-secret", "cluster-secret-file", "tls-cert", "nats-ca"} {
		// If the flag were accepted, the last one would still stop the command before it served.
		for _, empty := range []string{"", ` ""`, " #abc", " ~", ` " "`, " []", ` [a, ""]`} {
			err := run(t.Context(), []string{"gateway", "--config", file(t, "version: 1\n"+flag+":"+empty), "--stall-timeout=0"})
			testkit.WantError(t, err, "line 2: "+flag+" is empty")
		}
		testkit.WantError(t, run(t.Context(), []string{"gateway", "--" + flag, "", "--stall-timeout=0"}), "--"+flag+" is empty")
	}
}

func TestEveryKeyThatIsGivenCounts(t *testing.T) {
	t.Setenv("BATON_API_KEY", "")
	for _, args := range [][]string{
		{"--api-key=a", "--api-key=b,c"},
		{"--config", file(t, `api-key: [a, "b,c"]`)},
		{"--operator-key=a", "--operator-key=b,c"},
		{"--api-key-file", file(t, "a"), "--api-key=b,c"},
	} {
		c, err := configOf(t, args...)
		if err != nil || len(c.Keys) != 2 || c.Keys[0].Secret != "a" || c.Keys[1].Secret != "b,c" {
			t.Errorf("%q gave %v, %v", args, c.Keys, err)
		}
	}
	if c, err := configOf(t, "--api-key-file", file(t, "a"), "--api-key-file", file(t, "b")); err != nil || len(c.Keys) != 2 {
		t.Errorf("two files gave %v, %v", c.Keys, err)
	}
	if c, err := parse("chat", "--config", file(t, "api-key: [a, b]")); err != nil || c.Chat.APIKey != "a" {
		t.Errorf("a client sends %q: %v", c.Chat.APIKey, err)
	}
}

func TestClassesAndTenants(t *testing.T) {
	keys := file(t, "keys:\n- {key: a, tenant: 007, class: Batch}")
	c, err := configOf(t, "--api-key-file", keys, "--config", file(t, "realtime-on-miss: refuse\nrealtime-itl: 0"))
	testkit.Check(t, err)
	want := policy.Objectives{policy.Realtime: {TTFT: policy.Objectives{}.Of(policy.Realtime).TTFT, OnMiss: policy.Refuse}}
	for _, class := range policy.Classes() {
		objective := want.Of(class)
		objective.OnMiss = cmp.Or(objective.OnMiss, policy.Serve)
		if c.Objectives[class] != objective {
			t.Errorf("%s has %+v", class, c.Objectives[class])
		}
	}
	if c.Keys[0] != (gateway.Key{Secret: "a", Tenant: "007", Class: policy.Batch}) {
		t.Errorf("the key is %+v", c.Keys[0])
	}
}

func TestSuggestions(t *testing.T) {
	root := testkit.Must(newParser(new(commands))).Model.Node
	for line, want := range map[string]string{
		"c":                        "chat compare completion",
		"engine ":                  "install info",
		"completion z":             "zsh",
		"up --model chat --spl":    "--split",
		"chat --model-":            "",
		"up --split a":             "auto always",
		"up --split = n":           "never",
		"up --split=n":             "--split=never",
		"up --insecure --kv-type ": "auto f16 q8_0",
		"up --model ":              "",
	} {
		if got := strings.Join(completion.Suggest(root, strings.Split(line, " ")), " "); got != want {
			t.Errorf("%q gave %q, want %q", line, got, want)
		}
	}
}

func TestTemplateFiles(t *testing.T) {
	for content, want := range map[string]string{
		"\ufeff{{ a }}\r\nb\r\n": "{{ a }}\nb", `{"chat_template": "{{ a }}"}`: "{{ a }}",
		`{"chat_template": "{{ a }}",}`: "", `{"other": 1}`: "", "{% if %}": "", "\n": "",
	} {
		if got, err := (engineFlags{ChatTemplate: file(t, content)}).check(); got != want || (err == nil) != (want != "") {
			t.Errorf("%q gave %q, %v", content, got, err)
		}
	}
}
