package keys

import (
	"maps"
	"slices"
	"sync"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

const (
	// maxNames bounds the values of the metrics' label "key".
	maxNames = 1024
	// otherNames stands for every further name.
	otherNames = "other"
)

// Amounts are the things that a key uses.
type Amounts struct {
	// LimitedRequests were refused by one of the key's limits.
	Requests, LimitedRequests                   int64
	PromptTokens, CachedTokens, GeneratedTokens int64
	DeviceSeconds, Joules                       float64
}

// Usage counts for the keys of one name. It counts as their requests run, so that one endless request shows too.
// It is safe for concurrent use.
type Usage struct {
	name string

	mu    sync.Mutex
	total Amounts
}

// Add counts more.
func (u *Usage) Add(more Amounts) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.total.Requests += more.Requests
	u.total.LimitedRequests += more.LimitedRequests
	u.total.PromptTokens += more.PromptTokens
	u.total.CachedTokens += more.CachedTokens
	u.total.GeneratedTokens += more.GeneratedTokens
	u.total.DeviceSeconds += more.DeviceSeconds
	u.total.Joules += more.Joules
}

// Snapshot returns the counts so far.
func (u *Usage) Snapshot() *batonv1.KeyUsage {
	u.mu.Lock()
	defer u.mu.Unlock()
	return &batonv1.KeyUsage{
		Key:             u.name,
		Requests:        float64(u.total.Requests),
		LimitedRequests: float64(u.total.LimitedRequests),
		PromptTokens:    float64(u.total.PromptTokens),
		CachedTokens:    float64(u.total.CachedTokens),
		GeneratedTokens: float64(u.total.GeneratedTokens),
		DeviceSeconds:   u.total.DeviceSeconds,
		EnergyJoules:    u.total.Joules,
	}
}

// usageTable has the Usage of each name. A revoked key's stays until another name needs the room.
type usageTable struct {
	mu     sync.Mutex
	byName map[string]*Usage
}

// open returns the Usage of each of the current keys' names.
func (t *usageTable) open(names []string) []*Usage {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.byName == nil {
		t.byName = map[string]*Usage{}
	}
	current := map[string]bool{otherNames: true}
	missing := map[string]bool{}
	for _, name := range names {
		current[name] = true
		if t.byName[name] == nil {
			missing[name] = true
		}
	}
	if len(t.byName)+len(missing) > maxNames {
		maps.DeleteFunc(t.byName, func(name string, _ *Usage) bool { return !current[name] })
	}

	usage := make([]*Usage, len(names))
	for i, name := range names {
		if t.byName[name] == nil && len(t.byName) >= maxNames {
			name = otherNames
		}
		if t.byName[name] == nil {
			t.byName[name] = &Usage{name: name}
		}
		usage[i] = t.byName[name]
	}
	return usage
}

func (t *usageTable) snapshot() (all []*batonv1.KeyUsage) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, name := range slices.Sorted(maps.Keys(t.byName)) {
		all = append(all, t.byName[name].Snapshot())
	}
	return all
}
