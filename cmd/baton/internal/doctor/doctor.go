// Package doctor checks that this machine can run Baton's workers, and writes a report that can go with a bug report.
// llama.cpp runs in other processes, so that a crash becomes a failed check and the report still gets printed.
package doctor

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"
	"github.com/shirou/gopsutil/v4/cpu"
	"github.com/shirou/gopsutil/v4/host"
	"github.com/shirou/gopsutil/v4/mem"

	"github.com/baton/baton/services/models"
	"github.com/baton/baton/services/models/llamalib"
	"github.com/baton/baton/services/term/progress"
	"github.com/baton/baton/workers/engine/llamacpp"
)

const (
	// maxDeviation is how far the logits after a hand-off may differ, which allows for two backends' rounding.
	// Lost or misplaced KV deviates by about 1.
	maxDeviation = 0.2
	// memorySlack allows for what no estimate counts: the vocabulary, Go's heap and a backend's pools.
	memorySlack = 256 << 20
	// taskLimit allows for a large model that the user has named.
	taskLimit = 10 * time.Minute
)

// Config says what to check, and how to reach llama.cpp.
type Config struct {
	Version  string
	Host     llamalib.Host
	Model    string // empty for random weights in a shape that suits the devices
	CacheDir string
	Display  progress.Display
	// Engine finds the library.
	Engine func(context.Context) (llamalib.Library, llamacpp.Build, error)
	// Spawn calls Task.Run in a new process, which has env added to its environment.
	Spawn func(ctx context.Context, env []string, task Task) (Result, error)
}

// Run makes every check that it can. A failure is a line of the report.
func Run(ctx context.Context, c Config) *Report {
	started := time.Now()
	r := &Report{Format: "baton-doctor", Version: 1, Baton: c.Version, Machine: describeMachine(ctx), Times: []DeviceTimes{}}
	library, build, err := c.Engine(ctx)
	if err != nil {
		r.add("engine", fail, "%v", err)
	} else {
		r.Engine = &build
		checkBuild(r, c.Host, library, build)
	}
	checkNVML(ctx, r, c.Host, build.GPUs)
	if err == nil {
		if err := checkDevices(ctx, r, c, library.Dir, build); err != nil {
			r.add("devices", fail, "not checked: %v", err)
		}
	}
	r.Passed = len(r.Failed()) == 0
	r.Seconds = time.Since(started).Seconds()
	return r
}

func describeMachine(ctx context.Context) string {
	parts := []string{runtime.GOOS + "/" + runtime.GOARCH}
	if platform, _, version, err := host.PlatformInformationWithContext(ctx); err == nil {
		parts = append(parts, strings.TrimSpace(platform+" "+version))
	}
	if processors, err := cpu.InfoWithContext(ctx); err == nil && len(processors) > 0 {
		parts = append(parts, processors[0].ModelName)
	}
	parts = append(parts, fmt.Sprintf("%d CPUs", runtime.NumCPU()))
	if memory, err := mem.VirtualMemoryWithContext(ctx); err == nil {
		parts = append(parts, humanize.IBytes(memory.Total))
	}
	return strings.Join(parts, ", ")
}

func bytesText(bytes float64) string { return humanize.IBytes(uint64(max(0, bytes))) }

func checkBuild(r *Report, machine llamalib.Host, library llamalib.Library, build llamacpp.Build) {
	r.add("engine", pass, "%s; its structs match", library.Describe())
	advice := machine.Advice(library, build.CPUFeatures, len(build.GPUs))
	switch {
	case machine.GPUVendor != "" && len(build.GPUs) == 0:
		r.add("devices", fail, "%s %s", advice, strings.Join(build.BackendErrors, "; "))
	case len(build.GPUs) == 0:
		r.add("devices", pass, "the CPU, and no GPU. %s", advice)
	default:
		r.add("devices", pass, "the CPU and %s. %s", english.Plural(len(build.GPUs), "GPU", "GPUs"), advice)
	}
}

// defaultModel is small enough to be written, loaded on every device and timed within two minutes.
func defaultModel(gpus []llamacpp.GPU) string {
	const enoughMemory = 6 << 30
	// A software device reports the host's memory as its own, and is told from a real GPU by having no bus id.
	// Apple's GPU has no bus id either.
	suits := func(g llamacpp.GPU) bool {
		return g.MemoryBytes >= enoughMemory && (g.BusID != "" || runtime.GOOS == "darwin")
	}
	if len(gpus) > 0 && !slices.ContainsFunc(gpus, func(g llamacpp.GPU) bool { return !suits(g) }) {
		return models.RandomPrefix + "llama-3.2-1b"
	}
	return models.RandomPrefix + "smollm2-135m"
}

// device is the CPU or one GPU.
type device struct {
	name string
	// kind is equal for devices that would give the same times.
	kind string
	env  []string
	task Task
}

