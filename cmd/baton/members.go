package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"github.com/baton/baton/cmd/baton/internal/settings"
	"github.com/baton/baton/services/cluster/auth"
)

const secretVariable = "BATON_CLUSTER_SECRET"

// memberFlags keep strangers out of the cluster.
type memberFlags struct {
	ClusterSecret     string `help:"Secret that all gateways and workers share, of 16 characters or more." placeholder:"SECRET" group:"Cluster credentials"`
	ClusterSecretFile string `help:"File with that secret. A gateway makes one if it is missing." placeholder:"FILE" group:"Cluster credentials"`
	ClusterCert       string `help:"This member's certificate in PEM, in place of the secret's." placeholder:"FILE" group:"Cluster credentials"`
	ClusterKey        string `help:"That certificate's key." placeholder:"FILE" group:"Cluster credentials"`
	ClusterCA         string `name:"cluster-ca" help:"The authority that issues certificates to members, and to nobody else." placeholder:"FILE" group:"Cluster credentials"`
}

// natsFlags are for the operator's own NATS.
type natsFlags struct {
	NATSCreds string `name:"nats-creds" help:"Credentials file for your own NATS." placeholder:"FILE" group:"Cluster credentials"`
	NATSCA    string `name:"nats-ca" help:"Authority of your own NATS server's certificate." placeholder:"FILE" group:"Cluster credentials"`
}

// open leaves the secret in ClusterSecret. With create, it writes a new one to a file that is missing.
func (f *memberFlags) open(nats natsFlags, create bool) (_ *auth.Cluster, err error) {
	switch {
	case f.ClusterSecretFile == "":
		if given := f.ClusterSecret; given != "" && strings.TrimSpace(given) == "" {
			return nil, errors.New("--cluster-secret is only white space")
		}
		f.ClusterSecret = strings.TrimSpace(f.ClusterSecret)
	case f.ClusterSecret != "":
		return nil, errors.New("give --cluster-secret or --cluster-secret-file, not both")
	default:
		f.ClusterSecret, err = settings.ReadSecret(f.ClusterSecretFile)
		if create && errors.Is(err, fs.ErrNotExist) {
			f.ClusterSecret = auth.NewSecret()
			err = writeNew(f.ClusterSecretFile, f.ClusterSecret+"\n")
		}
		if err != nil {
			return nil, fmt.Errorf("--cluster-secret-file %s: %w", f.ClusterSecretFile, err)
		}
	}
	return auth.Open(auth.Config{
		Secret: f.ClusterSecret, Cert: f.ClusterCert, Key: f.ClusterKey, CA: f.ClusterCA, NATSCredentials: nats.NATSCreds, NATSCA: nats.NATSCA,
	})
}

func writeNew(path, text string) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = file.WriteString(text)
	return errors.Join(err, file.Close())
}

// fileArgs pass on all but the secret, which must be on no command line.
func (f memberFlags) fileArgs() []string {
	if f.ClusterCert == "" {
		return nil
	}
	return []string{"--cluster-cert=" + f.ClusterCert, "--cluster-key=" + f.ClusterKey, "--cluster-ca=" + f.ClusterCA}
}
