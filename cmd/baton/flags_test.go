package main

import (
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/baton/baton/cmd/baton/internal/settings"
	"github.com/baton/baton/services/fixtures"
)

func parse(args ...string) (c commands, err error) {
	_, err = fixtures.Must(newParser(&c)).Parse(args)
	return c, err
}

func file(t *testing.T, content string) string {
	return filepath.Join(fixtures.Files{"baton.yaml": []byte(content)}.Write(t, t.TempDir()), "baton.yaml")
}

// Files of this form are in users' hands, so this one must keep its meaning.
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
	fixtures.Check(t, err)
	if up := c.Up; up.Prefill != 5 || up.Decode != 7 || up.DecodeRole.Slots != 9 || up.GRPC != "127.0.0.1:9000" ||
		up.Model != "owner/name:Q4_K_M" || up.HTTP != "127.0.0.1:1" || up.APIKey != "0123" || up.KVStore != 3<<29 || !up.CPUMoE ||
		!slices.Equal(up.TensorSplit, []float32{3, 1}) || up.DecodeRole.Cores.String() != "0-2,8" ||
		!slices.Equal(up.PrefillRole.GPUs, settings.GPUs{1, 0}) || up.DecodeRole.GPUs == nil || len(up.DecodeRole.GPUs) > 0 {
		t.Errorf("got %+v", up)
	}
	if c, err = parse("worker"); err != nil || c.Worker.Role != "prefill" {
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
		// The last flag would end a run that got any further.
		err := run(t.Context(), []string{"up", "--config", file(t, content), "--stall-timeout=0"})
		if fixtures.WantError(t, err, want); strings.HasPrefix(err.Error(), "--help") {
			t.Errorf("another flag is blamed: %v", err)
		}
	}
}

func TestEverySettingReachesTheWorker(t *testing.T) {
	c, err := parse("up", "--model=-a, b", "--model-name=n", "--llama-lib=l", "--kv-type=q8_0", "--kv-store=3MiB", "--chunk=128", "--gpu-layers=3",
		"--gpu-split-mode=row", "--tensor-split=0.5,2", "--cpu-moe", "--decode-context=99", "--decode-slots=2", "--decode-batch=64",
		"--decode-threads=3", "--decode-cores=4,1", "--decode-gpus=2,0")
	fixtures.Check(t, err)
	child, err := parse(slices.Concat([]string{"worker", "--role=decode"}, c.Up.args(), c.Up.DecodeRole.args())...)
	fixtures.Check(t, err)
	if w := child.Worker; !reflect.DeepEqual(w.engineFlags, c.Up.engineFlags) || !reflect.DeepEqual(w.roleFlags, c.Up.DecodeRole) {
		t.Errorf("the worker got %+v %+v", w.engineFlags, w.roleFlags)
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
