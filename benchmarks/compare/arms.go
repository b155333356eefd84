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

	"github.com/baton/baton/benchmarks/internal/servers"
	"github.com/baton/baton/benchmarks/load"
	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/services/host/supervisor"
	"github.com/baton/baton/services/openaiclient"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/route"
)

// arm is one way of serving. It has either the Flags of a local Baton, the Command of another server, or the URL of a running server.
type arm struct {
	Name    string   `json:"name"`
	Flags   []string `json:"flags,omitempty"`
	Command []string `json:"command,omitempty"`
	URL     string   `json:"url,omitempty"`
	// Ran describes the server, once it has been measured.
	Ran string `json:"ran,omitempty"`

	base       *url.URL
	key, model string
	// runs has the runs of each repeat.
	runs [][]score.Run
	// busiest is the run with the most output tokens a second, and workers are the workers as they were after that run.
	workers load.Workers
	busiest score.Run
}

func (a *arm) isLocal() bool { return a.Flags != nil }

// family is the part of the arm's name before a slash. Of the arms in one family, only the best counts in a verdict.
func (a *arm) family() string {
	family, _, _ := strings.Cut(a.Name, "/")
	return family
}

// open starts the arm's server, unless it is one that is already running, and connects to it. The function undoes both.
func (a *arm) open(ctx context.Context, c Config) (*load.Target, func(), error) {
	base := a.base
	stop := func() {}
	if base == nil {
		server, err := a.command(c.Local).Start(ctx)
		if err != nil {
			return nil, nil, err
		}
		base = server.BaseURL()
		stop = server.Stop
	}
	c.RequestOptions.Model = a.model
	target, err := load.OpenAI(ctx, base, a.key, c.RequestOptions)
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

// armsFor returns the arms at one setting, with the local arms first. The verdicts are about the very first.
func armsFor(c Config, s Setting) ([]*arm, error) {
	local, err := localArms(c, s)
	if err != nil {
		return nil, err
	}
	outside, err := outsideArms(c)
	if err != nil {
		return nil, err
	}
	arms := slices.Concat(local, outside)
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

// localArms returns the arms of --arms and --switch, which all run `baton up`.
func localArms(c Config, s Setting) (arms []*arm, _ error) {
	split := func(name string, mode route.Split, roles route.Roles) *arm {
		return &arm{Name: name, Flags: slices.Concat(c.Local.Split, []string{
			"--prefill=" + strconv.Itoa(s.Fleet.Prefill), "--decode=" + strconv.Itoa(s.Fleet.Decode),
			"--split=" + string(mode), "--roles=" + string(roles), "--kv-link=" + s.Link.String(),
		})}
	}
	for _, kind := range c.Arms {
		switch kind {
		case "split":
			arms = append(arms, split(kind, route.Always, route.Fixed))
		case "auto":
			arms = append(arms, split(kind, route.Auto, route.Fixed))
		case "elastic":
			arms = append(arms, split(kind, route.Auto, route.Elastic))
		case "chunked":
			for _, chunk := range c.Chunks {
				arms = append(arms, colocatedArms(c.Local, s.Fleet, kind+"/"+chunk, chunk)...)
			}
		case "unchunked":
			arms = append(arms, colocatedArms(c.Local, s.Fleet, kind, "off")...)
		case "none":
		default:
			return nil, fmt.Errorf("--arms takes split, auto, elastic, chunked, unchunked or none, not %q", kind)
		}
	}
	for _, change := range c.Switches {
		change = strings.TrimLeft(change, "-")
		if len(arms) == 0 || !strings.Contains(change, "=") {
			return nil, errors.New("--switch takes FLAG=VALUE, such as kv-type=q8_0, and needs a local arm to change")
		}
		// A slash in the name would put the arm into a family.
		name := strings.ReplaceAll(arms[0].Name+" "+change, "/", " ")
		arms = append(arms, &arm{Name: name, Flags: append(slices.Clone(arms[0].Flags), "--"+change)})
	}
	return arms, nil
}

// colocatedArms returns an arm with all of the fleet's hardware. On one device, it adds an arm of
// the same family in which a single worker has all of that device, since either can be the better one.
func colocatedArms(local Local, fleet policy.Fleet, name, chunk string) []*arm {
	withWorkers := func(name string, workers int) *arm {
		flags := []string{"--prefill=0", "--decode=" + strconv.Itoa(workers), "--chunk=" + chunk}
		return &arm{Name: name, Flags: slices.Concat(local.Colocated, flags)}
	}
	workers := fleet.Prefill + fleet.Decode
	if local.ColocatedWorkers != nil {
		workers = local.ColocatedWorkers(fleet)
	}
	arms := []*arm{withWorkers(name, workers)}
	if local.OneDevice && workers > 1 {
		arms = append(arms, withWorkers(name+"/single", 1))
	}
	return arms
}

// cutName splits a flag's NAME=VALUE. Its error does not quote the value, which may be a secret.
func cutName(flag, form, pair string) (name, value string, err error) {
	name, value, _ = strings.Cut(pair, "=")
	name = strings.TrimSpace(name)
	value = strings.TrimSpace(value)
	if name == "" || value == "" || strings.ContainsAny(name, ": ") {
		return "", "", fmt.Errorf("%s takes NAME=%s", flag, form)
	}
	return name, value, nil
}

// outsideArms returns the arms of --server and --command, with their keys.
func outsideArms(c Config) (arms []*arm, _ error) {
	for _, pair := range c.Servers {
		name, address, err := cutName("--server", "URL", pair)
		if err != nil {
			return nil, err
		}
		base, err := openaiclient.ParseURL(address)
		if err != nil {
			return nil, fmt.Errorf("--server %s %w", name, err)
		}
		// The URL's fragment names the model. The URL that is stored has no password and no query.
		stored := url.URL{Scheme: base.Scheme, Host: base.Host, Path: base.Path, Fragment: base.Fragment}
		base.Fragment = ""
		arms = append(arms, &arm{Name: name, URL: stored.String(), base: base, model: stored.Fragment})
	}
	for _, pair := range c.Commands {
		name, line, err := cutName("--command", "COMMAND", pair)
		if err != nil {
			return nil, err
		}
		words, err := supervisor.SplitCommand(line)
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
