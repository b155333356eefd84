package main

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/alecthomas/kong"

	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/cmd/baton/internal/cluster"
	"github.com/baton/baton/cmd/baton/internal/settings"
	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/host/cores"
	"github.com/baton/baton/services/testkit"
)

// sampleValues has text that parses for each type of flag, is no flag's default, and is awkward where it can be.
var sampleValues = map[reflect.Type]string{
	reflect.TypeFor[string]():          `-a, "b" =\`,
	reflect.TypeFor[[]string]():        `-a\, b,c`,
	reflect.TypeFor[bool]():            "true",
	reflect.TypeFor[int]():             "-77",
	reflect.TypeFor[float64]():         "0.1234567890123",
	reflect.TypeFor[[]float32]():       "0.1,3",
	reflect.TypeFor[time.Duration]():   "1h0.5ms",
	reflect.TypeFor[*time.Duration]():  "0s",
	reflect.TypeFor[cores.List]():      "4,0-2",
	reflect.TypeFor[settings.GPUs]():   "none",
	reflect.TypeFor[settings.Bytes]():  "1.5GiB",
	reflect.TypeFor[settings.Chunk]():  "off",
	reflect.TypeFor[kvtransfer.Rate](): "2.5Gbit",
}

func sampleValue(t *testing.T, flag *kong.Flag) string {
	for _, choice := range flag.EnumSlice() {
		if choice != "" && choice != flag.Default {
			return choice
		}
	}
	if flag.Default == "true" {
		return "false"
	}
	value, known := sampleValues[flag.Target.Type()]
	if !known {
		t.Fatalf("--%s has the type %s; add it to sampleValues", flag.Name, flag.Target.Type())
	}
	return value
}

// testRoundTrip sets every flag of a command. Arguments, variables, a settings file and argsOf must all lead to the same values.
func testRoundTrip[Flags any](t *testing.T, command string, flagsIn func(commands) Flags) {
	var args []string
	var settingsFile strings.Builder
	variables := map[string]string{}
	for _, flag := range flagsOf(new(Flags)) {
		value := sampleValue(t, flag)
		args = append(args, "--"+flag.Name+"="+value)
		fmt.Fprintf(&settingsFile, "%s: %q\n", flag.Name, value)
		variables["BATON_"+strings.ToUpper(strings.ReplaceAll(flag.Name, "-", "_"))] = value
	}
	parsed := func(args ...string) Flags { return flagsIn(testkit.Must(parse(append([]string{command}, args...)...))) }
	want := parsed(args...)
	wantSame := func(source string, got Flags) {
		if !reflect.DeepEqual(got, want) {
			t.Errorf("from %s, %s has\n%+v\nin place of\n%+v", source, command, got, want)
		}
	}

	generated := argsOf(want)
	for _, arg := range args {
		name, _, _ := strings.Cut(arg, "=")
		if !slices.ContainsFunc(generated, func(g string) bool { return strings.HasPrefix(g, name+"=") }) {
			t.Errorf("%s is not passed on", name)
		}
	}
	wantSame("argsOf", parsed(generated...))
	wantSame("a settings file", parsed("--config", file(t, settingsFile.String())))
	for name, value := range variables {
		t.Setenv(name, value)
	}
	wantSame("variables", parsed())
}

func TestEveryFlagSurvivesTheRoundTrip(t *testing.T) {
	t.Run("worker", func(t *testing.T) { testRoundTrip(t, "worker", func(c commands) workerCommand { return c.Worker }) })
	t.Run("up", func(t *testing.T) { testRoundTrip(t, "up", func(c commands) upCommand { return c.Up }) })
}

func TestDefaultsNeedNoArguments(t *testing.T) {
	if args := argsOf(testkit.Must(parse("up")).Up); len(args) > 0 {
		t.Errorf("got %q", args)
	}
}

func TestEverySettingReachesTheWorker(t *testing.T) {
	c, err := parse("up", "--model=-a, b", "--model-name=n", "--llama-lib=l", "--chat-template=t", "--chunk=128", "--hang-timeout=90s",
		"--gpu-layers=3", "--gpu-split-mode=row", "--tensor-split=0.5,2", "--cpu-moe", "--speculate=off", "--draft-model=s",
		"--kv-type=q8_0", "--kv-store=3MiB", "--kv-wire=q8_0", "--kv-disk=2GiB", "--kv-disk-dir=d", "--kv-retain-share=0.5",
		"--engine=sim", "--sim-profile=p", "--sim-speed=2.5", "--sim-token-bytes=8",
		"--decode-nvml-gpus=a,b", "--decode-context=99", "--decode-slots=2", "--decode-batch=64",
		"--decode-threads=3", "--decode-cores=4,1", "--decode-gpus=2,0")
	testkit.Check(t, err)
	placement := cluster.Placement{Role: "decode", Threads: 3, Cores: cores.List{4, 1}, GPUs: []int{2, 0}}
	command := c.Up.fleet().commandFor(c.Up.engineFlags, placement)
	child, err := parse(append([]string{"worker"}, argsOf(command)...)...)
	testkit.Check(t, err)
	if w := child.Worker; !reflect.DeepEqual(w.engineFlags, c.Up.engineFlags) || !reflect.DeepEqual(w.roleFlags, c.Up.DecodeRole) {
		t.Errorf("the worker got %+v %+v", w.engineFlags, w.roleFlags)
	}
}

func TestAWorkerGetsNoSecretAndNoOtherWorkersGPU(t *testing.T) {
	c := testkit.Must(parse("up", "--engine=sim", "--cluster-secret=hidden", "--api-key=hidden", "--release-url=https://u:hidden@mirror"))
	for _, w := range testkit.Must(c.Up.fleet().prepare(t.Context(), app{logFormat: "text"})) {
		if args := w.Args(0, ""); strings.Contains(strings.Join(args, " "), "hidden") || !slices.Contains(args, "--gpus=none") {
			t.Errorf("%s gets %q", w.ID, args)
		}
	}
}

func TestComparedArmsGetTheSameHardware(t *testing.T) {
	c := testkit.Must(parse("compare", "--prefill-cores=0-1", "--decode-cores=2", "--prefill-gpus=0", "--decode-slots=3"))
	splitArgs, colocatedArgs := c.Compare.upArgs(app{}, score.Objective{TTFT: time.Minute, TPOT: time.Second})
	split := testkit.Must(parse(append([]string{"up"}, splitArgs...)...)).Up
	colocated := testkit.Must(parse(append([]string{"up"}, colocatedArgs...)...)).Up
	if !reflect.DeepEqual(split.PrefillRole, c.Compare.PrefillRole) || !reflect.DeepEqual(split.DecodeRole, c.Compare.DecodeRole) {
		t.Errorf("the split arms get %q", splitArgs)
	}
	// Only one role has chosen GPUs, so the choice stays open.
	if !reflect.DeepEqual(colocated.DecodeRole, roleFlags{Slots: 3, Cores: cores.List{0, 1, 2}}) {
		t.Errorf("the colocated arms get %q", colocatedArgs)
	}
	for _, up := range []upCommand{split, colocated} {
		if up.KVType != "f16" || up.DrainTimeout != 0 || up.Interactive.TTFT != time.Minute {
			t.Errorf("an arm gets %q", argsOf(up))
		}
	}
}
