package llamalib

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"time"
)

const (
	// conda-forge numbers llama.cpp by nightly build, where 12359 is 1.0.0. The spec also accepts 1.x, in case that changes.
	condaSpec = "llama.cpp>=1,<2|>=12359"

	condaSolveTimeout   = 2 * time.Minute
	condaInstallTimeout = time.Hour
)

// condaNetwork makes an unreachable channel fail within seconds, under micromamba, mamba and conda.
var condaNetwork = []string{
	"MAMBA_REMOTE_CONNECT_TIMEOUT_SECS=5", "MAMBA_REMOTE_MAX_RETRIES=0",
	"CONDA_REMOTE_CONNECT_TIMEOUT_SECS=5", "CONDA_REMOTE_MAX_RETRIES=0",
}

// condaCandidates returns a single candidate. Conda's solver picks the variant, and prefers CUDA where there is a driver.
func condaCandidates(o Options) ([]candidate, error) {
	tool := findTool("micromamba", "mamba", "conda")
	if tool == "" {
		return nil, errors.New("none of micromamba, mamba and conda is on PATH")
	}
	fill := func(ctx context.Context, folder string) error {
		create := []string{tool, "create", "--yes", "--quiet", "--prefix", filepath.Join(folder, librariesFolder),
			"--override-channels", "--channel", "conda-forge", condaSpec}
		err := command{args: append(create, "--dry-run"), defaultEnv: condaNetwork, timeout: condaSolveTimeout}.run(ctx)
		if failed, ok := errors.AsType[*commandError](err); ok {
			return fmt.Errorf("%s finds no llama.cpp 1.x there (%w)", failed.tool, failed.cause)
		}
		task := o.Progress.Start("Installing llama.cpp with "+filepath.Base(tool), 0, -1)
		defer task.End()
		return command{args: create, timeout: condaInstallTimeout}.run(ctx)
	}
	return []candidate{{installation: installation{Name: string(Conda), From: Conda}, fill: fill}}, nil
}
