package chat

import (
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// maxBreakpoints bounds the work for one chat, since each breakpoint costs another rendering.
const maxBreakpoints = 4

// hasBreakpoints reports whether a message or a tool has a cache_control.
func hasBreakpoints(chat *batonv1.ChatRequest) bool {
	return slices.ContainsFunc(chat.GetMessages(), func(m *batonv1.ChatMessage) bool { return m.GetCacheControl() != nil }) ||
		slices.ContainsFunc(chat.GetTools(), func(t *batonv1.Tool) bool { return t.GetCacheControl() != nil })
}

// inserted is a text that no template writes, and with which hardly any message begins or ends.
const inserted = "\u2042"

// tokenizeFunc renders and tokenizes a chat, which it may modify.
type tokenizeFunc func(*batonv1.ChatRequest) (*batonv1.TokenizedPrompt, error)

// locateBreakpoints returns, for the last cache_control of each ttl in a chat, how many of the chat's tokens precede it.
// With all set, it does so for earlier ones of the same ttl too, since each is the place of a checkpoint.
//
// A template may put a message anywhere in the prompt. So for each breakpoint this inserts a character right after it,
// tokenizes the chat again, and takes the position at which the new tokens diverge from the original ones.
func locateBreakpoints(chat *batonv1.ChatRequest, tokens []int32, all bool, tokenize tokenizeFunc) (breakpoints []*batonv1.CacheMark) {
	// locate adds the breakpoint that lies at a byte offset in the content of a message.
	locate := func(control *batonv1.CacheControl, message, offset int) {
		sameTTL := func(other *batonv1.CacheMark) bool { return other.GetControl().GetTtl() == control.GetTtl() }
		if control == nil || len(breakpoints) == maxBreakpoints || !all && slices.ContainsFunc(breakpoints, sameTTL) {
			return
		}
		edited := proto.CloneOf(chat)
		content := edited.GetMessages()[message].GetContent()
		edited.Messages[message].Content = content[:offset] + inserted + content[offset:]
		breakpoint := &batonv1.CacheMark{Control: control}
		// If the template refuses the edited chat, the breakpoint stays at position 0 and retains nothing.
		if prompt, err := tokenize(edited); err == nil {
			breakpoint.Tokens = int32(kvtransfer.CommonPrefixLen(tokens, prompt.GetTokenIds()))
		}
		breakpoints = append(breakpoints, breakpoint)
	}
	for i, message := range slices.Backward(chat.GetMessages()) {
		locate(message.GetCacheControl(), i, len(message.GetContent()))
	}
	// Templates put the tools before the first user message, so a tool's breakpoint is the start of that message.
	firstUser := slices.IndexFunc(chat.GetMessages(), func(m *batonv1.ChatMessage) bool { return m.GetRole() == "user" })
	if firstUser >= 0 {
		for _, tool := range slices.Backward(chat.GetTools()) {
			locate(tool.GetCacheControl(), firstUser, 0)
		}
	}
	return breakpoints
}

// preamble returns a chat with the system prompt, the tools and the settings of another, and one short message of a user.
func preamble(chat *batonv1.ChatRequest) *batonv1.ChatRequest {
	messages := chat.GetMessages()
	// The history is taken out for the copy, since it may be long.
	chat.Messages = nil
	short := proto.CloneOf(chat)
	chat.Messages = messages
	for _, message := range messages {
		if role := message.GetRole(); role != "system" && role != "developer" {
			break
		}
		short.Messages = append(short.Messages, proto.CloneOf(message))
	}
	short.Messages = append(short.Messages, &batonv1.ChatMessage{Role: "user", Content: inserted})
	short.ContinueFinalMessage = false
	return short
}

// locateCheckpoints returns where a chat's system prompt and tools end, and where its last message does. What precedes the first is the
// same in the chat's preamble, and so is what follows the second: the end of a message, and the generation prompt. A template often
// renders that part differently in the next turn.
func locateCheckpoints(preamble *batonv1.ChatRequest, tokens []int32, tokenize tokenizeFunc) []int32 {
	prompt, err := tokenize(preamble)
	if err != nil {
		// Without these positions, a worker takes a checkpoint at the prompt's end.
		return nil
	}
	others := prompt.GetTokenIds()
	suffix := 0
	for suffix < min(len(tokens), len(others)) && tokens[len(tokens)-1-suffix] == others[len(others)-1-suffix] {
		suffix++
	}
	return []int32{int32(kvtransfer.CommonPrefixLen(tokens, others)), int32(len(tokens) - suffix)}
}
