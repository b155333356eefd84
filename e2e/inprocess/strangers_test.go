package inprocess

import (
	"cmp"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nats-io/jwt/v2"
	"github.com/nats-io/nats-server/v2/server"
	natstest "github.com/nats-io/nats-server/v2/test"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nkeys"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/gateway"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/auth"
	"github.com/baton/baton/services/cluster/bus"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/cluster/rpc"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers"
)

const secret = "a secret of some length"

func withSecret(secret string) *auth.Cluster {
	return testkit.Must(auth.Open(auth.Config{Secret: secret}))
}

func withCertificates(c testkit.Certificates) *auth.Cluster {
	return testkit.Must(auth.Open(auth.Config{Cert: c.Cert, Key: c.Key, CA: c.CA}))
}

func TestAStrangerReachesNoWorkerAndNoBroker(t *testing.T) {
	for name, both := range map[string][2]*auth.Cluster{
		"a secret":     {withSecret(secret), withSecret(secret + "?")},
		"certificates": {withCertificates(testkit.NewCertificates(t)), withCertificates(testkit.NewCertificates(t))},
	} {
		t.Run(name, func(t *testing.T) {
			c := newCluster(t, "", gateway.Config{Members: both[0], Split: route.Always})
			all := []linked{c.addLinked(workers.Config{Role: roles.Prefill}), c.addLinked(workers.Config{Role: roles.Decode})}
			text := strings.Repeat("confidential ", 20)
			wantSplit(t, c.generate(&batonv1.GenerateRequest{Prompt: text, Parameters: greedy(nil, 2).GetParameters()}))

			// These strangers accept any certificate, so the refusal must come from the cluster's members.
			trusting := both[1].TLS()
			trusting.VerifyConnection = nil
			anonymous := trusting.Clone()
			anonymous.GetClientCertificate = nil
			for _, config := range []*tls.Config{nil, trusting, anonymous} {
				transport := insecure.NewCredentials()
				if config != nil {
					transport = credentials.NewTLS(config)
				}
				for _, w := range all {
					conn := testkit.Must(grpc.NewClient(w.link.Address, grpc.WithTransportCredentials(transport), grpc.WithNoProxy()))
					_, err := batonv1.NewTokenizerServiceClient(conn).Tokenize(t.Context(), &batonv1.TokenizeRequest{Prompt: "a"})
					if status.Code(err) != codes.Unavailable {
						t.Errorf("%s answered a stranger with %v", w.id, err)
					}
					check(t, conn.Close())
				}
				if conn, err := nats.Connect(c.nats, nats.Secure(cmp.Or(config, anonymous))); err == nil {
					conn.Close()
					t.Error("the broker let a stranger in")
				}
			}
			if seen := all[0].link.Seen() + all[1].link.Seen(); strings.Contains(seen, "confidential") || strings.Contains(seen, "baton.v1") {
				t.Error("a link is not encrypted")
			}

			// Nor does a member take anything from a stranger at a member's address.
			listener := listen(t)
			impostor := grpc.NewServer(grpc.Creds(credentials.NewTLS(trusting)))
			go func() { _ = impostor.Serve(listener) }()
			defer impostor.Stop()
			pool := rpc.NewBulkPool(both[0])
			defer pool.Close()
			_, err := pool.Ping(t.Context(), rpc.Peer{Address: listener.Addr().String()})
			testkit.WantError(t, err, "the peer")
		})
	}
}

