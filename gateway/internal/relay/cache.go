package relay

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"math/rand/v2"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/route"
)

// Sharing says which requests may use each other's cached prefixes.
type Sharing string

// The choices. The empty one is WithinTenant.
const (
	WithinTenant Sharing = "tenant"
	AmongAll     Sharing = "shared"
	NoSharing    Sharing = "off"
)

const (
	usualRetention   = 5 * time.Minute
	longestRetention = 24 * time.Hour
)

// caching is how one prompt's blocks are named and kept.
type caching struct {
	salt, tenant string
	retentions   []*batonv1.Retention
	// seed steers the router between equal workers.
	seed   uint64
	sticky bool
	// chains are by their root, which differs only while workers of a model have different weights.
	chains map[kvtransfer.Key]kvtransfer.Chain
}

func (g *generation) settleCaching(marks []*batonv1.CacheMark) {
	hints, tenant := g.CacheHints, g.caller.account.Tenant
	c := caching{salt: tenant, tenant: tenant, seed: rand.Uint64(), chains: map[kvtransfer.Key]kvtransfer.Chain{}}
	switch g.relay.Sharing {
	case AmongAll:
		c.salt = ""
	case NoSharing:
		c.salt, marks, hints = g.id, nil, nil
	}
	// A tenant's name is of one length, so these cannot spell another's.
	if salt := hints.GetCacheSalt(); salt != "" {
		digest := sha256.Sum256([]byte(salt))
		c.salt += "/" + hex.EncodeToString(digest[:])
	}
	if key := hints.GetPromptCacheKey(); key != "" {
		digest := sha256.Sum256([]byte(c.salt + "/" + key))
		c.seed, c.sticky = binary.LittleEndian.Uint64(digest[:]), true
	}
	g.caching = c

	for _, mark := range marks {
		g.retain(mark.GetTokens(), mark.GetControl().GetTtl())
	}
	if control := hints.GetCacheControl(); control != nil {
		g.retain(int32(len(g.tokens)), control.GetTtl())
	}
	if asked := hints.GetPromptCacheRetention(); asked != "" && asked != "in_memory" && asked != "in-memory" {
		g.retain(int32(len(g.tokens)), asked)
	}
}

func (g *generation) retain(tokens int32, ttl string) {
	asked, err := time.ParseDuration(cmp.Or(ttl, usualRetention.String()))
	kept := min(asked, longestRetention)
	if err != nil || asked <= 0 {
		kept = usualRetention
	}
	if kept != asked {
		g.timeline.warn("a cache retention of %.40q is not a time of up to 24h, such as 5m or 1h, so it is %s", ttl, kept)
	}
	g.retentions = append(g.retentions, &batonv1.Retention{Tokens: tokens, Time: durationpb.New(kept)})
}

// chain names the blocks that prefill makes: those of the routed tokens without the last.
func (g *generation) chain(model *batonv1.Fingerprint) kvtransfer.Chain {
	root := kvtransfer.Root(model, g.salt)
	if _, known := g.chains[root]; !known {
		g.chains[root] = kvtransfer.NewChain(model, g.salt, g.routed[:len(g.routed)-1])
	}
	return g.chains[root]
}

func (c caching) plan(a route.Assignment) *batonv1.CachePlan {
	return &batonv1.CachePlan{Salt: c.salt, Tenant: c.tenant, Spare: a.Spare, Retentions: c.retentions, Sources: a.Sources}
}
