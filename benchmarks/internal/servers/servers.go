// Package servers builds Baton, and runs it and other servers on loopback for a benchmark.
package servers

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/baton/baton/benchmarks/internal/wait"
	"github.com/baton/baton/services/host/supervisor"
)

const (
	// startTimeout is long, because a server may first have to download its model.
	startTimeout = 30 * time.Minute
	pollInterval = 50 * time.Millisecond
)

// Baton is a binary that was built from this source.
type Baton struct {
	// Dir is the temporary folder that holds the binary. A benchmark may keep its own files there until Remove.
	Dir string
}

// Build compiles Baton into a new temporary folder.
func Build(ctx context.Context) (b Baton, err error) {
	b.Dir, err = os.MkdirTemp("", "baton-benchmark")
	if err != nil {
		return b, err
	}
	_, err = output(ctx, "go", "build", "-o", b.path(), "github.com/baton/baton/cmd/baton")
	if err != nil {
		b.Remove()
	}
	return b, err
}

func (b Baton) path() string { return filepath.Join(b.Dir, "baton") }

// Remove deletes the folder.
func (b Baton) Remove() { _ = os.RemoveAll(b.Dir) }

// Output runs a subcommand and returns what it prints.
func (b Baton) Output(ctx context.Context, args ...string) (string, error) {
	return output(ctx, b.path(), args...)
}

func output(ctx context.Context, path string, args ...string) (string, error) {
	command := exec.CommandContext(ctx, path, args...)
	command.Stderr = os.Stderr
	text, err := command.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w", command, err)
	}
	return strings.TrimSpace(string(text)), nil
}

// Up returns the command `baton up` of this binary, with more flags.
func (b Baton) Up(flags ...string) Command { return Up(b.path(), flags) }

// Up returns the command `baton up` of the binary at path, with more flags.
func Up(path string, flags []string) Command {
	return Command{Name: "baton", Path: path, ReadyPath: "/readyz", Args: func(at Addresses) []string {
		return append([]string{"up", "--http", at.HTTP.String(), "--grpc", at.GRPC.String()}, flags...)
	}}
}

// Addresses are where a server is to listen: free ports on loopback.
type Addresses struct{ HTTP, GRPC net.Addr }

func freeAddresses() (at Addresses, err error) {
	for _, address := range []*net.Addr{&at.HTTP, &at.GRPC} {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return at, err
		}
		// Each port is held until both are chosen, so that they differ.
		defer func() { _ = listener.Close() }()
		*address = listener.Addr()
	}
	return at, nil
}

// Command starts a server, which is ready once ReadyPath answers.
type Command struct {
	Name, Path, ReadyPath string
	Args                  func(Addresses) []string
	// Env, if set, takes the place of the inherited environment.
	Env []string
}

// PortMark stands in a command for the port that its server is to listen on.
const PortMark = "{port}"

// Outside returns the command of another program's server, which is ready once /health answers.
func Outside(name string, words []string) Command {
	return Command{Name: name, Path: words[0], ReadyPath: "/health", Args: func(at Addresses) (args []string) {
		_, port, _ := net.SplitHostPort(at.HTTP.String())
		for _, word := range words[1:] {
			args = append(args, strings.ReplaceAll(word, PortMark, port))
		}
		return args
	}}
}

// Server is a running command.
type Server struct {
	Addresses
	// Stop sends SIGTERM and returns when the process has ended. It may be called again.
	Stop func()
}

// URL returns the root of the server's HTTP routes.
func (s *Server) URL() string { return "http://" + s.HTTP.String() }

// BaseURL returns the base of the server's OpenAI API.
func (s *Server) BaseURL() *url.URL {
	return &url.URL{Scheme: "http", Host: s.HTTP.String(), Path: "/v1"}
}

// Start runs the command, and returns when its server is ready.
func (c Command) Start(ctx context.Context) (*Server, error) {
	at, err := freeAddresses()
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		cancel(supervisor.Run(ctx, supervisor.Child{Name: c.Name, Path: c.Path, Args: c.Args(at), Env: c.Env, Output: io.Discard}))
	}()
	s := &Server{at, func() {
		cancel(nil)
		<-ended
	}}
	if err := awaitReady(ctx, s.URL()+c.ReadyPath); err != nil {
		s.Stop()
		return nil, fmt.Errorf("start %s: %w", c.Name, err)
	}
	return s, nil
}

func awaitReady(ctx context.Context, readyURL string) error {
	ctx, cancel := context.WithTimeoutCause(ctx, startTimeout, fmt.Errorf("it was not ready after %s", startTimeout))
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, readyURL, nil)
	if err != nil {
		return err
	}
	for {
		if response, err := http.DefaultClient.Do(request); err == nil {
			_ = response.Body.Close()
			if response.StatusCode == http.StatusOK {
				return nil
			}
		}
		if err := wait.Sleep(ctx, pollInterval); err != nil {
			return err
		}
	}
}