func TestASecretGuardsTheMessagesOnAnOpenBroker(t *testing.T) {
	broker := testkit.Must(bus.StartBroker("127.0.0.1:0", nil))
	t.Cleanup(broker.Close)
	link := testkit.NewLink(t, broker.Address().String())
	c := newCluster(t, "", gateway.Config{NATS: "nats://" + link.Address, Members: withSecret(secret), Split: route.Always})
	for _, members := range []*auth.Cluster{nil, withSecret(secret + "?")} {
		stranger := testkit.Must(bus.Connect(broker.URL(), "", members, slog.New(slog.DiscardHandler)))
		stranger.Announce(&batonv1.Presence{Worker: &batonv1.Worker{Id: "stranger", Role: roles.Decode, Model: "tiny", Incarnation: "x"}})
		stranger.Close()
	}
	c.addLinked(workers.Config{Role: roles.Prefill})
	c.addLinked(workers.Config{Role: roles.Decode})
	wantSplit(t, c.generate(&batonv1.GenerateRequest{Prompt: strings.Repeat("confidential ", 20), Parameters: greedy(nil, 2).GetParameters()}))
	if seen := link.Seen(); len(c.gateway.Workers()) != 2 || !strings.Contains(seen, "stranger") || strings.Contains(seen, "confidential") {
		t.Errorf("the workers are %v, or a prompt could be read", c.gateway.Workers())
	}
}

// natsOperator returns a server's options that let in only the user of the credentials file.
func natsOperator(t *testing.T) (*server.Options, string) {
	operator := testkit.Must(nkeys.CreateOperator())
	account := testkit.Must(nkeys.CreateAccount())
	user := testkit.Must(nkeys.CreateUser())
	accounts := new(server.MemAccResolver)
	accountKey := testkit.Must(account.PublicKey())
	check(t, accounts.Store(accountKey, testkit.Must(jwt.NewAccountClaims(accountKey).Encode(operator))))
	userToken := testkit.Must(jwt.NewUserClaims(testkit.Must(user.PublicKey())).Encode(account))
	file := testkit.Must(jwt.FormatUserConfig(userToken, testkit.Must(user.Seed())))
	return &server.Options{TrustedKeys: []string{testkit.Must(operator.PublicKey())}, AccountResolver: accounts},
		filepath.Join(testkit.Files{"user.creds": file}.Write(t, t.TempDir()), "user.creds")
}

func TestTheOperatorsOwnNATSCredentialsWork(t *testing.T) {
	own, brokers := testkit.NewCertificates(t), testkit.NewCertificates(t)
	byFile, file := natsOperator(t)
	mutual := testkit.Must(server.GenTLSConfig(&server.TLSConfigOpts{
		CertFile: brokers.Cert, KeyFile: brokers.Key, CaFile: own.CA, Verify: true,
	}))
	for name, c := range map[string]struct {
		options *server.Options
		url     string
		config  auth.Config
	}{
		"a password": {&server.Options{Username: "u", Password: "p"}, "nats://u:p@", auth.Config{Secret: secret}},
		"a file":     {byFile, "nats://", auth.Config{Secret: secret, NATSCredentials: file}},
		"mutual TLS": {&server.Options{TLSConfig: mutual, TLSVerify: true}, "tls://", auth.Config{
			Cert: own.Cert, Key: own.Key, CA: own.CA, NATSCA: brokers.CA,
		}},
	} {
		t.Run(name, func(t *testing.T) {
			c.options.Host = "127.0.0.1"
			c.options.Port = server.RANDOM_PORT
			c.options.NoSigs = true
			c.options.NoLog = true
			broker := natstest.RunServer(c.options)
			t.Cleanup(broker.Shutdown)
			fleet := newCluster(t, "", gateway.Config{
				NATS: c.url + broker.Addr().String(), Members: testkit.Must(auth.Open(c.config)), Split: route.Always,
			})
			fleet.addLinked(workers.Config{Role: roles.Prefill})
			fleet.addLinked(workers.Config{Role: roles.Decode})
			wantSplit(t, fleet.generate(greedy(seeded(100), 2)))
		})
	}
}

