package chat

import (
	"slices"

	"google.golang.org/protobuf/proto"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// maxMarks bounds the extra renderings of one chat.
const maxMarks = 4

// marks finds the tokens up to a chat's last cache_control of each ttl. A template may put a
// message anywhere, so it changes the text just after the mark and sees where the tokens part.
func (s *Service) marks(chat *batonv1.ChatRequest, tokens []int32) (marks []*batonv1.CacheMark) {
	const change = "\u2042"
	add := func(control *batonv1.CacheControl, edit func([]*batonv1.ChatMessage)) {
		sameTTL := func(m *batonv1.CacheMark) bool { return m.GetControl().GetTtl() == control.GetTtl() }
		if control == nil || len(marks) == maxMarks || slices.ContainsFunc(marks, sameTTL) {
			return
		}
		edited := proto.CloneOf(chat)
		edit(edited.GetMessages())
		mark := &batonv1.CacheMark{Control: control}
		// If the template refuses the change, the mark keeps nothing.
		if parts, _, err := s.chat.prompt(edited); err == nil {
			for i, token := range s.vocabulary.Tokenize(parts...) {
				if i == len(tokens) || token != tokens[i] {
					break
				}
				mark.Tokens++
			}
		}
		marks = append(marks, mark)
	}
	for i, message := range slices.Backward(chat.GetMessages()) {
		add(message.GetCacheControl(), func(messages []*batonv1.ChatMessage) { messages[i].Content += change })
	}
	// Tools stand before what the user says first.
	if first := slices.IndexFunc(chat.GetMessages(), func(m *batonv1.ChatMessage) bool { return m.GetRole() == "user" }); first >= 0 {
		for _, tool := range slices.Backward(chat.GetTools()) {
			add(tool.GetCacheControl(), func(messages []*batonv1.ChatMessage) { messages[first].Content = change + messages[first].GetContent() })
		}
	}
	return marks
}

func hasMarks(chat *batonv1.ChatRequest) bool {
	return slices.ContainsFunc(chat.GetMessages(), func(m *batonv1.ChatMessage) bool { return m.GetCacheControl() != nil }) ||
		slices.ContainsFunc(chat.GetTools(), func(t *batonv1.Tool) bool { return t.GetCacheControl() != nil })
}
