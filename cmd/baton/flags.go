package main

import (
	"cmp"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/baton/baton/workers/engine/remote"

	"github.com/baton/baton/cmd/baton/internal/settings"
	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/host/cores"
	"github.com/baton/baton/services/models"
	"github.com/baton/baton/workers"
)

// libraryFlags say which llama.cpp to use.
type libraryFlags struct {
	LlamaLib      string `help:"Folder of your own llama.cpp 1.x shared libraries, in place of an installed one." placeholder:"DIR"`
	From          string `help:"Where to look first for llama.cpp: auto, release, conda or source." enum:"auto,release,conda,source" default:"auto"`
	Backend       string `help:"What llama.cpp is installed for: auto, cuda, rocm, vulkan, metal or cpu." enum:"auto,cuda,rocm,vulkan,metal,cpu" default:"auto"`
	LlamaSource   string `help:"Checkout of llama.cpp to build from (default: the pinned source, through pip)." placeholder:"DIR"`
	ReleaseURL    string `help:"Mirror of llama.cpp's release: one folder with the manifest and the archives." placeholder:"URL"`
	ReleaseDigest string `help:"SHA-256 of the manifest, for a mirror with archives of your own (default: the pinned one)." placeholder:"HEX"`
}

// engineFlags are the same for both roles.
type engineFlags struct {
	modelFlag
	ModelName    string `help:"Name that clients ask for (default: the repository's, folder's or file's)." placeholder:"NAME"`
	ChatTemplate string `help:"Jinja file to use in place of the model's chat template." placeholder:"FILE"`
	Engine       string `help:"Inference engine: llamacpp, sim for a timing model with no weights, or for 'worker' a vllm or sglang server." enum:"llamacpp,sim,vllm,sglang" default:"llamacpp"`
	libraryFlags
	kvFlags
	simFlags
	Chunk        settings.Chunk `help:"Prompt tokens that a decode worker computes between two steps, or off to put prompts first (default: auto, what keeps the ITL objective)." placeholder:"N"`
	Speculate    string         `help:"auto guesses tokens ahead wherever that pays; off never does." enum:"auto,off" default:"auto"`
	DraftModel   string         `help:"Small model of the same family to guess with, besides prompt lookup; under sim, a profile." placeholder:"MODEL"`
	HangTimeout  time.Duration  `help:"An engine call that takes so long ends its worker (default: 10 times the longest predicted, at least 30s)." placeholder:"DURATION"`
	GPULayers    int            `name:"gpu-layers" help:"Layers on the GPUs (default: all that fit)." placeholder:"N"`
	GPUSplitMode string         `name:"gpu-split-mode" help:"How a worker's GPUs share the model: layer, tensor, or row where the backend has that." enum:"layer,row,tensor" default:"layer"`
	TensorSplit  []float32      `help:"Share of the model for each of a worker's GPUs, such as 3,1 (default: by free memory)." placeholder:"SHARE"`
	CPUMoE       bool           `name:"cpu-moe" help:"Keep a mixture-of-experts model's experts on the CPU, even if they fit the GPUs."`
}

// kvFlags say how KV is written down and kept.
type kvFlags struct {
	KVType        string          `name:"kv-type" help:"Type of the KV cache: f16, q8_0, or auto for f16 unless decode measures q8_0 to be much faster, prefill included." enum:"auto,f16,q8_0" default:"auto"`
	KVWire        string          `name:"kv-wire" help:"KV between workers: auto is the smaller of their types; q8_0 also between two in f16." enum:"auto,q8_0" default:"auto"`
	KVLink        kvtransfer.Rate `name:"kv-link" help:"Cap on the KV that a worker sends, and on what it receives, such as 10Gbit (default: none)." placeholder:"SPEED"`
	KVStore       settings.Bytes  `name:"kv-store" help:"Host memory of each worker for cached blocks and those in transfer (default: 512MiB or more, by KV space and free memory)." placeholder:"SIZE"`
	KVDisk        settings.Bytes  `name:"kv-disk" help:"Disk space of each worker for cached blocks, which outlast a restart (default: none)." placeholder:"SIZE"`
	KVDiskDir     string          `name:"kv-disk-dir" help:"Folder for those (default: --cache-dir)." placeholder:"DIR"`
	KVRetainShare float64         `name:"kv-retain-share" help:"Part of a worker's store that one tenant can have kept for longer by cache_control." default:"0.25"`
}

func (f kvFlags) check() error {
	switch {
	case !(f.KVRetainShare >= 0 && f.KVRetainShare <= 1):
		return errors.New("--kv-retain-share must be 0 to 1")
	case f.KVDiskDir != "" && f.KVDisk == 0:
		return errors.New("--kv-disk-dir needs --kv-disk, the space to use there")
	}
	return nil
}

