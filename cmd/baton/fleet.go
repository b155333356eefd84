package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"

	"github.com/baton/baton/cmd/baton/internal/cluster"
	"github.com/baton/baton/cmd/baton/internal/settings"
	"github.com/baton/baton/gateway"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/host/cores"
	"github.com/baton/baton/services/host/gpu"
	"github.com/baton/baton/services/policy/route"
)

// fleetFlags describe the workers that `up` and `demo` start on this machine.
type fleetFlags struct {
	engineFlags
	PrefillRole roleFlags  `embed:"" prefix:"prefill-" group:"Prefill workers"`
	DecodeRole  roleFlags  `embed:"" prefix:"decode-" group:"Decode workers"`
	PrefillKV   roleKVFlag `embed:"" prefix:"prefill-" group:"Prefill workers"`
	DecodeKV    roleKVFlag `embed:"" prefix:"decode-" group:"Decode workers"`
}

// roleKVFlag gives the workers of one role a KV type of their own.
type roleKVFlag struct {
	Type string `name:"kv-type" help:"In place of --kv-type." enum:",auto,f16,q8_0" default:"" placeholder:"TYPE"`
}

// localFleet is what to run on this machine: so many workers of each role for each model.
type localFleet struct {
	fleetFlags
	models                        []engineFlags
	prefillWorkers, decodeWorkers int
	// template has the flags with which every worker joins the cluster, and defaults for the rest.
	template workerCommand
	// secret goes to the workers in their environment, since other users can read a command line.
	secret string
	// attend may be nil.
	attend cluster.Attend
}

// serve runs a gateway and the workers, and calls use once every worker is ready.
func (f *localFleet) serve(ctx context.Context, a app, config gateway.Config, use func(context.Context) error) error {
	if _, err := f.check(); err != nil {
		return err
	}
	for _, model := range f.models {
		name := model.servedName()
		if slices.Contains(config.Expected, name) {
			return fmt.Errorf("two models are called %s; name the first with --model-name", name)
		}
		config.Expected = append(config.Expected, name)
	}
	if err := checkTargets(config); err != nil {
		return err
	}
	config.Workers = len(f.models) * (f.prefillWorkers + f.decodeWorkers)
	prepare := func(ctx context.Context) ([]cluster.Worker, error) { return f.prepare(ctx, a) }
	return cluster.Run(ctx, config, a.log, f.attend, prepare, func(ctx context.Context, ready []*batonv1.Worker) error {
		a.display.Say(cluster.Describe(ready))
		return use(ctx)
	})
}

// prepare fetches the models and the library, divides the machine among the workers, and returns the processes to start.
func (f *localFleet) prepare(ctx context.Context, a app) ([]cluster.Worker, error) {
	for i := range f.models {
		if err := f.models[i].fetchModel(ctx, a); err != nil {
			return nil, err
		}
	}
	build, err := f.fetchLibrary(ctx, a)
	if err != nil {
		return nil, err
	}
	placements := f.place(a, len(build.GPUs))
	var workers []cluster.Worker
	commands := make([]workerCommand, len(placements))
	for i, placement := range placements {
		commands[i] = f.commandFor(f.models[i%len(f.models)].withLibrary(build.Dir), placement)
		commands[i].HostShare = 1 / float64(len(placements))
	}
	for i, placement := range placements {
		// A prefill worker with a partner runs in that partner's process.
		if placement.Partner != "" && placement.Role == roles.Prefill {
			continue
		}
		var partner *workerCommand
		if j := slices.IndexFunc(placements, func(p cluster.Placement) bool { return p.ID == placement.Partner }); j >= 0 {
			partner = &commands[j]
		}
		w, err := f.processFor(a, build, commands[i], partner)
		if err != nil {
			return nil, err
		}
		workers = append(workers, w)
	}
	for _, model := range f.models {
		a.display.Say(fmt.Sprintf("Starting %d prefill and %d decode workers for %s", f.prefillWorkers, f.decodeWorkers, model.ModelName))
	}
	return workers, nil
}

// processFor returns the process that runs a worker, and also its partner unless that is nil.
func (f *localFleet) processFor(a app, build engineBuild, command workerCommand, partner *workerCommand) (cluster.Worker, error) {
	w := cluster.Worker{
		ID: command.ID, Role: command.Role, Model: command.ModelName, Elastic: command.Roles == route.Elastic,
		Env: []string{secretVariable + "=" + f.secret},
	}
	if partner != nil {
		w.Partner = partner.ID
	}
	if !f.simulated() {
		isolation, err := build.Isolate(command.GPUs, os.LookupEnv)
		if err != nil {
			return w, err
		}
		command.Devices = isolation.Devices
		w.Env = append(w.Env, isolation.Env...)
	}
	global := globalFlags{CacheDir: a.cacheDir, LogLevel: cmp.Or(a.logLevel, "warn"), LogFormat: a.logFormat}
	w.Args = func(restarts int, lastError string) []string {
		command.Restarts = restarts
		command.LastError = lastError
		if partner != nil {
			partner.Restarts = restarts
			partner.LastError = lastError
			command.PartnerArg = argsOf(*partner)
		}
		return slices.Concat([]string{"worker"}, argsOf(command), argsOf(global))
	}
	return w, nil
}

// place divides the cores and GPUs among the workers, and tells the user what they should know about the result.
func (f *localFleet) place(a app, gpus int) []cluster.Placement {
	role := func(name string, count int, flags roleFlags) cluster.Role {
		return cluster.Role{Name: name, Count: count * len(f.models), Threads: flags.Threads, Cores: flags.Cores, GPUs: flags.GPUs}
	}
	// A simulated worker stands for a device of its own.
	pairs := f.prefillWorkers == 1 && f.decodeWorkers == 1 && !f.simulated()
	placements, notes := cluster.Place(
		cluster.Machine{Cores: cores.Physical, GPUs: gpus, CanPin: cores.CanPin && !f.simulated(), Pairs: pairs},
		role(roles.Prefill, f.prefillWorkers, f.PrefillRole),
		role(roles.Decode, f.decodeWorkers, f.DecodeRole))
	if f.simulated() {
		notes = []string{"This is a simulation: its text means nothing, and its times come from a profile."}
	}
	if err := gpu.Check(); err != nil {
		notes = append(notes, "Note: "+err.Error()+".")
	}
	for _, note := range notes {
		a.display.Say(note)
	}
	return placements
}

// commandFor returns the flags of the worker that serves a model in a placement.
func (f *localFleet) commandFor(model engineFlags, placement cluster.Placement) workerCommand {
	command := f.template
	command.Supervised = true
	command.ID = placement.ID
	command.Role = placement.Role
	command.engineFlags = model
	if placement.Role == roles.Prefill {
		command.roleFlags = f.PrefillRole
		command.KVType = cmp.Or(f.PrefillKV.Type, model.KVType)
	} else {
		command.roleFlags = f.DecodeRole
		command.KVType = cmp.Or(f.DecodeKV.Type, model.KVType)
	}
	command.Threads = placement.Threads
	command.Cores = placement.Cores
	// A nil list would leave the worker free to take any GPU.
	command.GPUs = append(settings.GPUs{}, placement.GPUs...)
	command.GPUShare = placement.GPUShare
	if placement.Partner != "" {
		command.Roles = route.Fixed
	}
	return command
}
