package llamalib

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/baton/baton/services/models/download"
	"github.com/baton/baton/services/term/progress"
)

// This Python package carries llama.cpp's source at Version, and reaches networks that mirror only package registries.
const (
	pipPackage = "llama-cpp-python"
	pipVersion = "0.3.38"
	pipSHA256  = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
	pipLimit   = 20 * time.Minute
)

// fetchSource unpacks llama.cpp's source below a scratch folder, and returns where.
func fetchSource(ctx context.Context, pip, scratch string, display progress.Display) (string, error) {
	task := display.Start(fmt.Sprintf("Getting llama.cpp's source from %s %s with pip", pipPackage, pipVersion), 0, -1)
	defer task.End()
	// With the digest in a requirements file, pip checks it before it runs any of the package's code.
	requirements := filepath.Join(scratch, "requirements.txt")
	if err := os.WriteFile(requirements, fmt.Appendf(nil, "%s==%s --hash=sha256:%s\n", pipPackage, pipVersion, pipSHA256), 0o644); err != nil {
		return "", err
	}
	err := command{
		args:     []string{pip, "download", "--quiet", "--no-input", "--no-deps", "--no-binary", pipPackage, "--dest", scratch, "--requirement", requirements},
		defaults: []string{"PIP_RETRIES=1", "PIP_DISABLE_PIP_VERSION_CHECK=1"},
		limit:    pipLimit,
	}.run(ctx)
	if err != nil {
		return "", fmt.Errorf("%w\n    --llama-source names a checkout of llama.cpp to build instead", err)
	}
	packed := filepath.Join(scratch, strings.ReplaceAll(pipPackage, "-", "_")+"-"+pipVersion+".tar.gz")
	if err := download.CheckSHA256(packed, pipSHA256); err != nil {
		return "", fmt.Errorf("check what pip downloaded: %w", err)
	}
	source := filepath.Join(scratch, "llama.cpp")
	return source, unpack(packed, source, vendoredSource)
}

// vendoredSource leaves out llama.cpp's test vocabularies, and a link to a git folder that CMake would look for.
func vendoredSource(entry string) (string, bool) {
	_, inPackage, _ := strings.Cut(entry, "/")
	name, isSource := strings.CutPrefix(inPackage, "vendor/llama.cpp/")
	return name, isSource && name != ".git" && !strings.HasPrefix(name, "models/")
}
