package workload

import (
	"cmp"
	"errors"
	"fmt"
	"time"
)

const (
	defaultBlockTokens = 64
	// timeRounding is how far off a recorded time may be, because many files have whole seconds.
	timeRounding = time.Second
)

// hashScope says how far equal hash ids stand for equal tokens.
type hashScope string

// These are the values of hash_id_scope, as normalizeName returns them.
const (
	withinAgent        hashScope = "percontext"
	withinConversation hashScope = "local"
	acrossFiles        hashScope = "global"
)

// addAgentConversation adds the turns of a recorded conversation and of its sub-agents to t.
func addAgentConversation(t *trace, o object) error {
	if len(t.requests) > 0 && !t.hasConversations() {
		return errors.New("a conversation with requests follows rows of another kind")
	}
	blockTokens, err := o.tokens("block_size")
	if err != nil {
		return err
	}
	if stated := t.stated.blockTokens; stated > 0 && blockTokens > 0 && stated != blockTokens {
		return fmt.Errorf("block_size is %d, but --trace-block-size is %d; leave the flag out", blockTokens, stated)
	}
	scope := cmp.Or(hashScope(o.word("hashidscope")), withinAgent)
	if scope != withinAgent && scope != withinConversation && scope != acrossFiles {
		return fmt.Errorf("hash_id_scope is %s, and not local, global or per_context", excerpt(o.get("hashidscope")))
	}
	mainAgent, err := parseAgent(o, 0)
	if err != nil {
		return err
	}
	c := conversation{trace: t, number: 1, scope: scope, blockTokens: cmp.Or(blockTokens, t.stated.blockTokens, defaultBlockTokens)}
	if len(t.requests) > 0 {
		c.number += t.requests[len(t.requests)-1].Conversation
	}
	c.prompts = newPrefixTree(uint64(c.number), c.blockTokens)
	if scope == acrossFiles {
		t.globalPrompts = cmp.Or(t.globalPrompts, newPrefixTree(0, c.blockTokens))
		c.prompts = t.globalPrompts
	}
	if c.prompts.blockTokens != c.blockTokens {
		return fmt.Errorf("block_size is %d, but the global hash ids before it stand for %d tokens each", c.blockTokens, c.prompts.blockTokens)
	}
	c.addAgent(mainAgent, 0, nil)
	return c.prompts.checkSize()
}

// conversation is a recorded conversation while it is being turned into a trace's requests.
type conversation struct {
	trace *trace
	// number counts the trace's conversations from 1, and agents counts this conversation's agents so far.
	number, agents int
	scope          hashScope
	blockTokens    int
	prompts        *prefixTree
}

// recordedTurn is a turn that later ones may wait for. Its times count from the start of its conversation.
type recordedTurn struct {
	// index is the turn's place among the trace's requests.
	index          int
	sent, answered time.Duration
}

// addAgent adds an agent's turns, whose times count from origin. Its first turn waits for the turn that started it, if there is one.
// It returns the agent's last turn, or nil if the agent has none.
func (c *conversation) addAgent(a *agent, origin time.Duration, starter *recordedTurn) (last *recordedTurn) {
	cacheKey := fmt.Sprintf("conversation-%d-agent-%d", c.number, c.agents)
	prompts := c.prompts
	if c.scope == withinAgent {
		prompts = newPrefixTree(mix(uint64(c.number), uint64(c.agents)), c.blockTokens)
	}
	c.agents++
	// running has the last turn of each sub-agent that no turn has waited for yet.
	var running []recordedTurn
	for _, e := range a.entries {
		previous := cmp.Or(last, starter)
		sent := origin + e.at
		if e.subAgent != nil {
			end := c.addAgent(e.subAgent, e.subAgent.origin(sent), previous)
			if end != nil && !e.detached {
				running = append(running, *end)
			}
			continue
		}
		if e.input == 0 || e.output == 0 {
			c.trace.emptyRows++
			continue
		}
		if last == nil && c.scope != acrossFiles {
			prompts.shareOpening(e.hashIDs, a.toolTokens, a.systemTokens)
		}
		// A sub-agent that was still at work when this turn was recorded is left for a later turn to wait for.
		var awaited []recordedTurn
		awaited, running = splitAnsweredBy(running, sent+timeRounding)
		// A recorded think time counts from the agent's own last answer, so it would include the work of its sub-agents.
		useThinkTime := e.think != nil && last != nil && len(awaited) == 0
		if previous != nil {
			awaited = append(awaited, *previous)
		}
		r := c.turnAfter(awaited, sent)
		if useThinkTime {
			// After a turn without api_time, the files count the think time from an earlier answer, which makes it too long.
			r.Think = min(*e.think, max(0, sent-last.sent))
		}
		r.Input = e.input
		r.Output = e.output
		r.Parts = prompts.add(e.hashIDs, e.input)
		r.CacheKey = cacheKey
		last = &recordedTurn{index: len(c.trace.requests), sent: sent, answered: sent + e.answering}
		c.trace.add(r)
	}
	return last
}

// turnAfter begins the trace's next request. It waits for the given turns, and then for as long as it did in the recording.
func (c *conversation) turnAfter(awaited []recordedTurn, sent time.Duration) Request {
	r := Request{Conversation: c.number}
	var lastAnswer time.Duration
	for _, turn := range awaited {
		r.After = append(r.After, len(c.trace.requests)-turn.index)
		lastAnswer = max(lastAnswer, turn.answered)
	}
	if len(awaited) > 0 {
		r.Think = max(0, sent-lastAnswer)
	}
	return r
}

func splitAnsweredBy(turns []recordedTurn, at time.Duration) (answered, unanswered []recordedTurn) {
	for _, turn := range turns {
		if turn.answered <= at {
			answered = append(answered, turn)
		} else {
			unanswered = append(unanswered, turn)
		}
	}
	return answered, unanswered
}
