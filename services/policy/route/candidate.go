package route

import (
	"hash/fnv"
	"math/rand/v2"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/cost"
)

// Candidate is a worker as one gateway sees it.
type Candidate struct {
	*batonv1.Worker
	Work *batonv1.Work
	// Age is how old Work is.
	Age   float64
	Cache *kvtransfer.Index
	// Requests is what this gateway has in flight there. Unseen are those that Work does not show yet.
	Requests int
	Unseen   []Claim
}

// Claim is what one request asks of one worker.
type Claim struct {
	*batonv1.Pending
	KVTokens int
}

// A report counts every gateway's work but is late; the gateway's own count is prompt but partial.
func (c *Candidate) requests() int {
	return max(c.Requests, int(c.GetLoad().GetWaiting()+c.GetLoad().GetRunning())+len(c.Unseen))
}

// Holds reports whether its context has room for so many tokens.
func (c *Candidate) Holds(tokens int) bool { return tokens <= int(c.GetCapacity().GetContextTokens()) }

func (c *Candidate) batch() int { return int(c.GetCapacity().GetBatchTokens()) }

// backlog is a worker's prefill as a new prompt finds it.
type backlog struct {
	ahead, behind float64
	overtaken     int
}

func (c *Candidate) backlog(due float64) (b backlog) {
	count := func(p *batonv1.Pending, age float64) {
		switch seconds := float64(p.GetSeconds()); {
		case seconds == 0:
		case float64(p.GetDue())-age <= due:
			b.ahead += seconds
		default:
			b.behind += seconds
			b.overtaken++
		}
	}
	for _, p := range c.Work.GetPending() {
		count(p, c.Age)
	}
	b.ahead = max(0, b.ahead-c.Age)
	for _, claim := range c.Unseen {
		// It came first, so it is ahead where the deadlines are equal.
		count(claim.Pending, hop)
	}
	if b.ahead == 0 {
		// The chunk under way is not cut short.
		b.ahead = min(b.behind, cost.PrefillTime(c.GetCosts(), 0, c.batch(), c.batch())) / 2
	}
	return b
}

// promised returns how much of a chain the worker is going to compute for other requests.
func (c *Candidate) promised(chain kvtransfer.Chain) (tokens int) {
	for _, p := range c.Work.GetPending() {
		tokens = max(tokens, chain.Marked(p.GetMarks()))
	}
	for _, claim := range c.Unseen {
		tokens = max(tokens, chain.Marked(claim.GetMarks()))
	}
	return tokens
}

// Marks returns hints of a few blocks, spread evenly over a chain from a position on.
func Marks(chain kvtransfer.Chain, from int) (marks []uint64) {
	const count = 8
	end, last := len(chain.Tokens()), from
	for i := 1; i <= count; i++ {
		position := end
		if i < count {
			position = chain.Boundary(from + (end-from)*i/count)
		}
		if position > last {
			marks, last = append(marks, chain.Block(position-1, position).Hint()), position
		}
	}
	return marks
}

// luck is a number from 0 to 1 that depends only on the seed and the worker's name.
func (c *Candidate) luck(seed uint64) float64 {
	name := fnv.New64a()
	_, _ = name.Write([]byte(c.GetId()))
	return float64(rand.NewPCG(seed, name.Sum64()).Uint64()>>11) / (1 << 53)
}