func checkDevices(ctx context.Context, r *Report, c Config, library string, build llamacpp.Build) error {
	model, err := models.Resolve(ctx, cmp.Or(c.Model, defaultModel(build.GPUs)), c.CacheDir, c.Display)
	if err != nil {
		return err
	}
	r.Model = model.Name
	folder, err := os.MkdirTemp("", "baton-doctor")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(folder) }()
	devices, err := listDevices(build, Task{Library: library, Model: model.Path, CacheDir: c.CacheDir, Folder: folder})
	if err != nil {
		return err
	}
	k := deviceChecker{Config: c, report: r}

	c.Display.Say("Handing KV between each pair of devices")
	devices = k.prefillOn(ctx, devices)
	k.handOffs(ctx, devices)

	timed := map[string]bool{}
	for _, d := range devices {
		// Nobody serves from the CPU of a machine that has a GPU, and timing the CPU would take most of the run.
		if timed[d.kind] || len(d.task.GPUs) == 0 && len(build.GPUs) > 0 {
			continue
		}
		timed[d.kind] = true
		c.Display.Say("Timing " + d.name)
		k.measure(ctx, d)
	}
	return ctx.Err()
}

func listDevices(build llamacpp.Build, common Task) ([]device, error) {
	devices := []device{{name: "CPU", kind: "CPU", task: common}}
	devices[0].task.GPUs = []int{}
	for i, gpu := range build.GPUs {
		d := device{name: fmt.Sprintf("GPU %d", i), kind: gpu.Backend + gpu.Description, task: common}
		d.task.GPUs = []int{i}
		devices = append(devices, d)
	}
	for i := range devices {
		d := &devices[i]
		isolation, err := build.Isolate(d.task.GPUs, os.LookupEnv)
		if err != nil {
			return nil, err
		}
		d.env = isolation.Env
		d.task.Devices = isolation.Devices
		d.task.Name = d.name
	}
	return devices, nil
}

// deviceChecker runs tasks on devices, and reports what they find.
type deviceChecker struct {
	Config
	report *Report
}

func (k deviceChecker) run(ctx context.Context, d device, step step, senders []string) (Result, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, taskLimit, fmt.Errorf("it took over %s", taskLimit))
	defer cancel()
	d.task.Step = step
	d.task.Senders = senders
	return k.Spawn(ctx, d.env, d.task)
}

// runOnAll runs a step on all devices at once, so that eight GPUs take no longer than one.
func (k deviceChecker) runOnAll(ctx context.Context, devices []device, step step, senders []string) ([]Result, []error) {
	results := make([]Result, len(devices))
	failures := make([]error, len(devices))
	var running sync.WaitGroup
	for i, d := range devices {
		running.Go(func() { results[i], failures[i] = k.run(ctx, d, step, senders) })
	}
	running.Wait()
	return results, failures
}

// prefillOn returns the devices that could compute and export the prompt.
func (k deviceChecker) prefillOn(ctx context.Context, devices []device) (working []device) {
	results, failures := k.runOnAll(ctx, devices, prefillStep, nil)
	for i, d := range devices {
		name := "prefill on " + d.name
		switch {
		case failures[i] != nil:
			k.report.add(name, fail, "%v", failures[i])
		case len(d.task.GPUs) > 0 && !results[i].OnGPU:
			k.report.add(name, fail, "no layer fits the GPU's free memory: %s", results[i].Placement)
		default:
			k.report.add(name, pass, "%s", strings.Join(append([]string{results[i].Placement}, results[i].Warnings...), "; "))
			k.report.RandomWeights = results[i].RandomWeights
			working = append(working, d)
		}
	}
	return working
}

// handOffs has each device import the KV of every device, and compares the logits with those from its own KV.
func (k deviceChecker) handOffs(ctx context.Context, devices []device) {
	var senders []string
	for _, d := range devices {
		senders = append(senders, d.name)
	}
	results, failures := k.runOnAll(ctx, devices, receiveStep, senders)
	for i, d := range devices {
		name := "hand-off to " + d.name
		if failures[i] != nil {
			k.report.add(name, fail, "%v", failures[i])
			continue
		}
		outcome := pass
		details := make([]string, len(senders))
		for j, deviation := range results[i].Deviations {
			details[j] = fmt.Sprintf("%.3f from %s", deviation, senders[j])
			if deviation > maxDeviation {
				outcome = fail
			}
		}
		k.report.add(name, outcome, "logits deviate by %s (limit %g; another prompt's: 1)", strings.Join(details, ", "), maxDeviation)
	}
}

func (k deviceChecker) measure(ctx context.Context, d device) {
	result, err := k.run(ctx, d, timeStep, nil)
	if err != nil {
		k.report.add("times on "+d.name, fail, "%v", err)
		return
	}
	name := "memory on " + d.name
	predicted := result.PredictedBytes
	measured := result.MeasuredBytes
	detail := fmt.Sprintf("%s predicted, %s used", bytesText(predicted), bytesText(measured))
	switch {
	case measured <= 0:
		k.report.add(name, skip, "%s predicted; the driver does not report what is used", bytesText(predicted))
	case measured > predicted/llamacpp.UsableGPUMemory+memorySlack:
		k.report.add(name, fail, "%s, which is more than sizing leaves room for; lower --gpu-memory-share or set the context", detail)
	default:
		k.report.add(name, pass, "%s", detail)
	}
	k.report.add("times on "+d.name, pass, "measured; see below")
	k.report.Times = append(k.report.Times, DeviceTimes{Placement: result.Placement, Streams: result.Times})
}
