//go:build netns

package e2e

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/baton/baton/services/testkit"
)

// machine is a network namespace, which a sleeping process with the id pid keeps alive. wire is its link to the bridge.
type machine struct {
	t         *testing.T
	pid, wire string
}

func shell(t *testing.T, script string) {
	t.Helper()
	launch(t, exec.CommandContext(t.Context(), "sh", "-ec", script)).wantExit(0)
}

func newMachine(t *testing.T, number int) machine {
	holder := launch(t, exec.CommandContext(t.Context(), "unshare", "--net", "sh", "-c", "echo apart; exec sleep infinity"))
	holder.await("(apart)")
	m := machine{t, fmt.Sprint(holder.Process.Pid), fmt.Sprint("wire", number)}
	shell(t, fmt.Sprintf(`ip link add %[1]s type veth peer name own netns %[2]s; ip link set %[1]s master switch up
		nsenter --net --target %[2]s sh -ec 'ip link set lo up; ip address add 10.9.0.%[3]d/24 dev own; ip link set own up'`,
		m.wire, m.pid, number))
	return m
}

// paste runs a command as a shell on that machine would.
func (m machine) paste(command string) {
	pasted := exec.CommandContext(m.t.Context(), "nsenter", "--net", "--target", m.pid, "sh", "-c", "exec "+command)
	pasted.Env = append(pasted.Environ(), "PATH="+filepath.Dir(binary())+":"+os.Getenv("PATH"))
	launch(m.t, pasted)
}

// connectMachines makes the bridge between the machines. It needs an empty network namespace:
// go test -tags netns -exec "unshare --map-root-user --net".
func connectMachines(t *testing.T) {
	if addresses := testkit.Must(net.InterfaceAddrs()); len(addresses) > 0 {
		t.Fatalf("this test changes the network, and this one has the addresses %v", addresses)
	}
	shell(t, "ip link set lo up; ip link add switch type bridge; ip address add 10.9.0.1/24 dev switch; ip link set switch up")
	t.Cleanup(func() {
		const undo = `for wire in $(ip -o link | grep -o 'wire[0-9]*'); do ip link delete $wire; done
			ip link delete switch; ip address flush dev lo; ip link set lo down`
		check(t, exec.CommandContext(context.WithoutCancel(t.Context()), "sh", "-c", undo).Run())
	})
}

func TestNamespacesJoinByThePrintedCommandAndOutlastAPartition(t *testing.T) {
	connectMachines(t)
	machines := []machine{newMachine(t, 2), newMachine(t, 3), newMachine(t, 4)}
	testkit.WantText(t, start(t, "gateway", "--nats-listen=0.0.0.0:4222").wantExit(1), "--cluster-secret-file")
	b := start(t, "up", "--engine=sim", "--sim-token-bytes=64", "--prefill=0",
		"--nats-listen=0.0.0.0:4222", "--cluster-secret-file", filepath.Join(t.TempDir(), "secret"))
	command := b.await(`  (baton worker .*)\n`)
	s := server{t: t, url: "http://127.0.0.1:8000"}
	machines[0].paste(command)
	machines[1].paste(strings.Replace(command, "--role=decode", "--role=prefill", 1))
	testkit.Eventually(t, "both have joined", func() bool { return len(s.workers()) == 3 })
	testkit.WantText(t, start(t, "status", "--check").wantExit(0), "at 10.9.0.2:", "at 10.9.0.3:", "handed over")

	load := newStreams(t, "127.0.0.1:9000", 16, 2000, true)
	c := &chaos{server: s, streams: load}
	stop := load.start()
	for _, m := range machines[:2] {
		c.awaitStreams(50)
		// Packets vanish, and neither side is told.
		shell(t, "ip link set "+m.wire+" nomaster")
		testkit.Eventually(t, "the worker is forgotten", func() bool { return len(s.workers()) == 2 })
		c.awaitStreams(50)
		shell(t, "ip link set "+m.wire+" master switch")
		testkit.Eventually(t, "it is back", func() bool { return len(s.workers()) == 3 })
	}
	stop()
	if load.migrated.Load() == 0 || load.fellBack.Load() == 0 {
		t.Error("the partitions touched no stream")
	}
	t.Logf("%d whole streams, of which %d migrated and %d had other fallbacks",
		load.completed.Load(), load.migrated.Load(), load.fellBack.Load())

	// Machines on isolated ports of the bridge reach the gateway, but not each other.
	machines[2].paste(command + " --listen=auto:7000 --role=prefill")
	shell(t, "bridge link set dev wire2 isolated on; bridge link set dev wire4 isolated on")
	testkit.Eventually(t, "it has joined", func() bool { return len(s.workers()) == 4 })
	said := start(t, "status", "--check").wantExit(1)
	if strings.Count(said, "FAILED") != 1 || !strings.Contains(said, "links to 10.9.0.4:7000 failed") {
		t.Errorf("the check says\n%s", said)
	}
}
