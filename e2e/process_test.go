package e2e

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/shirou/gopsutil/v4/process"

	"github.com/baton/baton/services/host/cores"
	"github.com/baton/baton/services/testkit"
)

var (
	check    = testkit.Check
	buildDir string
)

func TestMain(m *testing.M) {
	if engine := serverNames[filepath.Base(os.Args[0])]; engine != "" {
		runAsServer(engine)
		return
	}
	testkit.InstallEngine()
	buildDir = testkit.Must(os.MkdirTemp("", "baton-e2e"))
	defer func() { _ = os.RemoveAll(buildDir) }()
	m.Run()
}

// sources lists the module's Go files. The Stat of each file tells `go test` that its cached result depends on that file.
var sources = sync.OnceValue(func() (paths []string) {
	_ = filepath.WalkDir("..", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && entry.Name() == ".git" {
			return fs.SkipDir
		}
		if _, err := os.Stat(path); err == nil && strings.HasSuffix(path, ".go") {
			paths = append(paths, path)
		}
		return nil
	})
	return paths
})

var givenBinary = flag.String("binary", "", "test this binary in place of a build of the source")

// binary returns the path of the baton under test, and builds it on the first call.
var binary = sync.OnceValue(func() string {
	if *givenBinary != "" {
		return *givenBinary
	}
	sources()
	path := filepath.Join(buildDir, "baton")
	build := exec.CommandContext(context.Background(), "go", "build", "-o", path, "../cmd/baton")
	if output, err := build.CombinedOutput(); err != nil {
		panic(fmt.Sprintf("go build: %v\n%s", err, output))
	}
	return path
})

// output is a buffer that a test may read while a process writes to it.
type output struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.Write(p)
}

func (o *output) String() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.String()
}

// baton is a running command, which is killed at the test's end if need be.
type baton struct {
	*exec.Cmd
	t *testing.T
	// all has standard output and standard error.
	stdout, all output
	ended       chan struct{}
}

func start(t *testing.T, args ...string) *baton {
	return launch(t, exec.CommandContext(t.Context(), binary(), args...))
}

func launch(t *testing.T, command *exec.Cmd) *baton {
	b := &baton{Cmd: command, t: t, ended: make(chan struct{})}
	b.Stdout = io.MultiWriter(&b.stdout, &b.all)
	b.Stderr = &b.all
	b.WaitDelay = testkit.Patience
	check(t, b.Start())
	go func() {
		defer close(b.ended)
		_ = b.Wait()
	}()
	t.Cleanup(func() {
		<-b.ended
		if t.Failed() {
			t.Logf("%s:\n%s", b.Cmd, &b.all)
		}
	})
	return b
}

// wantExit waits for the command to end with a status, and returns all that the command printed.
func (b *baton) wantExit(code int) string {
	b.t.Helper()
	testkit.Receive(b.t, "the command to end", b.ended)
	if b.ProcessState.ExitCode() != code {
		b.t.Fatalf("it ended with %s, want %d", b.ProcessState, code)
	}
	return b.all.String()
}

// await returns the first group of a pattern, once the command has printed it.
func (b *baton) await(pattern string) (group string) {
	b.t.Helper()
	testkit.Eventually(b.t, "the command prints "+pattern, func() bool {
		select {
		case <-b.ended:
			b.t.Fatalf("it ended with %s", b.ProcessState)
		default:
		}
		match := regexp.MustCompile(pattern).FindStringSubmatch(b.all.String())
		if match != nil {
			group = match[1]
		}
		return match != nil
	})
	return group
}

const freePort = "127.0.0.1:0"

// up starts `baton up` on free ports, and waits until it is ready.
func up(t *testing.T, args ...string) (*baton, server) {
	testkit.Library(t)
	b := start(t, append([]string{"up", "--http", freePort, "--grpc", freePort}, args...)...)
	// Standard output and standard error arrive in no fixed order, so this waits for the last line of each.
	b.await(`(The console is at)`)
	return b, server{t: t, url: b.await(`Ready: OpenAI at (\S+)/v1, .*\n`)}
}

