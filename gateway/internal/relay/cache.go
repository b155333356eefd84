package relay

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"math/rand/v2"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/route"
)

// Sharing says which requests may use each other's cached prefixes.
type Sharing string

// The choices. The empty value means WithinTenant.
const (
	WithinTenant Sharing = "tenant"
	AmongAll     Sharing = "shared"
	NoSharing    Sharing = "off"
)

const (
	defaultRetention = 5 * time.Minute
	maxRetention     = 24 * time.Hour
)

// cacheOptions say how one prompt's KV blocks are named and kept in the prefix cache.
type cacheOptions struct {
	// salt goes into every block's key, so only prompts with the same salt share blocks.
	salt        string
	tenant      string
	retentions  []*batonv1.Retention
	checkpoints []int32
	// transient is set if no other request can match the blocks, so that workers need not keep them.
	transient bool
	// routingSeed breaks the router's ties. With sticky, it comes from prompt_cache_key, and keeps that key's requests on one worker.
	routingSeed uint64
	sticky      bool
	// warnings name the client's hints that were not taken as given.
	warnings []string
}

// withSession returns a request's hints with the client's session as their prompt_cache_key, unless they have one.
func withSession(hints *batonv1.CacheHints, session string) *batonv1.CacheHints {
	if session == "" || hints.GetPromptCacheKey() != "" {
		return hints
	}
	keyed := &batonv1.CacheHints{PromptCacheKey: session}
	proto.Merge(keyed, hints)
	return keyed
}

// newCacheOptions applies the operator's sharing rule and the client's hints. tokenized is nil if the client sent token ids.
// decoder is any decode worker that can serve the prompt.
func newCacheOptions(sharing Sharing, p *prompt, tokenized *batonv1.TokenizedPrompt, decoder *batonv1.Worker) cacheOptions {
	tenant := p.caller.Account.Tenant
	c := cacheOptions{salt: tenant, tenant: tenant, routingSeed: rand.Uint64()}
	switch sharing {
	case AmongAll:
		c.salt = ""
	case NoSharing:
		c.salt = p.id
		c.transient = true
		return c
	}

	hints := p.CacheHints
	// Every tenant's name has the same length, so no suffix can turn one tenant's salt into another's.
	if salt := hints.GetCacheSalt(); salt != "" {
		digest := sha256.Sum256([]byte(salt))
		c.salt += "/" + hex.EncodeToString(digest[:])
	}
	if key := hints.GetPromptCacheKey(); key != "" {
		digest := sha256.Sum256([]byte(c.salt + "/" + key))
		c.routingSeed = binary.LittleEndian.Uint64(digest[:])
		c.sticky = true
	}

	c.checkpoints = tokenized.GetCheckpoints()
	for _, mark := range tokenized.GetMarks() {
		c.retain(mark.GetTokens(), mark.GetControl().GetTtl())
	}
	if control := hints.GetCacheControl(); control != nil {
		c.retain(int32(len(p.tokens)), control.GetTtl())
	}
	if asked := hints.GetPromptCacheRetention(); asked != "" && asked != "in_memory" && asked != "in-memory" {
		c.retain(int32(len(p.tokens)), asked)
	}
	if len(c.retentions) > 0 && decoder.GetServer() != nil {
		c.warnings = append(c.warnings,
			fmt.Sprintf("cache_control and prompt_cache_retention have no effect on %s, which evicts by its own rules", decoder.GetEngine()))
	}
	return c
}

// retain asks the workers to keep the prompt's first tokens for a time.
func (c *cacheOptions) retain(tokens int32, ttl string) {
	asked, err := time.ParseDuration(cmp.Or(ttl, defaultRetention.String()))
	kept := min(asked, maxRetention)
	if err != nil || asked <= 0 {
		kept = defaultRetention
	}
	if kept != asked {
		c.warnings = append(c.warnings,
			fmt.Sprintf("a cache retention of %.40q is not a time of up to 24h, such as 5m or 1h, so it is %s", ttl, kept))
	}
	c.retentions = append(c.retentions, &batonv1.Retention{Tokens: tokens, Time: durationpb.New(kept)})
}

// plan tells a worker how to name and keep the prompt's blocks, and which peers have some of them.
func (c *cacheOptions) plan(a route.Assignment) *batonv1.CachePlan {
	return &batonv1.CachePlan{
		Salt:        c.salt,
		Tenant:      c.tenant,
		Spare:       a.Redundant,
		Retentions:  c.retentions,
		Sources:     a.Sources,
		Transient:   c.transient,
		Checkpoints: c.checkpoints,
	}
}

// decodePlan is the plan for an attempt's decode worker.
func (c *cacheOptions) decodePlan(placed *placement) *batonv1.CachePlan {
	in := placed.input
	plan := c.plan(placed.Decode)
	// A resumed stream's blocks include its output, which no other worker keeps, so they are not a redundant copy.
	// A stream that moves back by live migration is not split, and stays Spare: the worker that it leaves keeps its blocks.
	if len(in.resume) > 0 && placed.isSplit() {
		plan.Spare = false
	}
	if source := in.kvSource; source != nil && kvtransfer.Compatible(source.GetFingerprint(), placed.decoder().GetFingerprint()) == nil {
		plan.Sources = []*batonv1.CacheSource{
			{Address: source.GetAddress(), Incarnation: source.GetIncarnation(), End: int32(in.contextTokens - 1)},
		}
	}
	return plan
}

// blockKeys hashes the blocks that a prefill makes, which are those of an input without its last token. It remembers the results.
type blockKeys struct {
	salt   string
	tokens []int32
	// byRoot has more than one chain only while a model's workers have different weights.
	byRoot map[kvtransfer.Key]kvtransfer.Chain
}

// newBlockKeys hashes the tokens for one worker's model at once, so that routing does not have to while it holds the fleet's lock.
func newBlockKeys(salt string, tokens []int32, likely *batonv1.Worker) blockKeys {
	keys := blockKeys{salt: salt, tokens: tokens[:len(tokens)-1], byRoot: map[kvtransfer.Key]kvtransfer.Chain{}}
	keys.chain(likely.GetFingerprint())
	return keys
}

func (k blockKeys) chain(model *batonv1.Fingerprint) kvtransfer.Chain {
	root := kvtransfer.Root(model, k.salt)
	if _, known := k.byRoot[root]; !known {
		k.byRoot[root] = kvtransfer.NewChain(model, k.salt, k.tokens)
	}
	return k.byRoot[root]
}
