package main

import (
	"cmp"
	"slices"

	"github.com/alecthomas/kong"

	"github.com/baton/baton/cmd/baton/internal/client"
)

// clientFlags say which gateway to talk to.
type clientFlags struct {
	GRPC   string `name:"grpc" help:"The gateway's gRPC address." default:"127.0.0.1:9000"`
	APIKey string `name:"api-key" help:"The gateway's key." placeholder:"KEY"`
	TLS    bool   `name:"tls" help:"Connect with TLS."`
	TLSCA  string `name:"tls-ca" help:"Connect with TLS, and trust this authority in place of the system's." placeholder:"FILE"`
}

func (f clientFlags) target() client.Target {
	return client.Target{Address: f.GRPC, Key: f.APIKey, TLS: f.TLS, CA: f.TLSCA}
}

// modelChoice is the model that a client asks for.
type modelChoice struct {
	Model string `help:"Model or alias (default: the server's only model)." placeholder:"NAME"`
	// ModelName lets a client share the settings file of `up`, where model is a path and model-name is what clients ask for.
	ModelName string `hidden:""`
}

func (m modelChoice) name(line *kong.Context) string {
	if onCommandLine(line, "model") {
		return m.Model
	}
	return cmp.Or(m.ModelName, m.Model)
}

// onCommandLine reports whether a flag was given as an argument, and not only in a variable or the settings file.
func onCommandLine(line *kong.Context, flag string) bool {
	return slices.ContainsFunc(line.Path, func(p *kong.Path) bool { return p.Flag != nil && p.Flag.Name == flag && !p.Resolved })
}

// keyForURL returns the API key to send to --url. A key from the settings is that of the user's own gateway,
// so it is withheld from a URL on the command line, which may be anyone's.
func keyForURL(a app, line *kong.Context, key string) string {
	if key != "" && onCommandLine(line, "url") && !onCommandLine(line, "api-key") {
		a.display.Say("The key in the settings is not sent to a --url on the command line; give both in the same place.")
		return ""
	}
	return key
}