func (f kvFlags) args() []string {
	args := []string{"--kv-type=" + f.KVType, "--kv-wire=" + f.KVWire, "--kv-link=" + f.KVLink.String(), "--kv-disk-dir=" + f.KVDiskDir, fmt.Sprintf("--kv-retain-share=%g", f.KVRetainShare)}
	if f.KVStore > 0 {
		args = append(args, fmt.Sprintf("--kv-store=%d", f.KVStore))
	}
	if f.KVDisk > 0 {
		args = append(args, fmt.Sprintf("--kv-disk=%d", f.KVDisk))
	}
	return args
}

// simFlags are for the sim engine.
type simFlags struct {
	SimProfile    string  `help:"What sim simulates: a YAML file, or h100-8b, h100-1b or instant." default:"${profile}" placeholder:"PROFILE"`
	SimSpeed      float64 `help:"How many times as fast as its profile sim runs." default:"1"`
	SimTokenBytes int     `help:"Bytes of KV that sim really moves for a token (default: the profile's)." placeholder:"N"`
}

func (f engineFlags) simulated() bool { return f.Engine == "sim" }

func (f engineFlags) external() bool { return f.Engine == remote.VLLM || f.Engine == remote.SGLang }

func (f engineFlags) name() string {
	if f.simulated() {
		return cmp.Or(f.ModelName, "sim")
	}
	return cmp.Or(f.ModelName, models.Name(f.Model))
}

// check finds what is wrong before anything is downloaded. It returns the chat template, if one is given.
func (f engineFlags) check() (template string, err error) {
	if f.external() {
		return "", fmt.Errorf("--engine %[1]s needs a worker for each server: run `baton gateway`, and `baton worker --engine %[1]s --engine-url URL`", f.Engine)
	}
	if f.HangTimeout < 0 {
		return "", errors.New("--hang-timeout cannot be negative")
	}
	if f.DraftModel != "" && f.Speculate == "off" {
		return "", errors.New("--draft-model is of no use with --speculate off; leave one out")
	}
	if err := f.kvFlags.check(); err != nil || f.ChatTemplate == "" {
		return "", err
	}
	template, err = settings.ReadTemplate(f.ChatTemplate)
	if err == nil {
		err = workers.CheckTemplate(template)
	}
	if err != nil {
		return "", fmt.Errorf("--chat-template %s: %w", f.ChatTemplate, err)
	}
	return template, nil
}

// args passes the settings on to a worker process, whose model and library are already found.
func (f engineFlags) args() []string {
	args := []string{
		"--model=" + f.Model, "--model-name=" + f.ModelName, "--engine=" + f.Engine, "--llama-lib=" + f.LlamaLib,
		"--chat-template=" + f.ChatTemplate, "--hang-timeout=" + f.HangTimeout.String(),
		"--chunk=" + f.Chunk.String(), "--speculate=" + f.Speculate, "--draft-model=" + f.DraftModel,
		"--sim-profile=" + f.SimProfile, fmt.Sprintf("--sim-speed=%g", f.SimSpeed), fmt.Sprintf("--sim-token-bytes=%d", f.SimTokenBytes),
		fmt.Sprintf("--gpu-layers=%d", f.GPULayers), "--gpu-split-mode=" + f.GPUSplitMode, "--cpu-moe=" + strconv.FormatBool(f.CPUMoE),
	}
	for _, share := range f.TensorSplit {
		args = append(args, fmt.Sprintf("--tensor-split=%g", share))
	}
	return append(args, f.kvFlags.args()...)
}

// roleFlags are set for each role.
type roleFlags struct {
	Context  int           `help:"KV space in tokens, shared by a worker's sequences (default: by free memory)." placeholder:"N"`
	Slots    int           `help:"Sequences in a worker's engine at once (default: by KV space)." placeholder:"N"`
	Batch    int           `help:"Tokens in one engine call, a multiple of 64 (default: 512; 2048 for prefill on a GPU)." placeholder:"N"`
	Threads  int           `help:"Compute threads of a worker (default: one for each of its cores)." placeholder:"N"`
	Cores    cores.List    `help:"CPUs to run on, such as 0-3,8." placeholder:"LIST"`
	GPUs     settings.GPUs `name:"gpus" help:"GPUs to run on, numbered as by 'engine info', or none." placeholder:"LIST"`
	NVMLGPUs []string      `name:"nvml-gpus" help:"GPUs to watch through NVML, by UUID or PCI bus id, or all (default: those that the engine uses)." placeholder:"ID"`
}

func (f roleFlags) args() []string {
	args := []string{
		fmt.Sprintf("--context=%d", f.Context), fmt.Sprintf("--slots=%d", f.Slots),
		fmt.Sprintf("--batch=%d", f.Batch), fmt.Sprintf("--threads=%d", f.Threads), "--gpus=" + f.GPUs.String(),
	}
	for _, id := range f.NVMLGPUs {
		args = append(args, "--nvml-gpus="+id)
	}
	if len(f.Cores) > 0 {
		args = append(args, "--cores="+f.Cores.String())
	}
	return args
}