func TestAClientNamesNoAddressAndSeesNoOtherTenant(t *testing.T) {
	c := newCaching(t, gateway.Config{
		Split: route.Always, Keys: []gateway.Key{{Secret: "one"}, {Secret: "two"}, {Secret: "operator", Operator: true}},
	})
	c.addLinked(workers.Config{Role: roles.Prefill})
	c.addLinked(workers.Config{Role: roles.Decode})
	bait := testkit.NewLink(t, c.presenceOf(&worker{id: roles.Prefill}).GetAddress())
	host, port, _ := strings.Cut(bait.Address, ":")
	body := fmt.Sprintf(`{"prompt": %q, "max_tokens": 2,
		"kv_transfer_params": {"do_remote_prefill": true, "remote_host": %[2]q, "remote_port": %[3]s},
		"bootstrap_host": %[2]q, "bootstrap_port": %[3]s, "cache": {"sources": [{"address": %[4]q, "end": 64}]}}`,
		strings.Repeat("a", 200), host, port, bait.Address)
	c.header = http.Header{"X-Request-Id": {"private-id"}, "X-Prefiller-Host-Port": {bait.Address}}
	c.send(http.MethodPost, "/baton/v1/generate", body, "one")
	if reply := c.send(http.MethodPost, "/v1/completions", body, "one"); reply.status != http.StatusOK || bait.Seen() != "" {
		t.Errorf("the reply is %s, and the address got %q", reply.body, bait.Seen())
	}

	c.header = http.Header{"Accept": {"application/openmetrics-text"}}
	testkit.WantText(t, c.send(http.MethodGet, "/metrics", "", "operator").body, "private-id")
	for _, path := range []string{"/metrics", "/baton/v1/activity", "/baton/v1/requests", "/baton/v1/status", "/baton/v1/workers"} {
		if strings.Contains(c.send(http.MethodGet, path, "", "two").body, "private-id") {
			t.Errorf("%s names another tenant's request", path)
		}
	}
	testkit.WantText(t, c.send(http.MethodPost, "/baton/v1/check", "{}", "two").body, "operator key")
	testkit.WantText(t, c.send(http.MethodPost, "/v1/completions", body, "two").body, `"cached_tokens":0`)
}

func TestAReplayedMessageIsRefused(t *testing.T) {
	broker := testkit.Must(bus.StartBroker("127.0.0.1:0", nil))
	t.Cleanup(broker.Close)
	tap := testkit.Must(nats.Connect(broker.URL()))
	defer tap.Close()
	overheard := testkit.Must(tap.SubscribeSync("baton.v1.>"))
	check(t, tap.Flush())
	c := newCluster(t, "", gateway.Config{NATS: broker.URL(), Members: withSecret(secret), Split: route.Always})
	prefill := c.addLinked(workers.Config{Role: roles.Prefill})
	gone := c.addLinked(workers.Config{Role: roles.Decode, ID: "gone"})
	wantSplit(t, c.generate(greedy(seeded(100), 1)))
	c.remove(gone.worker)

	check(t, tap.Flush())
	count, _, err := overheard.Pending()
	check(t, err)
	for range count {
		message := testkit.Must(overheard.NextMsg(testkit.Patience))
		// The worker's goodbye would undo what its earlier messages do.
		presence := new(batonv1.Presence)
		opened, _ := c.members.Unseal(message.Subject, message.Data, new(auth.ReplayFilter))
		if message.Subject != "baton.v1.presence" || proto.Unmarshal(opened, presence) != nil || !presence.GetLeaving() {
			check(t, tap.PublishRequest(message.Subject, "nobody", message.Data))
		}
	}
	check(t, tap.Flush())
	// Each subject's messages are handled in order, so this worker and its job come after the replays.
	c.addLinked(workers.Config{Role: roles.Decode})
	wantSplit(t, c.generate(greedy(seeded(100), 1)))
	if c.presenceOf(gone.worker) != nil || prefill.counts().computed != 2*99 {
		t.Errorf("the workers are %v, and %d tokens were prefilled", c.gateway.Workers(), prefill.counts().computed)
	}
}
