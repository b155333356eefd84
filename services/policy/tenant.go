package policy

import batonv1 "github.com/baton/baton/proto/baton/v1"

// Weight returns the size of a tenant's share. A request without a tenant, as from a gateway without keys, has the weight 1.
func Weight(t *batonv1.Tenant) float64 {
	if weight := float64(t.GetWeight()); weight > 0 {
		return weight
	}
	return 1
}
