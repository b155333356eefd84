package llamalib

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/baton/baton/services/models/download"
)

// archive is a prebuilt llama.cpp, named llama-TAG-bin-VARIANT.tar.gz.
type archive struct {
	platform string
	backend  Backend
	repo     string
	variant  string
	// cuda is the version of the CUDA toolkit that the archive was built with. That toolkit's runtime is in a second archive.
	cuda majorMinor
}

// archives lists the archives for each platform and backend, best first. On arm64 the builder repository's
// archives come first, as in yzma, because upstream's need a newer C library.
var archives = []archive{
	{platform: "linux/amd64", backend: CUDA, repo: upstreamRepo, variant: "ubuntu-cuda-13.5-x64", cuda: majorMinor{13, 5}},
	{platform: "linux/amd64", backend: CUDA, repo: upstreamRepo, variant: "ubuntu-cuda-12.8-x64", cuda: majorMinor{12, 8}},
	{platform: "linux/amd64", backend: ROCm, repo: upstreamRepo, variant: "ubuntu-rocm-10.0-x64"},
	{platform: "linux/amd64", backend: Vulkan, repo: upstreamRepo, variant: "ubuntu-vulkan-x64"},
	{platform: "linux/amd64", backend: CPU, repo: upstreamRepo, variant: "ubuntu-x64"},
	{platform: "linux/arm64", backend: CUDA, repo: upstreamRepo, variant: "ubuntu-cuda-13.5-arm64", cuda: majorMinor{13, 5}},
	{platform: "linux/arm64", backend: Vulkan, repo: builderRepo, variant: "ubuntu-vulkan-arm64"},
	{platform: "linux/arm64", backend: CPU, repo: builderRepo, variant: "ubuntu-cpu-arm64"},
	{platform: "linux/arm64", backend: CPU, repo: upstreamRepo, variant: "ubuntu-arm64"},
	{platform: "darwin/arm64", backend: Metal, repo: upstreamRepo, variant: "macos-arm64"},
	{platform: "darwin/amd64", backend: CPU, repo: upstreamRepo, variant: "macos-x64"},
}

// archiveCandidates returns the release archives for this host. Downloads stay in root until they are unpacked,
// so that a later run can resume an interrupted one.
func archiveCandidates(ctx context.Context, o Options, backends []Backend, root string) ([]candidate, error) {
	m, err := readManifest(ctx, o)
	if err != nil {
		return nil, err
	}
	var candidates []candidate
	for _, backend := range backends {
		var driver nvidiaDriver
		if backend == CUDA {
			driver = readNVIDIADriver(ctx)
		}
		for _, a := range archives {
			if a.backend == backend && a.platform == o.Host.OS+"/"+o.Host.Arch {
				candidates = append(candidates, a.candidate(o, m.Sources[a.repo], driver, root))
			}
		}
	}
	return candidates, nil
}

func (a archive) candidate(o Options, published release, driver nvidiaDriver, root string) candidate {
	c := candidate{
		installation: installation{Name: string(Release) + "-" + a.variant, From: Release},
		label:        "the archive " + a.variant,
		needsGPU:     a.backend != CPU && a.backend != Metal,
	}
	names := []string{fmt.Sprintf("llama-%s-bin-%s.tar.gz", published.Tag, a.variant)}
	switch a.backend {
	case CUDA:
		names = append(names, "cudart-"+names[0])
		c.unusable = driver.canRun(a.cuda)
	case ROCm:
		if findTool("rocminfo", "/opt/rocm/bin/rocminfo") == "" {
			c.unusable = errors.New("ROCm is not installed (rocminfo is missing)")
		}
	}
	for _, name := range names {
		if published.Assets[name].SHA256 == "" {
			c.unusable = fmt.Errorf("%s has no digest for %s", manifestName, name)
		}
	}
	c.fill = func(ctx context.Context, folder string) error {
		for _, name := range names {
			file := download.File{URL: assetURL(o.ReleaseURL, a.repo, published.Tag, name), Label: name, Path: filepath.Join(root, name)}
			file.Verify = func(path string) error { return download.CheckSHA256(path, published.Assets[name].SHA256) }
			if err := download.Fetch(ctx, file, o.Progress); err != nil {
				return err
			}
			if err := errors.Join(unpack(file.Path, filepath.Join(folder, librariesFolder), flatten), os.Remove(file.Path)); err != nil {
				return err
			}
		}
		return nil
	}
	return c
}
