package compare

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/google/shlex"

	"github.com/baton/baton/benchmarks/internal/servers"
	"github.com/baton/baton/benchmarks/load"
	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/services/openaiclient"
)

// arm is one way of serving: a local Baton's Flags, another server's Command, or the URL of one that is running.
type arm struct {
	Name    string   `json:"name"`
	Flags   []string `json:"flags,omitempty"`
	Command []string `json:"command,omitempty"`
	URL     string   `json:"url,omitempty"`

	base       *url.URL
	key, model string
	// runs are by repeat.
	runs [][]score.Run
	// workers are those of its busiest run, and busiest that run's samples.
	workers load.Workers
	busiest score.Run
}

// family is shared by the arms of which only the best counts.
func (a *arm) family() string {
	family, _, _ := strings.Cut(a.Name, "/")
	return family
}

// arms puts the subject of the verdict first.
func (c Config) arms(s Setting) (arms []*arm, err error) {
	split := func(mode string) []string {
		return slices.Concat(c.Local.Split, []string{
			"--prefill=" + strconv.Itoa(s.Fleet.Prefill), "--decode=" + strconv.Itoa(s.Fleet.Decode), "--split=" + mode, "--kv-link=" + s.Link.String(),
		})
	}
	colocated := func(chunk string) []string {
		return slices.Concat(c.Local.Colocated, []string{"--prefill=0", "--decode=" + strconv.Itoa(s.Fleet.Prefill+s.Fleet.Decode), "--chunk=" + chunk})
	}
	for _, kind := range c.Arms {
		switch kind {
		case "split":
			arms = append(arms, &arm{Name: kind, Flags: split("always")})
		case "auto":
			arms = append(arms, &arm{Name: kind, Flags: split(kind)})
		case "chunked":
			for _, chunk := range c.Chunks {
				arms = append(arms, &arm{Name: kind + "/" + chunk, Flags: colocated(chunk)})
			}
		case "unchunked":
			arms = append(arms, &arm{Name: kind, Flags: colocated("off")})
		case "none":
		default:
			return nil, fmt.Errorf("--arms takes split, auto, chunked, unchunked or none, not %q", kind)
		}
	}
	for _, change := range c.Switches {
		change = strings.TrimLeft(change, "-")
		if len(arms) == 0 || !strings.Contains(change, "=") {
			return nil, errors.New("--switch takes FLAG=VALUE, such as kv-type=q8_0, and needs a local arm to change")
		}
		arms = append(arms, &arm{Name: strings.ReplaceAll(arms[0].Name+" "+change, "/", " "), Flags: append(slices.Clone(arms[0].Flags), "--"+change)})
	}
	outside, err := c.outsideArms()
	arms = append(arms, outside...)
	if err != nil {
		return nil, err
	}
	for i, a := range arms {
		a.runs = make([][]score.Run, c.Repeats)
		if slices.ContainsFunc(arms[:i], func(b *arm) bool { return a.Name == b.Name }) {
			return nil, fmt.Errorf("two arms are called %s", a.Name)
		}
	}
	if !slices.ContainsFunc(arms, func(a *arm) bool { return a.family() != arms[0].family() }) {
		return nil, errors.New("a comparison needs two arms; add to --arms, or give a --server, --command or --switch")
	}
	return arms, nil
}

// cutName repeats no value in its error, since that may be secret.
func cutName(flag, form, pair string) (name, value string, err error) {
	name, value, _ = strings.Cut(pair, "=")
	name, value = strings.TrimSpace(name), strings.TrimSpace(value)
	if name == "" || value == "" || strings.ContainsAny(name, ": ") {
		return "", "", fmt.Errorf("%s takes NAME=%s", flag, form)
	}
	return name, value, nil
}

func (c Config) outsideArms() (arms []*arm, _ error) {
	for _, pair := range c.Servers {
		name, address, err := cutName("--server", "URL", pair)
		if err != nil {
			return nil, err
		}
		base, err := openaiclient.ParseURL(address)
		if err != nil {
			return nil, fmt.Errorf("--server %s %w", name, err)
		}
		a := &arm{Name: name, base: base, model: base.Fragment, URL: (&url.URL{Scheme: base.Scheme, Host: base.Host, Path: base.Path, Fragment: base.Fragment}).String()}
		base.Fragment, arms = "", append(arms, a)
	}
	for _, pair := range c.Commands {
		name, line, err := cutName("--command", "COMMAND", pair)
		if err != nil {
			return nil, err
		}
		words, err := shlex.Split(line)
		if err != nil || len(words) == 0 || !strings.Contains(line, servers.PortMark) {
			return nil, fmt.Errorf("--command %s needs closed quotes, and %s where the server's port goes", name, servers.PortMark)
		}
		arms = append(arms, &arm{Name: name, Command: words})
	}
	for _, pair := range c.Keys {
		name, key, err := cutName("--server-key", "KEY", pair)
		i := slices.IndexFunc(arms, func(a *arm) bool { return a.Name == name })
		if err != nil || i < 0 {
			return nil, cmp.Or(err, errors.New("--server-key names no --server or --command"))
		}
		arms[i].key = key
	}
	return arms, nil
}

// open starts the arm's server, if it is ours to start.
func (a *arm) open(ctx context.Context, c Config) (*load.Target, func(), error) {
	base, stop := a.base, func() {}
	if base == nil {
		server, err := a.command(c.Local).Start(ctx)
		if err != nil {
			return nil, nil, err
		}
		base, stop = &url.URL{Scheme: "http", Host: server.HTTP.String(), Path: "/v1"}, server.Stop
	}
	c.Asking.Model = a.model
	target, err := load.OpenAI(ctx, base, a.key, c.Asking)
	if err != nil {
		stop()
		return nil, nil, err
	}
	return target, func() {
		target.Close()
		stop()
	}, nil
}

func (a *arm) command(local Local) servers.Command {
	if a.Command == nil {
		up := servers.Up(local.Path, append([]string{"--supervised"}, a.Flags...))
		up.Env = local.Env
		return up
	}
	return servers.Outside(a.Name, a.Command)
}
