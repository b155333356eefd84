package main

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/baton/baton/services/testkit"
)

func TestThePrintedCommandKeepsItsWordsAndItsSecretsToATerminal(t *testing.T) {
	const secret, model = "it's a $(secret) of some length", "--model=a b; `c`"
	hint := joinHint{
		nats:        "nats://u:password@10.0.0.1:4222, other:1",
		credentials: credentialFlags{ClusterSecret: secret},
		args:        []string{model},
	}
	_, command, _ := strings.Cut(hint.text(true), "\n")
	const printWords = `baton() { printf '%s\n' "$@" "$BATON_CLUSTER_SECRET"; }` + "\n"
	words := string(testkit.Must(exec.CommandContext(t.Context(), "sh", "-c", printWords+command).Output()))
	want := "worker\n--role=decode\n--listen=auto\n" + model + "\n--nats=nats://u:password@10.0.0.1:4222,nats://other:1\n" + secret + "\n"
	if words != want {
		t.Errorf("the shell read\n%s", words)
	}
	for _, generated := range []bool{false, true} {
		hint.generatedSecret = generated
		if text := hint.text(false); strings.Contains(text, "some length") || strings.Contains(text, "password") {
			t.Errorf("a log would get %s", text)
		}
	}
}

func TestBadCredentialsAreNamed(t *testing.T) {
	own, other := testkit.NewCertificates(t), testkit.NewCertificates(t)
	for want, args := range map[string][]string{
		"at least 16":               {"--cluster-secret=short"},
		"only white space":          {"--cluster-secret= "},
		"not both":                  {"--cluster-secret=a", "--cluster-secret-file=b"},
		"on one line":               {"--cluster-secret-file", own.Key},
		"--cluster-ca go together":  {"--cluster-cert", own.Cert, "--cluster-key", own.Key},
		"does not match":            {"--cluster-cert", own.Cert, "--cluster-key", other.Key, "--cluster-ca", own.CA},
		"has no certificate":        {"--nats-ca", own.Key},
		"--nats-creds":              {"--nats=127.0.0.1:1", "--nats-creds=absent"},
		"--tls-key go together":     {"--tls-cert", own.Cert},
		"set --cluster-secret-file": {"--nats-listen=0.0.0.0:0"},
	} {
		testkit.WantError(t, run(t.Context(), append([]string{"gateway", "--http=127.0.0.1:0", "--grpc=127.0.0.1:0"}, args...)), want)
	}
}
