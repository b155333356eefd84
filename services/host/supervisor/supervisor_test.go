package supervisor

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"syscall"
	"testing"

	"github.com/shirou/gopsutil/v4/process"

	"github.com/baton/baton/services/testkit"
)

// serverScript stands for vLLM: a server with a child of its own, which holds the GPU and ignores SIGTERM. It prints both process ids.
const serverScript = `sh -c 'trap "" TERM; echo $PPID $$; exec sleep 600 >/dev/null 2>&1' & wait`

// parentVariable makes the test binary act as a process that supervises the server.
const parentVariable = "SUPERVISOR_TEST_PARENT"

func TestMain(m *testing.M) {
	if os.Getenv(parentVariable) != "" {
		fmt.Println(runServer(context.Background(), os.Stdout))
		return
	}
	m.Run()
}

func runServer(ctx context.Context, output io.Writer) error {
	return Run(ctx, Child{Name: "the server", Path: "sh", Args: []string{"-c", serverScript}, Output: output})
}

// readPIDs returns the ids that serverScript prints. Processes that a failed test has left are killed at its end.
func readPIDs(t *testing.T, output io.Reader) (server, grandchild int) {
	testkit.Must(fmt.Fscanln(bufio.NewReader(output), &server, &grandchild))
	t.Cleanup(func() {
		if t.Failed() && alive(grandchild) {
			_ = syscall.Kill(-server, syscall.SIGKILL)
		}
	})
	return server, grandchild
}

// alive counts a zombie as dead, since in a container nothing may reap an orphan.
func alive(pid int) bool {
	status, err := (&process.Process{Pid: int32(pid)}).Status()
	return err == nil && !slices.Contains(status, process.Zombie)
}

func groupSize(group int) (size int) {
	for _, pid := range testkit.Must(process.Pids()) {
		if found, err := syscall.Getpgid(int(pid)); err == nil && found == group {
			size++
		}
	}
	return size
}

func TestNoProcessOutlivesAKilledParent(t *testing.T) {
	parent := exec.CommandContext(t.Context(), testkit.Must(os.Executable()))
	parent.Env = append(os.Environ(), parentVariable+"=1")
	output := testkit.Must(parent.StdoutPipe())
	testkit.Check(t, parent.Start())
	server, grandchild := readPIDs(t, output)
	testkit.Eventually(t, "the watchdog has joined the server and its child", func() bool { return groupSize(server) > 2 })

	testkit.Check(t, parent.Process.Kill())
	testkit.WantError(t, parent.Wait(), "killed")
	testkit.Eventually(t, "the server and its child have ended", func() bool { return !alive(server) && !alive(grandchild) })
}

func TestNoGrandchildOutlivesTheChild(t *testing.T) {
	for _, ending := range []string{"stopped", "crashed"} {
		t.Run(ending, func(t *testing.T) {
			ctx, stop := context.WithCancel(t.Context())
			defer stop()
			reader, writer := io.Pipe()
			ended := make(chan error, 1)
			go func() { ended <- runServer(ctx, writer) }()
			server, grandchild := readPIDs(t, reader)

			if ending == "stopped" {
				stop()
				testkit.Check(t, testkit.Receive(t, "Run to return", ended))
			} else {
				testkit.Check(t, syscall.Kill(server, syscall.SIGKILL))
				testkit.WantError(t, testkit.Receive(t, "Run to return", ended), "the server ended (signal: killed)")
			}
			testkit.Eventually(t, "the server's child has ended", func() bool { return !alive(grandchild) })
		})
	}
}
