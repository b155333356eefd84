package main

import (
	"fmt"
	"net"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/term"
)

// joinHint is the `baton worker` command that a gateway prints, for the operator to run on another machine.
type joinHint struct {
	// nats is the value of that worker's --nats.
	nats        string
	credentials credentialFlags
	// generatedSecret is set if this process made the secret and stored it nowhere.
	generatedSecret bool
	// advertised is set if the operator gave --nats-advertise.
	advertised bool
	// args are further arguments for the worker.
	args []string
}

// print prints nothing if other machines cannot reach the broker.
func (h joinHint) print() {
	first, _, _ := strings.Cut(h.nats, ",")
	broker, err := parseNATS(first)
	if err != nil || h.nats == "" {
		return
	}
	onLoopback := broker.Hostname() == "localhost" || net.ParseIP(broker.Hostname()).IsLoopback()
	if h.advertised || !onLoopback {
		fmt.Print(h.text(term.IsTerminal(int(os.Stdout.Fd()))))
	}
}

// text includes secrets only for a terminal, since other output ends up in logs.
func (h joinHint) text(terminal bool) string {
	credentials := h.credentials
	args := slices.Concat([]string{"worker", "--role=decode", "--listen=" + autoHost}, h.args, argsOf(credentials.certificates()))
	var environment, needs string
	if credentials.ClusterCert != "" {
		needs = ", with its own certificate and the CA at those paths"
	}
	switch {
	case credentials.ClusterSecret == "" && credentials.ClusterCert == "":
		args = append(args, "--insecure")
	case credentials.ClusterSecret == "":
	case terminal:
		environment = secretVariable + "=" + shellQuote(credentials.ClusterSecret) + " "
	case h.generatedSecret:
		return "The cluster secret is shown only on a terminal. To add machines, start again with --cluster-secret-file FILE.\n"
	case credentials.ClusterSecretFile != "":
		args = append(args, "--cluster-secret-file="+credentials.ClusterSecretFile)
		needs += ", with a copy of the secret's file"
	default:
		needs += ", with the same " + secretVariable + " set"
	}
	var urls []string
	for address := range strings.SplitSeq(h.nats, ",") {
		if parsed, err := parseNATS(address); err == nil {
			if !terminal && parsed.User != nil {
				parsed.User = url.UserPassword("USER", "PASSWORD")
			}
			urls = append(urls, parsed.String())
		}
	}
	args = append(args, "--nats="+strings.Join(urls, ","))
	for i, arg := range args {
		args[i] = shellQuote(arg)
	}
	command := environment + "baton " + strings.Join(args, " ")
	return fmt.Sprintf("To add a worker, run this on its machine%s (or with --role=prefill):\n  %s\n", needs, command)
}

var plainWord = regexp.MustCompile(`^[\w@%+=:,./-]+$`)

func shellQuote(word string) string {
	if plainWord.MatchString(word) {
		return word
	}
	return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
}
