package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/baton/baton/cmd/baton/internal/cluster"
	"github.com/baton/baton/services/llamalib"
	"github.com/baton/baton/services/models"
	"github.com/baton/baton/workers/engine/llamacpp"
	"github.com/baton/baton/workers/engine/sim"
)

const inspectLimit = 2 * time.Minute

func (f libraryFlags) ensure(ctx context.Context, a app) (string, error) {
	return llamalib.Ensure(ctx, llamalib.Options{
		Dir: f.LlamaLib, From: llamalib.Source(f.From), ReleaseURL: f.ReleaseURL, CacheDir: a.cacheDir, Progress: a.display,
		Check: func(ctx context.Context, dir string) error {
			_, err := inspect(ctx, a, dir)
			return err
		},
	})
}

// ready returns a library that loads, and says what it leaves unused.
func (f libraryFlags) ready(ctx context.Context, a app) (dir string, build llamacpp.Build, err error) {
	if dir, err = f.ensure(ctx, a); err != nil {
		return "", build, err
	}
	if build, err = inspect(ctx, a, dir); err != nil {
		return "", build, err
	}
	if advice := llamalib.ThisHost().Advice(build.CPUFeatures, len(build.GPUs)); advice != "" {
		a.display.Say(advice)
	}
	return dir, build, nil
}

// inspect loads the library in another process, which a bad one may crash.
func inspect(ctx context.Context, a app, dir string) (build llamacpp.Build, err error) {
	self, err := os.Executable()
	if err != nil {
		return build, err
	}
	ctx, cancel := context.WithTimeout(ctx, inspectLimit)
	defer cancel()
	command := exec.CommandContext(ctx, self, "engine", "info", "--json", "--llama-lib="+dir, "--cache-dir="+a.cacheDir)
	var complaint bytes.Buffer
	command.Env, command.Stderr = cluster.ChildEnvironment(), &complaint
	output, err := command.Output()
	if _, refusal, refused := strings.Cut(complaint.String(), errorPrefix); err != nil && refused {
		return build, errors.New(strings.TrimSpace(refusal))
	}
	if err != nil {
		firstLine, _, _ := strings.Cut(complaint.String(), "\n")
		return build, fmt.Errorf("the llama.cpp in %s crashes when loaded (%w: %s); it may be damaged or built for another CPU", dir, err, firstLine)
	}
	return build, json.Unmarshal(output, &build)
}

// fetchModel points the flags at the GGUF files of the model and its draft model.
func (f *engineFlags) fetchModel(ctx context.Context, a app) error {
	if f.simulated() {
		f.ModelName = f.name()
		_, err := sim.LoadProfile(f.SimProfile)
		return err
	}
	model, err := models.Resolve(ctx, f.Model, a.cacheDir, a.display)
	if f.ModelName, f.Model = cmp.Or(f.ModelName, model.Name), model.Path; err != nil || f.DraftModel == "" {
		return err
	}
	if model, err = models.Resolve(ctx, f.DraftModel, a.cacheDir, a.display); err != nil {
		return fmt.Errorf("--draft-model: %w", err)
	}
	f.DraftModel = model.Path
	return nil
}

// readyEngine is ready, except that sim needs no library.
func (f engineFlags) readyEngine(ctx context.Context, a app) (dir string, build llamacpp.Build, err error) {
	if f.simulated() {
		return "", build, nil
	}
	return f.ready(ctx, a)
}

type installCommand struct{ libraryFlags }

func (c *installCommand) Run(ctx context.Context, a app) error {
	dir, _, err := c.ready(ctx, a)
	if err == nil {
		_, err = fmt.Println(dir)
	}
	return err
}

type infoCommand struct {
	libraryFlags
	JSON bool `name:"json" help:"Print JSON."`
}

func (c *infoCommand) Run(ctx context.Context, a app) error {
	dir, err := c.ensure(ctx, a)
	if err != nil {
		return err
	}
	build, err := llamacpp.Inspect(dir)
	if err != nil {
		return err
	}
	if c.JSON {
		return json.NewEncoder(os.Stdout).Encode(build)
	}
	fmt.Printf("Library: %s\nggml:    %s\nCPU:     %s\n", dir, build.GGMLVersion, strings.Join(build.CPUFeatures, " "))
	for i, gpu := range build.GPUs {
		fmt.Printf("GPU %d:   %s (%s)\n", i, gpu.Name, gpu.Description)
	}
	if len(build.GPUs) == 0 {
		fmt.Println("GPU:     none")
	}
	return nil
}
