package main

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/baton/baton/benchmarks/internal/servers"
	"github.com/baton/baton/services/host/cores"
	"github.com/baton/baton/services/models"
	"github.com/baton/baton/services/models/llamalib"
)

// setup is the programs, the library and the model file that all arms use.
type setup struct {
	baton                  servers.Baton
	library, server, model string
	cores                  int
	build                  struct {
		Version string `json:"version"`
		GPUs    []struct {
			Description string `json:"description"`
		} `json:"gpus"`
	}
}

func prepare(ctx context.Context, baton servers.Baton, model string) (s setup, err error) {
	s = setup{baton: baton, cores: len(cores.Physical(nil))}
	s.model, err = baton.Output(ctx, "model", "pull", model)
	if err != nil {
		return s, err
	}
	s.library, err = baton.Output(ctx, "engine", "install", "--with-server")
	if err != nil {
		return s, err
	}
	server, ok := llamalib.Library{Dir: s.library}.Server()
	if !ok {
		return s, fmt.Errorf("there is no llama-server beside the library in %s", s.library)
	}
	s.server = server
	info, err := baton.Output(ctx, "engine", "info", "--json", "--llama-lib", s.library)
	if err == nil {
		err = json.Unmarshal([]byte(info), &s.build)
	}
	return s, err
}

func (s setup) describe(model string) string {
	if strings.HasPrefix(model, models.RandomPrefix) {
		model += " (random weights)"
	}
	devices := []string{fmt.Sprintf("%d cores", s.cores)}
	for _, gpu := range s.build.GPUs {
		devices = append(devices, gpu.Description)
	}
	text := fmt.Sprintf("%s on llama.cpp %s, with %s.", model, s.build.Version, strings.Join(devices, " and "))
	if len(s.build.GPUs) > 0 {
		text += " A replica for each core is left out, since it is a tuning for CPUs."
	}
	return text
}

// arm is one way to serve the model. Each of its commands starts one replica.
type arm struct {
	name     string
	commands []servers.Command
}

func (s setup) arms() []arm {
	up := func(flags ...string) []servers.Command {
		return []servers.Command{s.baton.Up(append([]string{"--model", s.model, "--llama-lib", s.library}, flags...)...)}
	}
	// The number of threads equals llama-server's default, except under taskset or a container's quota, which llama-server ignores.
	peer := func(threads int, flags ...string) []servers.Command {
		words := []string{s.server, "--model", s.model, "--port", servers.PortMark, "--threads", strconv.Itoa(threads)}
		return []servers.Command{servers.Outside("llama-server", append(words, flags...))}
	}
	arms := []arm{
		colocatedArm: {"Baton, `--prefill 0`", up("--prefill", "0")},
		peerArm:      {"`llama-server`", peer(s.cores)},
		batonArm:     {"Baton", up()},
		{"With `-b 128 -ub 128`", peer(s.cores, "-b", "128", "-ub", "128")},
	}
	if len(s.build.GPUs) == 0 {
		arms = append(arms, arm{"A replica for each core", slices.Repeat(peer(1), s.cores)})
	}
	return arms
}
