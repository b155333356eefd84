package workload

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"time"
)

const maxAgentDepth = 8

// agent is a conversation's main agent or one of its sub-agents, as kv-cache-tester's files record it.
type agent struct {
	toolTokens, systemTokens int
	entries                  []entry
}

// entry is an element of an agent's requests: one of its turns, or a sub-agent that it starts.
type entry struct {
	// at is when the turn was sent or the sub-agent was started, and answering how long the turn's answer took.
	at, answering time.Duration
	// think is nil if the file gives no think time.
	think         *time.Duration
	input, output int
	hashIDs       []int64
	subAgent      *agent
	// detached is set for a sub-agent that was launched to run in the background.
	detached bool
}

func parseAgent(o object, depth int) (*agent, error) {
	if depth > maxAgentDepth {
		return nil, fmt.Errorf("sub-agents are nested more than %d deep", maxAgentDepth)
	}
	var rows []json.RawMessage
	if list := o.get("requests"); list != nil && json.Unmarshal(list, &rows) != nil {
		return nil, fmt.Errorf("requests is %s, and not a list", excerpt(list))
	}
	toolTokens, toolErr := o.tokens("tool_tokens")
	systemTokens, systemErr := o.tokens("system_tokens")
	if err := cmp.Or(toolErr, systemErr); err != nil {
		return nil, err
	}
	a := &agent{toolTokens: toolTokens, systemTokens: systemTokens}
	for i, row := range rows {
		e, err := parseEntry(row, depth)
		if err != nil {
			return nil, fmt.Errorf("requests[%d]: %w", i, err)
		}
		a.entries = append(a.entries, e)
	}
	return a, nil
}

func parseEntry(row json.RawMessage, depth int) (e entry, _ error) {
	o, err := parseObject(row)
	if err != nil {
		return e, err
	}
	if o.get("t") == nil {
		return e, errors.New("it has no t, its time in seconds")
	}
	e.at, err = o.seconds("t")
	if err != nil {
		return e, err
	}
	if o.get("requests") != nil || o.word("type") == "subagent" {
		e.detached = o.word("status") == "asynclaunched"
		e.subAgent, err = parseAgent(o, depth+1)
		return e, err
	}
	if o.get("in") == nil || o.get("out") == nil {
		return e, errors.New("it needs in and out, its numbers of tokens")
	}
	input, inputErr := o.tokens("in")
	output, outputErr := o.tokens("out")
	answering, answeringErr := o.seconds("api_time")
	think, thinkErr := o.seconds("think_time")
	hashIDs, hashErr := o.hashIDs()
	e = entry{at: e.at, answering: answering, input: input, output: output, hashIDs: hashIDs}
	if o.get("thinktime") != nil {
		e.think = &think
	}
	return e, cmp.Or(inputErr, outputErr, answeringErr, thinkErr, hashErr)
}

// origin returns the time from which the entries of a sub-agent count, given when it was started. In kv-cache-tester's own files they
// count from that start. In others they count from the conversation's, which shows in that the first is not before the sub-agent's.
func (a *agent) origin(started time.Duration) time.Duration {
	if len(a.entries) > 0 && a.entries[0].at >= started {
		return 0
	}
	return started
}
