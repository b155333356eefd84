package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/baton/baton/benchmarks/plan"
	"github.com/baton/baton/cmd/baton/internal/settings"
	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/host/cores"
	"github.com/baton/baton/services/models"
	"github.com/baton/baton/services/models/llamalib"
	"github.com/baton/baton/workers"
	"github.com/baton/baton/workers/engine/sim"
)

// libraryFlags say which llama.cpp to use.
type libraryFlags struct {
	LlamaLib      string `help:"Folder of your own llama.cpp 1.x shared libraries, in place of an installed one." placeholder:"DIR"`
	From          string `help:"@from" enum:"auto,release,conda,source" default:"auto"`
	Backend       string `help:"@backend" enum:"auto,cuda,rocm,vulkan,metal,cpu" default:"auto"`
	LlamaSource   string `help:"Checkout of llama.cpp to build from (default: the pinned source, through pip)." placeholder:"DIR"`
	ReleaseURL    string `help:"Mirror of llama.cpp's release: one folder with the manifest and the archives." placeholder:"URL"`
	ReleaseDigest string `help:"SHA-256 of the manifest, for a mirror with archives of your own (default: the pinned one)." placeholder:"HEX"`
}

func (f libraryFlags) options(a app) llamalib.Options {
	o := llamalib.Options{
		Dir:            f.LlamaLib,
		From:           llamalib.Source(f.From),
		SourceDir:      f.LlamaSource,
		ReleaseURL:     f.ReleaseURL,
		ManifestSHA256: f.ReleaseDigest,
		CacheDir:       a.cacheDir,
		Host:           llamalib.ThisHost(),
		Progress:       a.display,
	}
	if f.Backend != "auto" {
		o.Backend = llamalib.Backend(f.Backend)
	}
	return o
}

// engineFlags choose the model and set up the engine. They are the same for prefill and decode workers.
type engineFlags struct {
	modelFlag
	ModelName    string `help:"Name that clients ask for (default: the repository's, folder's or file's)." placeholder:"NAME"`
	ChatTemplate string `help:"Jinja file to use in place of the model's chat template." placeholder:"FILE"`
	Engine       string `help:"@engine" enum:"llamacpp,sim,vllm,sglang" default:"llamacpp"`
	libraryFlags
	kvFlags
	simFlags
	Chunk        settings.Chunk `help:"@chunk" placeholder:"N"`
	Speculate    string         `help:"auto guesses tokens ahead wherever that pays; off never does." enum:"auto,off" default:"auto"`
	DraftModel   string         `help:"@draft-model" placeholder:"MODEL"`
	HangTimeout  time.Duration  `help:"@hang-timeout" placeholder:"DURATION"`
	GPULayers    int            `name:"gpu-layers" help:"Layers on the GPUs (default: all that fit)." placeholder:"N"`
	GPUSplitMode string         `name:"gpu-split-mode" help:"@gpu-split-mode" enum:"layer,row,tensor" default:"layer"`
	TensorSplit  []float32      `help:"@tensor-split" placeholder:"SHARE"`
	CPUMoE       bool           `name:"cpu-moe" help:"Keep a mixture-of-experts model's experts on the CPU, even if they fit the GPUs."`
}

func (f engineFlags) simulated() bool { return f.Engine == "sim" }

func (f engineFlags) external() bool { return f.Engine == workers.VLLM || f.Engine == workers.SGLang }

// servedName is the model's name in requests.
func (f engineFlags) servedName() string {
	if f.simulated() {
		return cmp.Or(f.ModelName, "sim")
	}
	return cmp.Or(f.ModelName, models.Name(f.Model))
}

