package relay

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/baton/baton/services/policy"
)

// parseTier also knows the names that OpenAI's and Anthropic's clients send. The class is empty for a tier that makes no choice.
func parseTier(tier string) (class policy.Class, known bool) {
	switch strings.ToLower(tier) {
	case "", "auto", "default", "standard_only":
		return "", true
	case "realtime", "priority", "fast":
		return policy.Realtime, true
	case "interactive", "scale":
		return policy.Interactive, true
	case "batch", "flex":
		return policy.Batch, true
	default:
		return "", false
	}
}

// chooseClass returns the class that a request's service_tier asks for, as far as its key allows. A key's class, if it has one, is both
// the default and the most urgent class of that key's requests.
func chooseClass(tier string, keyClass, gatewayDefault policy.Class) (class policy.Class, warnings []string) {
	asked, known := parseTier(tier)
	class = cmp.Or(asked, keyClass, gatewayDefault, policy.Interactive)
	moreUrgentThanKey := class.Proto() < keyClass.Proto()
	switch {
	case !known:
		return class, []string{fmt.Sprintf("service_tier %.40q is not realtime, interactive or batch, so the class is %s", tier, class)}
	case moreUrgentThanKey:
		return keyClass, []string{fmt.Sprintf("the key allows no class above %s", keyClass)}
	default:
		return class, nil
	}
}
