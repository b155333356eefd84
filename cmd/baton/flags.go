package main

import (
	"cmp"
	"fmt"
	"strconv"

	"github.com/baton/baton/cmd/baton/internal/settings"
	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/cores"
	"github.com/baton/baton/services/models"
	"github.com/baton/baton/workers"
)

// libraryFlags say which llama.cpp to use.
type libraryFlags struct {
	LlamaLib   string `help:"Folder of your own llama.cpp b9222 shared libraries, in place of an installed one." placeholder:"DIR"`
	From       string `help:"Where llama.cpp comes from: auto, conda or release." enum:"auto,conda,release" default:"auto"`
	ReleaseURL string `help:"Mirror of the folder that holds llama.cpp's release archives." placeholder:"URL"`
}

// engineFlags are the same for both roles.
type engineFlags struct {
	modelFlag
	ModelName    string `help:"Name that clients ask for (default: the repository's, folder's or file's)." placeholder:"NAME"`
	ChatTemplate string `help:"Jinja file to use in place of the model's chat template." placeholder:"FILE"`
	Engine       string `help:"Inference engine." enum:"llamacpp" default:"llamacpp"`
	libraryFlags
	KVType       string         `name:"kv-type" help:"Type of the KV cache: f16 or q8_0." enum:"f16,q8_0" default:"f16"`
	KVStore      settings.Bytes `name:"kv-store" help:"Host memory of each worker for blocks in transfer." default:"512MiB"`
	Chunk        int            `help:"Prompt tokens that a decode worker computes between two steps (default: 64 on a CPU, 512 on a GPU)." placeholder:"N"`
	GPULayers    int            `name:"gpu-layers" help:"Layers on the GPUs (default: all that fit)." placeholder:"N"`
	GPUSplitMode string         `name:"gpu-split-mode" help:"How a worker's GPUs share the model: layer, row or tensor." enum:"layer,row,tensor" default:"layer"`
	TensorSplit  []float32      `help:"Share of the model for each of a worker's GPUs, such as 3,1 (default: by free memory)." placeholder:"SHARE"`
	CPUMoE       bool           `name:"cpu-moe" help:"Keep a mixture-of-experts model's experts on the CPU, even if they fit the GPUs."`
}

func (f engineFlags) name() string { return cmp.Or(f.ModelName, models.Name(f.Model)) }

// check finds what is wrong before anything is downloaded. It returns the chat template, if one is given.
func (f engineFlags) check() (template string, err error) {
	if f.Chunk < 0 || f.Chunk%kvtransfer.BlockTokens != 0 {
		return "", fmt.Errorf("--chunk must be a multiple of %d, not %d", kvtransfer.BlockTokens, f.Chunk)
	}
	if f.ChatTemplate == "" {
		return "", nil
	}
	if template, err = settings.ReadTemplate(f.ChatTemplate); err == nil {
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
		"--chat-template=" + f.ChatTemplate,
		"--kv-type=" + f.KVType, fmt.Sprintf("--kv-store=%d", f.KVStore), fmt.Sprintf("--chunk=%d", f.Chunk),
		fmt.Sprintf("--gpu-layers=%d", f.GPULayers), "--gpu-split-mode=" + f.GPUSplitMode, "--cpu-moe=" + strconv.FormatBool(f.CPUMoE),
	}
	for _, share := range f.TensorSplit {
		args = append(args, fmt.Sprintf("--tensor-split=%g", share))
	}
	return args
}

// roleFlags are set for each role.
type roleFlags struct {
	Context int           `help:"KV space in tokens, shared by a worker's sequences (default: by free memory)." placeholder:"N"`
	Slots   int           `help:"Sequences in a worker's engine at once (default: by KV space)." placeholder:"N"`
	Batch   int           `help:"Tokens in one engine call, a multiple of 64 (default: 512; 2048 for prefill on a GPU)." placeholder:"N"`
	Threads int           `help:"Compute threads of a worker (default: one for each of its cores)." placeholder:"N"`
	Cores   cores.List    `help:"CPUs to run on, such as 0-3,8." placeholder:"LIST"`
	GPUs    settings.GPUs `name:"gpus" help:"GPUs to run on, numbered as by 'engine info', or none." placeholder:"LIST"`
}

func (f roleFlags) args() []string {
	args := []string{
		fmt.Sprintf("--context=%d", f.Context), fmt.Sprintf("--slots=%d", f.Slots),
		fmt.Sprintf("--batch=%d", f.Batch), fmt.Sprintf("--threads=%d", f.Threads), "--gpus=" + f.GPUs.String(),
	}
	if len(f.Cores) > 0 {
		args = append(args, "--cores="+f.Cores.String())
	}
	return args
}
