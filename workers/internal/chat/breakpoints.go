package chat

import (
	"slices"

	"google.golang.org/protobuf/proto"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// maxBreakpoints bounds the work for one chat, since each breakpoint costs another rendering.
const maxBreakpoints = 4

// hasBreakpoints reports whether a message or a tool has a cache_control.
func hasBreakpoints(chat *batonv1.ChatRequest) bool {
	return slices.ContainsFunc(chat.GetMessages(), func(m *batonv1.ChatMessage) bool { return m.GetCacheControl() != nil }) ||
		slices.ContainsFunc(chat.GetTools(), func(t *batonv1.Tool) bool { return t.GetCacheControl() != nil })
}

// locateBreakpoints returns, for the last cache_control of each ttl in a chat, how many of the chat's tokens precede it.
//
// A template may put a message anywhere in the prompt. So for each breakpoint this inserts a character right after it,
// tokenizes the chat again, and takes the position at which the new tokens diverge from the original ones.
func locateBreakpoints(
	chat *batonv1.ChatRequest, tokens []int32, tokenize func(*batonv1.ChatRequest) (*batonv1.TokenizedPrompt, error),
) (breakpoints []*batonv1.CacheMark) {
	const inserted = "\u2042"
	// locate adds the breakpoint that lies at a byte offset in the content of a message.
	locate := func(control *batonv1.CacheControl, message, offset int) {
		sameTTL := func(other *batonv1.CacheMark) bool { return other.GetControl().GetTtl() == control.GetTtl() }
		if control == nil || len(breakpoints) == maxBreakpoints || slices.ContainsFunc(breakpoints, sameTTL) {
			return
		}
		edited := proto.CloneOf(chat)
		content := edited.GetMessages()[message].GetContent()
		edited.Messages[message].Content = content[:offset] + inserted + content[offset:]
		breakpoint := &batonv1.CacheMark{Control: control}
		// If the template refuses the edited chat, the breakpoint stays at position 0 and retains nothing.
		if prompt, err := tokenize(edited); err == nil {
			breakpoint.Tokens = int32(commonPrefixLen(tokens, prompt.GetTokenIds()))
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

func commonPrefixLen(a, b []int32) int {
	length := 0
	for length < min(len(a), len(b)) && a[length] == b[length] {
		length++
	}
	return length
}
