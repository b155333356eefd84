package main

import (
	"fmt"
	"strings"

	"github.com/alecthomas/kong"
)

// expandHelp replaces each tag help:"@name" with the text of that name in longHelp. A struct tag cannot be broken across lines.
// kong's own ${variables} would do the same, but kong expands every variable anew for every flag, which slows each start.
func expandHelp(parser *kong.Kong) error {
	return kong.Visit(parser.Model, func(node kong.Visitable, next kong.Next) error {
		var help *string
		switch node := node.(type) {
		case *kong.Node:
			help = &node.Help
		case *kong.Value:
			help = &node.Help
		default:
			return next(nil)
		}
		if name, isReference := strings.CutPrefix(*help, "@"); isReference {
			*help = longHelp[name]
			if *help == "" {
				return fmt.Errorf("longHelp has no text called %q", name)
			}
		}
		return next(nil)
	})
}

// longHelp has the help texts that do not fit into their tags, grouped by the struct that uses them.
var longHelp = map[string]string{
	// brokerFlags
	"nats-advertise": "Host, or host and port, at which other machines reach --nats-listen (default: this machine's address).",

	// classFlags
	"default-class": "Class of a request that names none, under a key that names none.",

	// objectiveFlags
	"on-miss": "For a request predicted to miss its TTFT: serve, refuse, or fallback (see --fallback).",

	// armFlags
	"arms":        "Local arms: split, auto, elastic, chunked, unchunked, or none. The verdict is about the first.",
	"switch":      "One more arm: the first with one flag of 'up' changed, such as kv-type=q8_0.",
	"server":      "One more arm: a running server, with an optional #model. Of the names NAME/A and NAME/B the best counts.",
	"arm.command": "One more arm: a server started for each run, on the port written {port}.",

	// sweepFlags
	"colocated-workers":  "Workers of the colocated arms (default: as many as the fleet has; under sim, as have the same GPUs).",
	"sweep.input-tokens": "Prompt lengths: each 512, a range such as 128-2048, or a mix such as 64*3+1024 (default: 512).",

	// credentialFlags
	"cluster-secret":      "Secret that all gateways and workers share, of 16 characters or more.",
	"cluster-secret-file": "File with that secret. A gateway makes one if it is missing.",
	"cluster-cert":        "This member's certificate in PEM, in place of the secret's.",
	"cluster-ca":          "The authority that issues certificates to members, and to nobody else.",

	// doctorCommand
	"doctor.model": "Model to check with, such as random:llama-3.1-8b (default: random weights in a shape that suits the devices).",

	// libraryFlags
	"from":    "Where to look first for llama.cpp: auto, release, conda or source.",
	"backend": "What llama.cpp is installed for: auto, cuda, rocm, vulkan, metal or cpu.",

	// engineFlags
	"engine": "Inference engine: llamacpp, sim for a timing model with no weights, or for 'worker' a vllm or sglang server.",
	"chunk": "Prompt tokens that a decode worker computes between two steps, or off to put prompts first (default: auto, " +
		"what keeps the ITL objective).",
	"draft-model":    "Small model of the same family to guess with, besides prompt lookup; under sim, a profile.",
	"hang-timeout":   "An engine call that takes so long ends its worker (default: 10 times the longest predicted, at least 30s).",
	"gpu-split-mode": "How a worker's GPUs share the model: layer, tensor, or row where the backend has that.",
	"tensor-split":   "Share of the model for each of a worker's GPUs, such as 3,1 (default: by free memory).",

	// kvFlags
	"kv-type": "Type of the KV cache: f16, q8_0, or auto for f16 unless decode measures q8_0 to be much faster, prefill included.",
	"kv-wire": "KV between workers: auto is the smaller of their types; q8_0 also between two in f16.",
	"kv-link": "Cap on the KV that a worker sends, and on what it receives, such as 10Gbit (default: none).",
	"kv-store": "Host memory of each worker for cached blocks and those in transfer (default: 512MiB or more, " +
		"by KV space and free memory).",
	"kv-disk":         "Disk space of each worker for cached blocks, which outlast a restart (default: none).",
	"kv-retain-share": "Part of a worker's store that one tenant can have kept for longer by cache_control.",

	// simFlags
	"sim-profile": "What sim simulates: a YAML file, or h100-8b, h100-1b or instant. In place of the default, --model is simulated on H100s.",

	// roleFlags
	"nvml-gpus": "GPUs to watch through NVML, by UUID or PCI bus id, or all (default: those that the engine uses).",

	// serverFlags
	"server.command": "After --, a command that runs that server. It ends with the worker, and the worker with it.",

	// gatewayFlags
	"split":         "When prompts go to a prefill worker: auto, always or never.",
	"router":        "How workers are chosen: by predicted cost, or round-robin as a baseline.",
	"prefix-cache":  "Who shares cached prefixes: each tenant, shared by all, or off.",
	"stall-timeout": "Longest wait for a request's next token (default: 30m, or 4 times the predicted wait if that is longer).",
	"telemetry":     "off leaves out requests' metrics, log lines and traces, and the console's history.",
	"migrations":    "Decode workers that may fail with one stream as their only request before it ends with an error; 0 resumes none.",

	// workloadFlags
	"trace": "An Azure, BurstGPT, Mooncake, Qwen-Bailian or ShareGPT file, replayed at its own times if it has any; " +
		"or a file or folder of agents' conversations.",
	"trace-time-unit":  "Unit of the trace's timestamps: ns, us, ms, s, min, h, or day for a spreadsheet's dates (default: by its format).",
	"trace-block-size": "Tokens that each of the trace's hash ids stands for (default: by its format).",
	"burst":            "Coefficient of variation of the gaps between arrivals: 0 is even, 1 Poisson, and more is bursty.",

	// lengthFlags
	"length.input-tokens": "Prompt lengths: 512, a range such as 128-2048, or a mix such as 64*3+1024 (default: 512).",

	// loadFlags
	"concurrency": "Requests or conversations in flight, in a closed loop (default: 1). With --rate it is a cap, and the wait for it counts.",
	"grid":        "Objectives in place of those, each as in ttft=2s+gap=300ms or tpot=50ms. All are judged from the same runs.",
	"api":         "completions sends token ids, and chat text; auto prefers the first.",

	// globalFlags
	"log-level": "One of debug, info, warn and error (default: info; for demo and up, warn and up's request lines).",

	// modelFlag
	"model.model": "GGUF file, folder or Hugging Face repository with an optional :quant, or random:SHAPE for random weights.",

	// hardwareFlags
	"hardware.model": "A name from the catalogue, a GGUF file, a config.json, or a folder or Hugging Face repository.",
	"tensor-parallel": "GPUs for each worker to choose from (default: those of 1, 2, 4 and 8 that fit; " +
		"without --gpu-count, the two smallest). A split fleet's colocated rival is not held to it.",
	"gpu-count":   "Find the fleet with the most goodput on so many GPUs, in place of the cheapest fleet for a rate.",
	"uncertainty": "Share by which the times of prefill and decode may be off, which gives each prediction its interval; 0 gives none.",
	"link":        "Speed of each worker's KV link, or none for no limit (default: the profile's, or 100Gbit).",
	"price":       "Price of a GPU for an hour, such as h100=2.5; with --profile, of a prefill or decode worker.",
	"profile":     "Measured speeds in place of model and GPUs: a profile.json, or the folder that bench or compare wrote.",

	// planCommand
	"fleet":    "Judge this fleet, beside the best colocated one of its cost, in place of a search.",
	"plan.out": "Folder for report.html, plan.json, the Helm values.yaml, sim profiles, and an experiment for compare.",

	// probeCommand
	"prompt": "What to ask (default: a request for a story, different each time so that no cache helps).",

	// routeFlags
	"fallback": "Who answers, in order, when MODEL (or *) has no worker or a full queue: a model, " +
		"or an OpenAI base URL with an optional #model.",

	// rolesFlag
	"roles": "elastic lends a worker to the other role under --split auto, where that pays; fixed keeps each to its role.",

	// upCommand
	"api-key-file":   "File of keys: one on each line, or YAML with a name, a weight and limits for each. It is reloaded when it changes.",
	"worker-nats":    "URL of the gateway's NATS server, or of your own (default: nats://127.0.0.1:4222, or else that of your `baton up`).",
	"request-memory": "Memory that large request bodies and unstreamed replies may take together (default: 256MiB).",
	"nats-listen":    "Address of the NATS server, for workers on other machines (default: a free port on loopback).",

	// workerCommand
	"listen": "Address for gateways and other workers; auto or auto:PORT is the one on the way to --nats.",
}
