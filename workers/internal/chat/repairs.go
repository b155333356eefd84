package chat

import (
	"crypto/sha256"
	"encoding/hex"
	"regexp"
	"slices"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/jsontree"
)

// history is the messages of a chat.
type history = []*batonv1.ChatMessage

// repair rewrites one kind of valid history that some templates refuse, or render only in part. It may modify the messages.
//
// Except for ensureUser, a repair changes a message only because of its neighbours. So a chat's earlier turns stay the same
// as it grows, and stay cached.
type repair struct {
	// probes are such histories, in the letters of probeHistory. A template that renders them all whole does not need the repair.
	probes []string
	apply  func(history) history
}

// repairs are applied in this order, since one can leave work for a later one.
var repairs = []repair{
	{[]string{"ueu", "Eau"}, dropEmpty},
	{[]string{"ult"}, shortenIDs},
	{[]string{"uxt"}, wrapArguments},
	{[]string{"ut", "uat", "uctt", "t"}, strayResultsToUser},
	{[]string{"uasu", "suasu", "sus", "ucts", "uctsau"}, inlineLaterSystems},
	{[]string{"ucu", "uptu", "uc", "ucct"}, answerCalls},
	{[]string{"uptt", "upttau"}, separateCalls},
	{[]string{"uCt", "uCtau"}, separateContent},
	{[]string{"ssu"}, mergeNeighbours("system")},
	{[]string{"su", "suau", "sua"}, inlineSystems},
	{[]string{"s", "a"}, ensureUser},
	{[]string{"ctu", "sctu"}, askForFirstCall},
	{[]string{"au", "sau"}, startWithUser},
	{[]string{"uu", "uuau", "uauu"}, mergeNeighbours("user")},
	{[]string{"uaau", "uactau"}, separateAssistants},
	{[]string{"uctu", "uctuau"}, replyToResults},
	{[]string{"ua"}, endWithUser},
}

// These fill a turn that a template insists on.
const (
	userFiller      = "Go on."
	assistantFiller = "Noted."
	resultFiller    = "(no result)"
)

func userMessage(content string) *batonv1.ChatMessage {
	return &batonv1.ChatMessage{Role: "user", Content: content}
}

// roleAt returns "" for an index outside the history.
func roleAt(h history, i int) string {
	if i < 0 || i >= len(h) {
		return ""
	}
	return h[i].GetRole()
}

// countRole returns how many messages at the start of a history have a role.
func countRole(h history, role string) (count int) {
	for roleAt(h, count) == role {
		count++
	}
	return count
}

func dropEmpty(h history) history {
	h = slices.DeleteFunc(h, func(m *batonv1.ChatMessage) bool {
		return m.GetRole() != "tool" && m.GetContent() == "" && len(m.GetToolCalls()) == 0
	})
	if len(h) == 0 {
		return history{userMessage(userFiller)}
	}
	return h
}

// shortID matches the call ids that Mistral's templates insist on.
var shortID = regexp.MustCompile(`^[a-zA-Z0-9]{9}$`)

func shortenIDs(h history) history {
	shorten := func(id string) string {
		if shortID.MatchString(id) {
			return id
		}
		digest := sha256.Sum256([]byte(id))
		return hex.EncodeToString(digest[:])[:9]
	}
	for _, m := range h {
		if m.GetRole() == "tool" {
			m.ToolCallId = shorten(m.GetToolCallId())
		}
		for _, call := range m.GetToolCalls() {
			call.Id = shorten(call.GetId())
		}
	}
	return h
}

// wrapArguments wraps arguments that are not a JSON object in one. A call that was cut short has such arguments.
func wrapArguments(h history) history {
	for _, m := range h {
		for _, call := range m.GetToolCalls() {
			if text := argumentsJSON(call); text[0] != '{' {
				call.Arguments = `{"arguments": ` + jsontree.Quote(call.GetArguments()) + "}"
			}
		}
	}
	return h
}

// strayResultsToUser turns the results that do not follow a call into a user's messages.
func strayResultsToUser(h history) history {
	unanswered := 0
	for i, m := range h {
		switch {
		case m.GetRole() != "tool":
			unanswered = len(m.GetToolCalls())
		case unanswered > 0:
			unanswered--
		default:
			h[i] = userMessage(resultsAsText(h[i : i+1]))
		}
	}
	return h
}

// inlineLaterSystems is inlineSystems for the system messages that do not open the history.
func inlineLaterSystems(h history) history {
	opening := countRole(h, "system")
	return slices.Concat(h[:opening], inlineSystems(h[opening:]))
}

// inlineSystems makes each system message the start of the user's turn that follows it, or else a user's turn of its own.
func inlineSystems(h history) (fitted history) {
	for len(h) > 0 {
		systems := countRole(h, "system")
		if systems == 0 {
			fitted = append(fitted, h[0])
			h = h[1:]
			continue
		}
		turn := h[:systems]
		if roleAt(h, systems) == "user" {
			turn = h[:systems+1]
		}
		joined := join(turn)
		joined.Role = "user"
		fitted = append(fitted, joined)
		h = h[len(turn):]
	}
	return fitted
}

