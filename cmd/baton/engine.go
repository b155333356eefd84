package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/baton/baton/services/models/llamalib"
	"github.com/baton/baton/workers/engine/llamacpp"
)

const inspectLimit = 2 * time.Minute

// engineBuild is an installation of llama.cpp that has been seen to load on this machine.
type engineBuild struct {
	llamalib.Library
	llamacpp.Build
}

// ensureEngine finds or installs llama.cpp, and checks that it loads.
func ensureEngine(ctx context.Context, o llamalib.Options) (found engineBuild, err error) {
	o.Check = func(ctx context.Context, dir string) (gpus int, err error) {
		found.Build, err = inspect(ctx, o.CacheDir, dir)
		return len(found.GPUs), err
	}
	found.Library, err = llamalib.Ensure(ctx, o)
	return found, err
}

// ensureEngineAndAdvise also tells the user if the library leaves CPU features or GPUs of this machine unused.
func ensureEngineAndAdvise(ctx context.Context, o llamalib.Options) (engineBuild, error) {
	found, err := ensureEngine(ctx, o)
	if err != nil {
		return found, err
	}
	if advice := o.Host.Advice(found.Library, found.CPUFeatures, len(found.GPUs)); advice != "" {
		o.Progress.Say(advice)
	}
	return found, nil
}

// inspection is the result of `engine inspect`.
type inspection struct {
	Build    llamacpp.Build `json:"build"`
	Outdated bool           `json:"outdated"`
}

// inspect loads the library in a subprocess, since loading a damaged library may crash.
func inspect(ctx context.Context, cacheDir, dir string) (llamacpp.Build, error) {
	ctx, cancel := context.WithTimeout(ctx, inspectLimit)
	defer cancel()
	found, err := runSubprocess[inspection](ctx, cacheDir, nil, "engine", "inspect", dir)
	if crash, ok := errors.AsType[*crashError](err); ok {
		const remedy = "it may be damaged or built for another CPU"
		return found.Build, fmt.Errorf("the llama.cpp in %s crashes when loaded (%w); %s", dir, crash, remedy)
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
	if errors.Is(err, llamalib.ErrOutdated) {
		return replyToParent(inspection{Build: build, Outdated: true}, nil)
	}
	return replyToParent(inspection{Build: build}, err)
}

type installCommand struct {
	libraryFlags
	Server bool `name:"with-server" help:"Take only a build that has llama-server too, for benchmarks."`
}

func (c *installCommand) Run(ctx context.Context, a app) error {
	o := c.options(a)
	o.Server = c.Server
	o.Upgrade = true
	found, err := ensureEngineAndAdvise(ctx, o)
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
	fmt.Printf("Library: %s\n", found.Dir)
	fmt.Printf("Build:   llama.cpp %s, %s\n", found.Version, found.Describe())
	fmt.Printf("ggml:    %s\n", found.GGMLVersion)
	fmt.Printf("CPU:     %s\n", strings.Join(found.CPUFeatures, " "))
	for i, gpu := range found.GPUs {
		fmt.Printf("GPU %d:   %s (%s)\n", i, gpu.Name, gpu.Description)
	}
	if len(found.GPUs) == 0 {
		fmt.Println("GPU:     none")
	}
	return nil
}
