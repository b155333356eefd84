package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	"github.com/alecthomas/kong"

	"github.com/baton/baton/cmd/baton/internal/settings"
	"github.com/baton/baton/services/cluster/auth"
)

const secretVariable = "BATON_CLUSTER_SECRET"

// credentialFlags are what gateways and workers authenticate each other with: a shared secret, or certificates.
type credentialFlags struct {
	ClusterSecret     string `help:"@cluster-secret" placeholder:"SECRET" group:"Cluster credentials"`
	ClusterSecretFile string `help:"@cluster-secret-file" placeholder:"FILE" group:"Cluster credentials"`
	ClusterCert       string `help:"@cluster-cert" placeholder:"FILE" group:"Cluster credentials"`
	ClusterKey        string `help:"That certificate's key." placeholder:"FILE" group:"Cluster credentials"`
	ClusterCA         string `name:"cluster-ca" help:"@cluster-ca" placeholder:"FILE" group:"Cluster credentials"`
}

func (f *credentialFlags) noCredentials() bool {
	return f.ClusterSecret == "" && f.ClusterSecretFile == "" && f.ClusterCert == ""
}

// loadCredentials reads the credentials. It leaves the secret in ClusterSecret, even if the secret came from a file.
func (f *credentialFlags) loadCredentials(nats natsFlags) (_ *auth.Cluster, err error) {
	switch {
	case f.ClusterSecretFile == "":
		if f.ClusterSecret != "" && strings.TrimSpace(f.ClusterSecret) == "" {
			return nil, errors.New("--cluster-secret is only white space")
		}
		f.ClusterSecret = strings.TrimSpace(f.ClusterSecret)
	case f.ClusterSecret != "":
		return nil, errors.New("give --cluster-secret or --cluster-secret-file, not both")
	default:
		f.ClusterSecret, err = settings.ReadSecret(f.ClusterSecretFile)
		if err != nil {
			return nil, fmt.Errorf("--cluster-secret-file %s: %w", f.ClusterSecretFile, err)
		}
	}
	return auth.Open(auth.Config{
		Secret:          f.ClusterSecret,
		Cert:            f.ClusterCert,
		Key:             f.ClusterKey,
		CA:              f.ClusterCA,
		NATSCredentials: nats.NATSCreds,
		NATSCA:          nats.NATSCA,
	})
}

// loadOrCreateCredentials is for a gateway, which writes a new secret to --cluster-secret-file if that file is missing.
func (f *credentialFlags) loadOrCreateCredentials(nats natsFlags) (*auth.Cluster, error) {
	if f.ClusterSecretFile != "" && f.ClusterSecret == "" {
		if _, err := os.Stat(f.ClusterSecretFile); errors.Is(err, fs.ErrNotExist) {
			if err := writeNew(f.ClusterSecretFile, auth.NewSecret()+"\n"); err != nil {
				return nil, fmt.Errorf("--cluster-secret-file %s: %w", f.ClusterSecretFile, err)
			}
		}
	}
	return f.loadCredentials(nats)
}

// certificates returns the flags without the secret, which must be on no command line.
func (f *credentialFlags) certificates() credentialFlags {
	if f.ClusterCert == "" {
		return credentialFlags{}
	}
	return credentialFlags{ClusterCert: f.ClusterCert, ClusterKey: f.ClusterKey, ClusterCA: f.ClusterCA}
}

// checkCredentials refuses a server's credential that is empty on the command line, as when a shell variable is not set.
func checkCredentials(line *kong.Context) error {
	if !slices.Contains([]string{"up", "gateway", "worker"}, line.Selected().Name) {
		return nil
	}
	for _, given := range line.Path {
		if given.Flag == nil || !settings.IsCredential(given.Flag.Name) {
			continue
		}
		value := given.Flag.Target.Interface()
		list, isList := value.([]string)
		if value == "" || isList && (len(list) == 0 || slices.Contains(list, "")) {
			return fmt.Errorf("--%s is empty; give it a value, or leave the flag out", given.Flag.Name)
		}
	}
	return nil
}

// writeNew writes a file that only its owner can read, and fails if the file exists.
func writeNew(path, text string) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = file.WriteString(text)
	return errors.Join(err, file.Close())
}

// natsFlags are the credentials for a NATS server that the operator runs.
type natsFlags struct {
	NATSCreds string `name:"nats-creds" help:"Credentials file for your own NATS." placeholder:"FILE" group:"Cluster credentials"`
	NATSCA    string `name:"nats-ca" help:"Authority of your own NATS server's certificate." placeholder:"FILE" group:"Cluster credentials"`
}
