package main

import (
	"cmp"
	"fmt"
	"runtime"
	"runtime/debug"

	"github.com/baton/baton/services/host/gpu"
	"github.com/baton/baton/services/models/llamalib"
)

// version is set by the linker for a release.
var version string

type versionCommand struct{}

func buildVersion() (release, commit string) {
	var module string
	commit = "unknown"
	if build, ok := debug.ReadBuildInfo(); ok {
		module = build.Main.Version
		for _, setting := range build.Settings {
			if setting.Key == "vcs.revision" {
				commit = setting.Value
			} else if setting.Key == "vcs.modified" && setting.Value == "true" {
				commit += ", with changes"
			}
		}
	}
	return cmp.Or(version, module, "(devel)"), commit
}

func (versionCommand) Run() error {
	release, commit := buildVersion()
	nvml := "not in this build"
	if gpu.BuiltIn {
		nvml = "built in"
	}
	_, err := fmt.Printf("baton %s\ncommit:    %s\nplatform:  %s/%s, %s\nllama.cpp: %s\nNVML:      %s\n",
		release, commit, runtime.GOOS, runtime.GOARCH, runtime.Version(), llamalib.Version, nvml)
	return err
}
