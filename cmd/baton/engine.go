package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/baton/baton/services/models"
	"github.com/baton/baton/services/models/llamalib"
	"github.com/baton/baton/workers/engine/llamacpp"
	"github.com/baton/baton/workers/engine/sim"
)

const inspectLimit = 2 * time.Minute

// engineBuild is a llama.cpp that loads here.
type engineBuild struct {
	llamalib.Library
	llamacpp.Build
}

func (f libraryFlags) options(a app) llamalib.Options {
	o := llamalib.Options{
		Dir: f.LlamaLib, From: llamalib.Source(f.From), SourceDir: f.LlamaSource, ReleaseURL: f.ReleaseURL, ManifestSHA256: f.ReleaseDigest,
		CacheDir: a.cacheDir, Host: llamalib.ThisHost(), Progress: a.display,
	}
	if f.Backend != "auto" {
		o.Backend = llamalib.Backend(f.Backend)
	}
	return o
}

// ensureEngine finds or installs a library.
func ensureEngine(ctx context.Context, o llamalib.Options) (found engineBuild, err error) {
	o.Check = func(ctx context.Context, dir string) (gpus int, err error) {
		found.Build, err = inspect(ctx, o.CacheDir, dir)
		return len(found.GPUs), err
	}
	found.Library, err = llamalib.Ensure(ctx, o)
	return found, err
}

// readyEngine is ensureEngine, and says what the library leaves unused.
func readyEngine(ctx context.Context, o llamalib.Options) (engineBuild, error) {
	found, err := ensureEngine(ctx, o)
	if advice := o.Host.Advice(found.Library, found.CPUFeatures, len(found.GPUs)); err == nil && advice != "" {
		o.Progress.Say(advice)
	}
	return found, err
}

// inspection is what `engine inspect` prints.
type inspection struct {
	Build    llamacpp.Build `json:"build"`
	Outdated bool           `json:"outdated"`
}

// inspect loads the library in another process, which a bad one may crash.
func inspect(ctx context.Context, cacheDir, dir string) (llamacpp.Build, error) {
	ctx, cancel := context.WithTimeout(ctx, inspectLimit)
	defer cancel()
	found, err := askSelf[inspection](ctx, cacheDir, nil, "engine", "inspect", dir)
	if crash, ok := errors.AsType[*crashError](err); ok {
		return found.Build, fmt.Errorf("the llama.cpp in %s crashes when loaded (%w); it may be damaged or built for another CPU", dir, crash)
	}
	if found.Outdated {
		return found.Build, llamalib.ErrOutdated
	}
	return found.Build, err
}

type inspectCommand struct {
	Dir string `arg:""`
}

func (c *inspectCommand) Run() error {
	build, err := llamacpp.Inspect(c.Dir)
	outdated := errors.Is(err, llamalib.ErrOutdated)
	if err != nil && !outdated {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(inspection{Build: build, Outdated: outdated})
}

// fetchModel points the flags at the GGUF files of the model and its draft model.
func (f *engineFlags) fetchModel(ctx context.Context, a app) error {
	if f.simulated() {
		f.ModelName = f.name()
		_, err := sim.LoadProfile(f.SimProfile)
		return err
	}
	model, err := models.Resolve(ctx, f.Model, a.cacheDir, a.display)
	f.ModelName, f.Model = cmp.Or(f.ModelName, model.Name), model.Path
	if err != nil || f.DraftModel == "" {
		return err
	}
	model, err = models.Resolve(ctx, f.DraftModel, a.cacheDir, a.display)
	if err != nil {
		return fmt.Errorf("--draft-model: %w", err)
	}
	f.DraftModel = model.Path
	return nil
}

// readyEngine returns no library for sim, which needs none.
func (f engineFlags) readyEngine(ctx context.Context, a app) (engineBuild, error) {
	if f.simulated() {
		return engineBuild{}, nil
	}
	return readyEngine(ctx, f.options(a))
}

type installCommand struct {
	libraryFlags
	Server bool `name:"with-server" help:"Take only a build that has llama-server too, for benchmarks."`
}

func (c *installCommand) Run(ctx context.Context, a app) error {
	o := c.options(a)
	o.Server, o.Upgrade = c.Server, true
	found, err := readyEngine(ctx, o)
	if err == nil {
		_, err = fmt.Println(found.Dir)
	}
	return err
}

type infoCommand struct {
	libraryFlags
	JSON bool `name:"json" help:"Print JSON."`
}

func (c *infoCommand) Run(ctx context.Context, a app) error {
	found, err := ensureEngine(ctx, c.options(a))
	if err != nil {
		return err
	}
	if c.JSON {
		return json.NewEncoder(os.Stdout).Encode(found.Build)
	}
	fmt.Printf("Library: %s\nBuild:   llama.cpp %s, %s\nggml:    %s\nCPU:     %s\n", found.Dir, found.Version, found.Describe(), found.GGMLVersion, strings.Join(found.CPUFeatures, " "))
	for i, gpu := range found.GPUs {
		fmt.Printf("GPU %d:   %s (%s)\n", i, gpu.Name, gpu.Description)
	}
	if len(found.GPUs) == 0 {
		fmt.Println("GPU:     none")
	}
	return nil
}