// join returns the last of the messages, with the content of all of them.
func join(messages history) *batonv1.ChatMessage {
	contents := make([]string, len(messages))
	for i, m := range messages {
		contents[i] = m.GetContent()
	}
	last := messages[len(messages)-1]
	last.Content = joinNonEmpty("\n\n", contents...)
	return last
}

// mergeNeighbours returns a repair that joins consecutive messages of a role.
func mergeNeighbours(role string) func(history) history {
	return func(h history) (fitted history) {
		for len(h) > 0 {
			count := max(1, countRole(h, role))
			fitted = append(fitted, join(h[:count]))
			h = h[count:]
		}
		return fitted
	}
}

// mapTurns replaces each message that has calls, together with the results that follow it.
func mapTurns(h history, replace func(caller *batonv1.ChatMessage, results history) history) (fitted history) {
	for len(h) > 0 {
		m := h[0]
		h = h[1:]
		if len(m.GetToolCalls()) == 0 {
			fitted = append(fitted, m)
			continue
		}
		results := countRole(h, "tool")
		fitted = append(fitted, replace(m, h[:results])...)
		h = h[results:]
	}
	return fitted
}

// pairResults returns each call's result, which is nil if it has none, and the results that are left over.
// A result with an unknown id goes to the first call that has no other.
func pairResults(calls []*batonv1.ToolCall, results history) (paired, left history) {
	paired = make(history, len(calls))
	indexOf := map[string]int{}
	for i, call := range slices.Backward(calls) {
		indexOf[call.GetId()] = i
	}
	for _, result := range results {
		if i, known := indexOf[result.GetToolCallId()]; known && paired[i] == nil {
			paired[i] = result
		} else {
			left = append(left, result)
		}
	}
	for i := range paired {
		if paired[i] == nil && len(left) > 0 {
			paired[i] = left[0]
			left = left[1:]
		}
	}
	return paired, left
}

// answerCalls gives a result to each call that has none.
func answerCalls(h history) history {
	return mapTurns(h, func(caller *batonv1.ChatMessage, results history) history {
		paired, left := pairResults(caller.GetToolCalls(), results)
		for i, call := range caller.GetToolCalls() {
			if paired[i] == nil {
				paired[i] = &batonv1.ChatMessage{Role: "tool", Name: call.GetName(), ToolCallId: call.GetId(), Content: resultFiller}
			}
		}
		return slices.Concat(history{caller}, paired, left)
	})
}

// separateCalls gives each of a message's calls a message of its own, followed by its result.
func separateCalls(h history) history {
	return mapTurns(h, func(caller *batonv1.ChatMessage, results history) (fitted history) {
		calls := caller.GetToolCalls()
		paired, left := pairResults(calls, results)
		for i := range calls {
			caller.ToolCalls = calls[i : i+1]
			fitted = append(fitted, caller)
			if paired[i] != nil {
				fitted = append(fitted, paired[i])
			}
			caller = &batonv1.ChatMessage{Role: "assistant"}
		}
		return append(fitted, left...)
	})
}

// separateContent moves the content of a message that has calls to a message of its own.
func separateContent(h history) history {
	return mapTurns(h, func(caller *batonv1.ChatMessage, results history) (fitted history) {
		if caller.GetContent() != "" {
			fitted = history{{Role: "assistant", Content: caller.GetContent()}}
			caller.Content = ""
		}
		return slices.Concat(fitted, history{caller}, results)
	})
}

func startWithUser(h history) history {
	first := countRole(h, "system")
	if roleAt(h, first) == "user" {
		return h
	}
	return slices.Insert(h, first, userMessage(userFiller))
}

// ensureUser is startWithUser for a history in which the user never speaks.
func ensureUser(h history) history {
	if slices.ContainsFunc(h, func(m *batonv1.ChatMessage) bool { return m.GetRole() == "user" }) {
		return h
	}
	return startWithUser(h)
}

// askForFirstCall is startWithUser for a history that starts with a call.
func askForFirstCall(h history) history {
	if first := countRole(h, "system"); first == len(h) || len(h[first].GetToolCalls()) == 0 {
		return h
	}
	return startWithUser(h)
}

// fillBetween puts a message with a role and a content between each two neighbours of the given roles.
func fillBetween(h history, before, after, role, content string) (fitted history) {
	for i, m := range h {
		if roleAt(h, i-1) == before && m.GetRole() == after {
			fitted = append(fitted, &batonv1.ChatMessage{Role: role, Content: content})
		}
		fitted = append(fitted, m)
	}
	return fitted
}

func separateAssistants(h history) history {
	return fillBetween(h, "assistant", "assistant", "user", userFiller)
}

func replyToResults(h history) history {
	return fillBetween(h, "tool", "user", "assistant", assistantFiller)
}

func endWithUser(h history) history {
	if roleAt(h, len(h)-1) == "assistant" {
		return append(h, userMessage(userFiller))
	}
	return h
}
