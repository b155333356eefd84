package llamalib

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"time"
)

const (
	// conda-forge has numbered llama.cpp by its nightly builds, of which b12359 is 1.0.0. It may yet change to the version.
	condaSpec = "llama.cpp>=1,<2|>=12359"

	condaSolveLimit   = 2 * time.Minute
	condaInstallLimit = time.Hour
)

// condaNetwork makes an unreachable channel fail within seconds, under micromamba, mamba and conda.
var condaNetwork = []string{
	"MAMBA_REMOTE_CONNECT_TIMEOUT_SECS=5", "MAMBA_REMOTE_MAX_RETRIES=0",
	"CONDA_REMOTE_CONNECT_TIMEOUT_SECS=5", "CONDA_REMOTE_MAX_RETRIES=0",
}

// condaCandidates leaves the variant to the solver, which prefers CUDA where there is a driver.
func condaCandidates(o Options) ([]candidate, error) {
	tool := findTool("micromamba", "mamba", "conda")
	if tool == "" {
		return nil, errors.New("none of micromamba, mamba and conda is on PATH")
	}
	fill := func(ctx context.Context, folder string) error {
		create := []string{tool, "create", "--yes", "--quiet", "--prefix", filepath.Join(folder, librariesFolder),
			"--override-channels", "--channel", "conda-forge", condaSpec}
		err := command{args: append(create, "--dry-run"), defaults: condaNetwork, limit: condaSolveLimit}.run(ctx)
		if failed, ok := errors.AsType[*failure](err); ok {
			return fmt.Errorf("%s finds no llama.cpp 1.x there (%w)", failed.tool, failed.cause)
		}
		task := o.Progress.Start("Installing llama.cpp with "+filepath.Base(tool), 0, -1)
		defer task.End()
		return command{args: create, limit: condaInstallLimit}.run(ctx)
	}
	return []candidate{{installation: installation{Name: string(Conda), From: Conda}, fill: fill}}, nil
}
