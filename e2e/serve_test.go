package e2e

import (
	"bytes"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/baton/baton/services/testkit"
)

func TestDemoAnswersThroughTheSplitAndLeavesNoProcess(t *testing.T) {
	testkit.Library(t)
	testkit.DefaultModel(t, "q8_0")
	said := start(t, "demo").wantExit(0)
	testkit.WantText(t, said, "prefill-0", "context 8,192", "Route: split", "(TTFT)", "prefill  ", "█", "(ITL): p50")
	_, answer, _ := strings.Cut(said, "three sentences.")
	if !regexp.MustCompile(`(?s)Marta.*computed 1 of the [2-5]\d\d prompt tokens`).MatchString(answer) {
		t.Error("the answer is not about the story, or decode computed the prompt")
	}
	if left := running(t); len(left) > 0 {
		t.Errorf("%d processes are left", len(left))
	}
}

func TestTwoUpsServeSideBySide(t *testing.T) {
	model := testkit.Tiny{Context: 8192}.Write(t)
	b, split := up(t, "--model", model, "--decode-slots=3", "--split=always", "--kv-type=f16")
	_, colocated := up(t, "--model", model, "--prefill=0", "--kv-type=f16")
	if got, want := split.wantRoute("split").Choices[0], colocated.wantRoute("local").Choices[0]; got != want {
		t.Errorf("split gave %q, colocated %q", got, want)
	}
	all := split.workers()
	decode, prefill := all[0], all[1]
	oneOfEachRole := len(all) == 2 && decode.Role == "decode" && prefill.Role == "prefill"
	oneProcess := decode.PID == prefill.PID && decode.PID != b.Process.Pid
	ownSlots := decode.Capacity.Slots == 3 && prefill.Capacity.Slots != 3
	if !oneOfEachRole || !oneProcess || !ownSlots || min(decode.Capacity.Context, prefill.Capacity.Context) < 4096 {
		t.Errorf("the workers are %+v", all)
	}
	testkit.WantText(t, b.all.String(), decode.Placement, prefill.Placement)
}

func TestNoWorkerOutlivesUp(t *testing.T) {
	for signal, code := range map[syscall.Signal]int{syscall.SIGINT: 0, syscall.SIGTERM: 0, syscall.SIGKILL: -1} {
		t.Run(signal.String(), func(t *testing.T) {
			b, _ := up(t, "--model", testkit.Tiny{}.Write(t), apart())
			if count := len(running(t)); count != 3 {
				t.Fatalf("%d processes run", count)
			}
			check(t, b.Process.Signal(signal))
			b.wantExit(code)
			testkit.Eventually(t, "no process is left", func() bool { return len(running(t)) == 0 })
		})
	}
}

func TestUpRestartsAWorkerUntilItCannotStart(t *testing.T) {
	model := testkit.Tiny{}.Write(t)
	b, s := up(t, "--model", model, "--split=always", "--kv-type=f16", "--prefix-cache=off", apart())
	all := s.workers()
	want := s.wantRoute("split")
	all[1].signal(t, syscall.SIGKILL)
	testkit.Eventually(t, "prefill is back", func() bool {
		now := s.workers()
		return len(now) == 2 && now[1].PID != all[1].PID
	})
	// A request waits for the only decode worker to come back.
	all[0].signal(t, syscall.SIGKILL)
	got := s.wantRoute("split")
	if got.Choices[0] != want.Choices[0] {
		t.Errorf("got %+v", got)
	}
	status := start(t, "status", "--grpc="+b.await(`gRPC at (\S+)\n`)).wantExit(0)
	testkit.WantText(t, status, "restart 1, after decode-0 ended (signal: killed)")

	check(t, os.Remove(model))
	s.workers()[0].signal(t, syscall.SIGKILL)
	testkit.WantText(t, b.wantExit(1), "after=1.6s", "decode-0 ended (exit status 1)", "5 times in a row")
}

func TestUpRestartsBothWorkersOfADevice(t *testing.T) {
	b, s := up(t, "--model", testkit.Tiny{}.Write(t), "--split=always", "--kv-type=f16", "--prefix-cache=off")
	before := s.workers()
	want := s.wantRoute("split")
	before[0].signal(t, syscall.SIGKILL)
	testkit.Eventually(t, "both are back", func() bool {
		now := s.workers()
		return len(now) == 2 && now[0].PID != before[0].PID && now[1].PID == now[0].PID
	})
	if got := s.wantRoute("split"); got.Choices[0] != want.Choices[0] {
		t.Errorf("got %+v", got)
	}
	check(t, b.Process.Signal(syscall.SIGKILL))
	b.wantExit(-1)
	testkit.Eventually(t, "no process is left", func() bool { return len(running(t)) == 0 })
}

