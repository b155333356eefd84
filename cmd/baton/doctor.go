package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"strings"

	"github.com/baton/baton/cmd/baton/internal/doctor"
	"github.com/baton/baton/services/models/llamalib"
	"github.com/baton/baton/workers/engine/llamacpp"
)

type doctorCommand struct {
	Model string `help:"@doctor.model" placeholder:"MODEL"`
	libraryFlags
	JSON bool `name:"json" help:"Print JSON."`
}

func (c *doctorCommand) Run(ctx context.Context, a app) error {
	release, commit := buildVersion()
	report := doctor.Run(ctx, doctor.Config{
		Version:  release + ", commit " + commit,
		Host:     llamalib.ThisHost(),
		Model:    c.Model,
		CacheDir: a.cacheDir,
		Display:  a.display,
		Engine: func(ctx context.Context) (llamalib.Library, llamacpp.Build, error) {
			found, err := ensureEngine(ctx, c.options(a))
			return found.Library, found.Build, err
		},
		Spawn: func(ctx context.Context, env []string, task doctor.Task) (doctor.Result, error) {
			encoded, err := json.Marshal(task)
			if err != nil {
				return doctor.Result{}, err
			}
			return runSubprocess[doctor.Result](ctx, a.cacheDir, env, "engine", "checkup", string(encoded))
		},
	})
	if ctx.Err() != nil {
		return ctx.Err()
	}
	var err error
	if c.JSON {
		err = json.NewEncoder(os.Stdout).Encode(report)
	} else {
		err = report.Print(os.Stdout)
	}
	if err == nil && !report.Passed {
		err = fmt.Errorf("these checks failed: %s", strings.Join(report.Failed(), ", "))
	}
	return err
}

type checkupCommand struct {
	Task string `arg:""`
}

func (c *checkupCommand) Run(ctx context.Context) error {
	var task doctor.Task
	if err := json.Unmarshal([]byte(c.Task), &task); err != nil {
		return err
	}
	return replyToParent(task.Run(ctx))
}