// check validates the flags of an in-process engine before anything is downloaded. It returns the chat template, if one is given.
func (f engineFlags) check() (template string, err error) {
	if f.external() {
		return "", fmt.Errorf("--engine %[1]s needs a worker for each server: "+
			"run `baton gateway`, and `baton worker --engine %[1]s --engine-url URL`", f.Engine)
	}
	if f.HangTimeout < 0 {
		return "", errors.New("--hang-timeout cannot be negative")
	}
	if f.DraftModel != "" && f.Speculate == "off" {
		return "", errors.New("--draft-model is of no use with --speculate off; leave one out")
	}
	if err := f.kvFlags.check(); err != nil {
		return "", err
	}
	if f.ChatTemplate == "" {
		return "", nil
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

// fetchModel downloads and converts the model and its draft model if need be, and points the flags at their GGUF files.
func (f *engineFlags) fetchModel(ctx context.Context, a app) error {
	if f.simulated() {
		f.ModelName = f.servedName()
		profile, err := f.simProfile(ctx, a)
		if err == nil && f.namesSimModel() && !strings.EqualFold(profile.Model, f.Model) {
			a.display.Say(fmt.Sprintf("Note: --sim-profile %s simulates %s, so --model %s is not used.", f.SimProfile, profile.Model, f.Model))
		}
		return err
	}
	model, err := models.Resolve(ctx, f.Model, a.cacheDir, a.display)
	if err != nil {
		return err
	}
	f.ModelName = cmp.Or(f.ModelName, model.Name)
	f.Model = model.Path
	if f.DraftModel == "" {
		return nil
	}
	draft, err := models.Resolve(ctx, f.DraftModel, a.cacheDir, a.display)
	if err != nil {
		return fmt.Errorf("--draft-model: %w", err)
	}
	f.DraftModel = draft.Path
	return nil
}

// namesSimModel reports whether --model was given. An --extra-model of `up` is not meant, since that is the name of its profile.
func (f engineFlags) namesSimModel() bool {
	return f.Model != models.Default && f.Model != f.SimProfile
}

// simProfile returns what sim simulates: the profile that was given, or else the model that was given, or else the default profile.
func (f engineFlags) simProfile(ctx context.Context, a app) (sim.Profile, error) {
	if f.SimProfile != sim.DefaultProfile || !f.namesSimModel() {
		return sim.LoadProfile(f.SimProfile)
	}
	text, err := plan.SimProfile(ctx, f.Model, a.cacheDir, a.display)
	if err != nil {
		return sim.Profile{}, err
	}
	profile, err := sim.ParseProfile(f.Model, []byte(text), "")
	if err != nil {
		return profile, fmt.Errorf("--model %s cannot be simulated: %w", f.Model, err)
	}
	return profile, nil
}

// fetchLibrary finds or installs llama.cpp. For sim, which needs no library, it returns the zero value.
func (f engineFlags) fetchLibrary(ctx context.Context, a app) (engineBuild, error) {
	if f.simulated() {
		return engineBuild{}, nil
	}
	return ensureEngineAndAdvise(ctx, f.options(a))
}

// withLibrary returns the flags for a child process, which loads the library in dir and installs nothing.
// The installation flags are dropped because a mirror's URL may hold a password, which must be on no command line.
func (f engineFlags) withLibrary(dir string) engineFlags {
	f.libraryFlags = defaults[libraryFlags]()
	f.LlamaLib = dir
	return f
}

// joinArgs returns the arguments with which a worker on another machine serves the same model.
func (f engineFlags) joinArgs() []string {
	var names []string
	if f.simulated() {
		names = []string{"engine", "sim-profile", "sim-speed", "sim-token-bytes"}
	}
	if !f.simulated() || f.namesSimModel() {
		names = append(names, "model")
	}
	return argsOfNamed(f, append(names, "model-name", "chat-template")...)
}

// kvFlags set the KV cache's type, and the sizes of the block store's tiers.
type kvFlags struct {
	KVType        string          `name:"kv-type" help:"@kv-type" enum:"auto,f16,q8_0" default:"auto"`
	KVWire        string          `name:"kv-wire" help:"@kv-wire" enum:"auto,q8_0" default:"auto"`
	KVLink        kvtransfer.Rate `name:"kv-link" help:"@kv-link" placeholder:"SPEED"`
	KVStore       settings.Bytes  `name:"kv-store" help:"@kv-store" placeholder:"SIZE"`
	KVDisk        settings.Bytes  `name:"kv-disk" help:"@kv-disk" placeholder:"SIZE"`
	KVDiskDir     string          `name:"kv-disk-dir" help:"Folder for those (default: --cache-dir)." placeholder:"DIR"`
	KVRetainShare float64         `name:"kv-retain-share" help:"@kv-retain-share" default:"0.25"`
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

// simFlags are for the sim engine.
type simFlags struct {
	SimProfile    string  `help:"@sim-profile" default:"${profile}" placeholder:"PROFILE"`
	SimSpeed      float64 `help:"How many times as fast as its profile sim runs." default:"1"`
	SimTokenBytes int     `help:"Bytes of KV that sim really moves and stores for a token (default: 16)." placeholder:"N"`
}

// roleFlags size and place a worker. `up` has a set for each role, with the role's name as a prefix.
type roleFlags struct {
	Context  int           `help:"KV space in tokens, shared by a worker's sequences (default: by free memory)." placeholder:"N"`
	Slots    int           `help:"Sequences in a worker's engine at once (default: by KV space)." placeholder:"N"`
	Batch    int           `help:"Tokens in one engine call, a multiple of 64 (default: 512; 2048 for prefill on a GPU)." placeholder:"N"`
	Threads  int           `help:"Compute threads of a worker (default: one for each of its cores)." placeholder:"N"`
	Cores    cores.List    `help:"CPUs to run on, such as 0-3,8." placeholder:"LIST"`
	GPUs     settings.GPUs `name:"gpus" help:"GPUs to run on, numbered as by 'engine info', or none." placeholder:"LIST"`
	NVMLGPUs []string      `name:"nvml-gpus" help:"@nvml-gpus" placeholder:"ID"`
}
