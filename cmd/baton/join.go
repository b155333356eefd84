package main

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/term"

	"github.com/baton/baton/services/cluster/auth"
	"github.com/baton/baton/services/cluster/bus"
)

// autoHost in --listen is this machine's address on the way to NATS.
const autoHost = "auto"

// brokerFlags set up the embedded NATS server.
type brokerFlags struct {
	NATSAdvertise string `name:"nats-advertise" help:"Host, or host and port, at which other machines reach --nats-listen (default: this machine's address)." placeholder:"ADDRESS"`
}

// startBroker also returns its URL for other machines, which is empty if they cannot reach it.
func (f brokerFlags) startBroker(address string, exposure exposureFlags, members *auth.Cluster) (_ *bus.Broker, outside string, _ error) {
	if err := exposure.allow("--nats-listen", address, members.Guarded(), clusterRemedy); err != nil {
		return nil, "", err
	}
	broker, err := bus.StartBroker(address, members)
	if err != nil {
		return nil, "", err
	}
	at := *broker.Address()
	if at.IP.IsUnspecified() {
		at.IP = ownAddress()
	}
	outside = at.String()
	if f.NATSAdvertise != "" {
		outside = withPort(f.NATSAdvertise, strconv.Itoa(at.Port))
	} else if at.IP.IsLoopback() {
		return broker, "", nil
	}
	return broker, "nats://" + outside, nil
}

func withPort(address, port string) string {
	if _, _, err := net.SplitHostPort(address); err == nil {
		return address
	}
	return net.JoinHostPort(strings.Trim(address, "[]"), port)
}

// ownAddress prefers IPv4, and is loopback on a machine without a network.
func ownAddress() net.IP {
	var found net.IP
	addresses, _ := net.InterfaceAddrs()
	for _, address := range addresses {
		if network, ok := address.(*net.IPNet); ok && network.IP.IsGlobalUnicast() && (found == nil || found.To4() == nil && network.IP.To4() != nil) {
			found = network.IP
		}
	}
	if found == nil {
		return net.IPv4(127, 0, 0, 1)
	}
	return found
}

func parseNATS(one string) (*url.URL, error) {
	one = strings.TrimSpace(one)
	if !strings.Contains(one, "://") {
		one = "nats://" + one
	}
	parsed, err := url.Parse(one)
	if err != nil {
		return nil, errors.New("--nats must be URLs such as nats://host:4222, with any password percent-encoded")
	}
	return parsed, nil
}

// resolveListen replaces autoHost.
func resolveListen(address, nats string) (string, error) {
	host, port, err := net.SplitHostPort(withPort(address, "0"))
	if err != nil || host != autoHost {
		return address, nil
	}
	first, _, _ := strings.Cut(nats, ",")
	broker, err := parseNATS(first)
	if err != nil {
		return "", err
	}
	// This only looks up the route, and sends nothing.
	route, err := net.Dial("udp", net.JoinHostPort(broker.Hostname(), cmp.Or(broker.Port(), "4222")))
	if err != nil {
		return "", fmt.Errorf("--listen auto finds no route to NATS: %w; give an address", err)
	}
	defer func() { _ = route.Close() }()
	host, _, err = net.SplitHostPort(route.LocalAddr().String())
	return net.JoinHostPort(host, port), err
}

// invitation is the command that adds a worker on another machine.
type invitation struct {
	nats    string
	members memberFlags
	// madeUp is set if nobody else knows the secret.
	madeUp bool
	// advertised is set if the operator gave the address for others.
	advertised bool
	args       []string
}

func (v invitation) print() {
	first, _, _ := strings.Cut(v.nats, ",")
	// A broker that is only on this machine is of no use to another.
	if broker, err := parseNATS(first); err == nil && v.nats != "" && (v.advertised || broker.Hostname() != "localhost" && !net.ParseIP(broker.Hostname()).IsLoopback()) {
		fmt.Print(v.text(term.IsTerminal(int(os.Stdout.Fd()))))
	}
}

// text holds secrets only for a terminal, since other output ends up in logs.
func (v invitation) text(terminal bool) string {
	m, environment, first := v.members, "", ""
	args := slices.Concat([]string{"worker", "--role=decode", "--listen=" + autoHost}, v.args, m.fileArgs())
	if m.ClusterCert != "" {
		first = ", with its own certificate and the CA at those paths"
	}
	switch {
	case m.ClusterSecret == "" && m.ClusterCert == "":
		args = append(args, "--insecure")
	case m.ClusterSecret == "":
	case terminal:
		environment = secretVariable + "=" + quote(m.ClusterSecret) + " "
	case v.madeUp:
		return "The cluster secret is shown only on a terminal. To add machines, start again with --cluster-secret-file FILE.\n"
	case m.ClusterSecretFile != "":
		args, first = append(args, "--cluster-secret-file="+m.ClusterSecretFile), first+", with a copy of the secret's file"
	default:
		first += ", with the same " + secretVariable + " set"
	}
	var urls []string
	for one := range strings.SplitSeq(v.nats, ",") {
		if parsed, err := parseNATS(one); err == nil {
			if !terminal && parsed.User != nil {
				parsed.User = url.UserPassword("USER", "PASSWORD")
			}
			urls = append(urls, parsed.String())
		}
	}
	args = append(args, "--nats="+strings.Join(urls, ","))
	for i, arg := range args {
		args[i] = quote(arg)
	}
	return fmt.Sprintf("To add a worker, run this on its machine%s (or with --role=prefill):\n  %sbaton %s\n", first, environment, strings.Join(args, " "))
}

var plainWord = regexp.MustCompile(`^[\w@%+=:,./-]+$`)

func quote(word string) string {
	if plainWord.MatchString(word) {
		return word
	}
	return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
}
