// Baton serves language models with prefill and decode on separate workers.
//
// This package holds the flags and the wiring. Each command is a struct whose fields are its flags, which kong fills from the
// command line, the environment and the settings file before it calls the command's Run method.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"syscall"

	"github.com/alecthomas/kong"
	"google.golang.org/grpc/grpclog"

	"github.com/baton/baton/benchmarks/bench"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/cmd/baton/internal/completion"
	"github.com/baton/baton/cmd/baton/internal/probe"
	"github.com/baton/baton/cmd/baton/internal/settings"
	"github.com/baton/baton/gateway"
	"github.com/baton/baton/services/host/cache"
	"github.com/baton/baton/services/models"
	"github.com/baton/baton/services/telemetry"
	"github.com/baton/baton/services/term/progress"
	"github.com/baton/baton/workers/engine/sim"
)

const errorPrefix = "baton: "

// globalFlags apply to every command.
type globalFlags struct {
	Config    string `help:"YAML file whose keys are flag names." placeholder:"FILE"`
	CacheDir  string `help:"Folder for engines and converted models (default: baton in the user's cache folder)." placeholder:"DIR"`
	LogLevel  string `help:"@log-level" enum:",debug,info,warn,error" default:"" placeholder:"LEVEL"`
	LogFormat string `help:"text or json." enum:"text,json" default:"text"`
}

// commands is the whole command line.
type commands struct {
	globalFlags

	Demo    demoCommand    `cmd:"" help:"Answer one prompt through the split, show where the time went, and exit."`
	Up      upCommand      `cmd:"" help:"Run a gateway and its workers on this machine."`
	Gateway gatewayCommand `cmd:"" help:"Run a gateway alone."`
	Worker  workerCommand  `cmd:"" help:"Run one prefill or decode worker."`
	Chat    chatCommand    `cmd:"" help:"Talk to a running gateway."`
	Status  statusCommand  `cmd:"" help:"Show a running gateway's latencies, workers and GPUs."`
	Probe   probeCommand   `cmd:"" help:"Measure TTFT and ITL from outside, against any OpenAI endpoint."`
	Bench   benchCommand   `cmd:"" help:"Load Baton or any OpenAI endpoint, and report latencies, attainment and goodput."`
	Compare compareCommand `cmd:"" help:"Run one workload split, colocated and through other servers, and say which wins."`
	Plan    planCommand    `cmd:"" help:"Predict the cheapest fleet for a workload, and whether to split it."`
	Doctor  doctorCommand  `cmd:"" help:"Check the engine and devices of this machine, and print a report."`
	Model   struct {
		Pull pullCommand `cmd:"" help:"Download and convert a model, and print its GGUF file's path."`
	} `cmd:"" help:"Manage models."`
	Engine struct {
		Install installCommand `cmd:"" help:"Install llama.cpp, and print its library's folder."`
		Info    infoCommand    `cmd:"" help:"List the CPU features and GPUs that llama.cpp can use."`
		// Other commands start these two with runSubprocess, so that a crash in llama.cpp does not end the caller.
		Inspect inspectCommand `cmd:"" hidden:""`
		Checkup checkupCommand `cmd:"" hidden:""`
	} `cmd:"" help:"Manage the inference engine."`
	Version    versionCommand    `cmd:"" help:"Print the version, and what this build has."`
	Completion completionCommand `cmd:"" help:"Print the script that completes commands and flags in a shell."`
}

// app holds what the global flags set up. kong passes it to every command's Run.
type app struct {
	cacheDir            string
	logLevel, logFormat string
	display             progress.Display
	log                 io.Writer
}

// logger logs at --log-level, or at defaultLevel if that flag is not set.
func (a app) logger(defaultLevel slog.Level) *slog.Logger {
	level := defaultLevel
	// The flag's enum allows only one value that fails to parse: the empty one, which leaves the default.
	_ = level.UnmarshalText([]byte(a.logLevel))
	options := &slog.HandlerOptions{Level: level}
	if a.logFormat == "json" {
		return slog.New(slog.NewJSONHandler(a.log, options))
	}
	return slog.New(slog.NewTextHandler(a.log, options))
}

// observeGateway gives a gateway its request log and its tracer. flush sends the last spans.
func (a app) observeGateway(ctx context.Context, c *gateway.Config) (flush func()) {
	c.RequestLog = a.logger(slog.LevelInfo)
	c.Tracer, flush = telemetry.OpenTracer(ctx, "baton-gateway", "", c.Log)
	return flush
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// A second signal ends the process at once.
	context.AfterFunc(ctx, stop)
	if err := run(ctx, os.Args[1:]); err != nil {
		if ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		exit(err)
	}
}

// exit ends the process with status 2 if a measurement missed its objective, and with 1 after any other error.
func exit(err error) {
	fmt.Fprintln(os.Stderr, errorPrefix+err.Error())
	if errors.Is(err, probe.ErrMissed) || errors.Is(err, bench.ErrRegression) {
		os.Exit(2)
	}
	os.Exit(1)
}

// tagVariables are the ${variables} that flags' tags may use.
var tagVariables = kong.Vars{"model": models.Default, "profile": sim.DefaultProfile, "presets": workload.Presets}

func newParser(c *commands) (*kong.Kong, error) {
	return kong.New(c,
		kong.Name("baton"),
		kong.Description("Serve language models with prefill and decode on separate workers."),
		tagVariables,
		kong.PostBuild(expandHelp),
		kong.DefaultEnvars("BATON"),
		kong.Resolvers(settings.NewResolver("config")),
		kong.ConfigureHelp(kong.HelpOptions{Compact: true}),
	)
}

func run(ctx context.Context, args []string) error {
	var c commands
	parser, err := newParser(&c)
	if err != nil {
		return err
	}
	if len(args) == 0 {
		args = []string{"--help"}
	}
	if args[0] == completion.Argument {
		for _, word := range completion.Suggest(parser.Model.Node, args[1:]) {
			fmt.Println(word)
		}
		return nil
	}
	parsed, err := parser.Parse(args)
	if fileErr, ok := errors.AsType[settings.FileError](err); ok {
		return fileErr
	}
	if err != nil {
		return fmt.Errorf("%w (see --help)", err)
	}
	if err := checkCredentials(parsed); err != nil {
		return err
	}
	a := app{logLevel: c.LogLevel, logFormat: c.LogFormat, display: progress.To(os.Stderr)}
	log := telemetry.NewLogQueue(os.Stderr, func(dropped int) {
		a.logger(slog.LevelInfo).Error("the log fell behind, and lines were dropped", "count", dropped)
	})
	defer log.Close()
	a.log = log
	// gRPC and grpc-gateway would write to standard error in a format of their own. Most of their errors say that a client has left.
	grpcErrors := slog.NewLogLogger(a.logger(slog.LevelInfo).Handler(), slog.LevelDebug).Writer()
	grpclog.SetLoggerV2(grpclog.NewLoggerV2(io.Discard, io.Discard, grpcErrors))
	if a.logFormat == "json" {
		a.display = progress.To(slog.NewLogLogger(a.logger(slog.LevelInfo).Handler(), slog.LevelInfo).Writer())
	}
	a.cacheDir, err = cache.Dir(c.CacheDir)
	if err != nil {
		return err
	}
	parsed.BindTo(ctx, (*context.Context)(nil))
	return withTunedHeap(func() error { return parsed.Run(a) })
}

type completionCommand struct {
	Shell string `arg:"" help:"bash, zsh or fish." enum:"bash,zsh,fish"`
}

func (c *completionCommand) Run() error {
	_, err := fmt.Print(completion.Script(c.Shell))
	return err
}