func TestUpLosesNoRequestWhenItsOnlyDecodeWorkerIsToldToStop(t *testing.T) {
	b, s := up(t, "--engine=sim", "--sim-token-bytes=4", "--prefill=0")
	load := newStreams(t, b.await(`gRPC at (\S+)\n`), 4, 200, true)
	stop := load.start()
	before := s.workers()[0]
	testkit.Eventually(t, "the streams run", func() bool { return load.completed.Load() > 0 })
	before.signal(t, syscall.SIGTERM)
	testkit.Eventually(t, "another process serves", func() bool {
		return slices.ContainsFunc(s.workers(), func(w worker) bool { return w.PID != before.PID })
	})
	stop()
	s.wantRoute("local")
	if restarts := strings.Count(b.all.String(), "restarting a worker"); restarts != 1 {
		t.Errorf("it was restarted %d times", restarts)
	}
}

func TestUpReplacesAFrozenWorkerAndNoOther(t *testing.T) {
	b, s := up(t, "--model", testkit.Tiny{}.Write(t), "--split=always", "--kv-type=f16", apart())
	before := s.workers()
	before[0].signal(t, syscall.SIGSTOP)
	s.wantRoute("split")
	b.await(`(decode-0 was frozen)`)
	if after := s.workers(); len(running(t)) != 3 || after[0].PID == before[0].PID || after[1].PID != before[1].PID {
		t.Errorf("the workers were %+v, and are %+v", before, after)
	}
}

func TestPartsStartInAnyOrder(t *testing.T) {
	testkit.Library(t)
	model := testkit.Tiny{}.Write(t)
	for _, order := range []string{"prefill decode gateway", "decode gateway prefill", "gateway prefill decode"} {
		t.Run(order, func(t *testing.T) {
			nats := unusedAddress(t)
			var s server
			var workers []*baton
			for part := range strings.FieldsSeq(order) {
				if part == "gateway" {
					_, s = startGateway(t, "--nats-listen", nats, "--split=always")
					continue
				}
				w := start(t, "worker", "--role", part, "--model", model, "--nats", "nats://"+nats, "--threads=1")
				if s.url == "" {
					w.await(`(warm, but no gateway is heard)`)
				}
				workers = append(workers, w)
			}
			for _, w := range workers {
				w.await(`(warm and serving)`)
			}
			testkit.Eventually(t, "both workers have joined", func() bool { return len(s.workers()) == 2 })
			s.wantRoute("split")
		})
	}
}

func TestUpSaysWhyItCannotStart(t *testing.T) {
	model := testkit.Tiny{}.Write(t)
	whole := testkit.Must(os.ReadFile(model))
	const twoExperts = "expert_used_count\x04\x00\x00\x00\x02"
	sparse := testkit.Must(os.ReadFile(testkit.Tiny{Kind: testkit.Experts}.Write(t)))
	dir := testkit.Files{
		"short.gguf":  whole[:len(whole)/2],
		"odd.gguf":    bytes.ReplaceAll(whole, []byte("blk.1.attn_q"), []byte("blk.1.attn_x")),
		"absurd.gguf": bytes.ReplaceAll(sparse, []byte(twoExperts), []byte(strings.ReplaceAll(twoExperts, "\x02", "\x09"))),
	}.Write(t, t.TempDir())
	b, s := up(t, "--model", model, "--prefill=0")
	for want, args := range map[string][]string{
		"cut short":             {"--model", filepath.Join(dir, "short.gguf")},
		"llama.cpp cannot load": {"--model", filepath.Join(dir, "odd.gguf")},
		"llama.cpp aborted":     {"--model", filepath.Join(dir, "absurd.gguf")},
		"no file or folder":     {"--model", filepath.Join(dir, "none.gguf")},
		"choose another --http": {"--http", strings.TrimPrefix(s.url, "http://")},
		"there is no GPU 77":    {"--decode-gpus=77"},
		"multiple of 64":        {"--prefill-batch=100"},
		"--chat-template":       {"--chat-template", model},
		"two models are called": {"--extra-model", model},
		"leads to \"tiyn\"":     {"--alias=a=tiyn"},
		"raise --prefill":       {"--prefill=0", "--split=always"},
	} {
		said := start(t, append([]string{"up", "--model", model, "--http", freePort, "--grpc", freePort}, args...)...).wantExit(1)
		lines := strings.Split(strings.TrimSpace(said), "\n")
		if !strings.Contains(lines[len(lines)-1], want) || strings.Contains(said, "goroutine") {
			t.Errorf("want %q in the last line of:\n%s", want, said)
		}
	}
	check(t, b.Process.Signal(syscall.SIGTERM))
	b.wantExit(0)
	if len(running(t)) > 0 {
		t.Error("processes are left")
	}
}

func TestModelPullPrintsOnlyThePath(t *testing.T) {
	b := start(t, "model", "pull", testkit.Checkpoint{Qwen2: true}.Files().Write(t, t.TempDir()), "--cache-dir", t.TempDir())
	testkit.WantText(t, b.wantExit(0), "Converting")
	_, s := up(t, "--model", strings.TrimSuffix(b.stdout.String(), "\n"), "--split=always")
	s.wantRoute("split")
}