// startGateway starts `baton gateway` on free ports.
func startGateway(t *testing.T, args ...string) (*baton, server) {
	b := start(t, append([]string{"gateway", "--http", freePort, "--grpc", freePort}, args...)...)
	return b, server{t: t, url: "http://" + b.await(`http=(\S+) `)}
}

func unusedAddress(t *testing.T) string {
	listener := testkit.Must(new(net.ListenConfig).Listen(t.Context(), "tcp", freePort))
	check(t, listener.Close())
	return listener.Addr().String()
}

// running lists the live processes of the binary under test.
func running(t *testing.T) []*process.Process {
	return slices.DeleteFunc(testkit.Must(process.ProcessesWithContext(t.Context())), func(p *process.Process) bool {
		args, _ := p.CmdlineSliceWithContext(t.Context())
		return len(args) == 0 || !strings.Contains(args[0], filepath.Base(filepath.Dir(binary())))
	})
}

// alive counts a zombie as dead, since in a container nothing may reap an orphan.
func alive(t *testing.T, pid int) bool {
	status, err := (&process.Process{Pid: int32(pid)}).StatusWithContext(t.Context())
	return err == nil && !slices.Contains(status, process.Zombie)
}

// server is an HTTP client of a gateway, or of a metrics port.
type server struct {
	t      *testing.T
	url    string
	header http.Header
	client *http.Client
}

func (s server) send(method, path, body string) (status int, content []byte) {
	s.t.Helper()
	request := testkit.Must(http.NewRequestWithContext(s.t.Context(), method, s.url+path, strings.NewReader(body)))
	maps.Copy(request.Header, s.header)
	response, err := cmp.Or(s.client, http.DefaultClient).Do(request)
	check(s.t, err)
	defer func() { _ = response.Body.Close() }()
	return response.StatusCode, testkit.Must(io.ReadAll(response.Body))
}

func (s server) text(path string) string {
	_, content := s.send(http.MethodGet, path, "")
	return string(content)
}

func fetch[T any](s server, method, path, body string) (value T) {
	s.t.Helper()
	status, content := s.send(method, path, body)
	if err := json.Unmarshal(content, &value); err != nil || status != http.StatusOK {
		s.t.Fatalf("%s answered %d: %s", path, status, content)
	}
	return value
}

// apart is the flag that gives the prefill and the decode worker of `up` a process each, by choosing cores for one of them.
func apart() string { return "--prefill-cores=" + cores.Physical(nil)[0].String() }

type worker struct {
	ID, Role, Placement string
	PID                 int
	Capacity            struct {
		Context int `json:"context_tokens"`
		Slots   int
	}
}

func (w worker) signal(t *testing.T, s syscall.Signal) { check(t, syscall.Kill(w.PID, s)) }

// workers lists the workers in the order of their ids, so decode workers come first.
func (s server) workers() []worker {
	return fetch[struct{ Workers []worker }](s, http.MethodGet, "/baton/v1/workers", "").Workers
}

type completion struct {
	Choices []struct{ Text string }
	Baton   struct {
		Route     string
		OnDecode  int `json:"prompt_tokens_on_decode"`
		Fallbacks []string
	}
}

const promptTokens = 200

func (s server) wantRoute(route string) completion {
	s.t.Helper()
	got := fetch[completion](s, http.MethodPost, "/v1/completions",
		fmt.Sprintf(`{"prompt": %s, "temperature": 0, "ignore_eos": true}`, testkit.Must(json.Marshal(testkit.Prompt(1, promptTokens)))))
	if got.Baton.Route != route || got.Baton.OnDecode != map[string]int{"split": 1, "local": promptTokens}[route] {
		s.t.Errorf("want the %s route, got %+v", route, got.Baton)
	}
	return got
}
