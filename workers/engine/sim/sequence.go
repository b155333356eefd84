package sim

// history is a hash of a sequence's tokens, and all that the next token depends on.
type history uint64

func (h history) then(token int32) history {
	h = (h + history(token) + 1) * 0x9e3779b97f4a7c15
	return h ^ h>>29
}

const markTokens = 64

// sequence is what a slot holds in place of KV.
type sequence struct {
	tokens []int32
	// marks has the history after every markTokens tokens: one for each token would triple the memory.
	marks []history
	last  history
}

func (s *sequence) add(token int32) {
	s.tokens, s.last = append(s.tokens, token), s.last.then(token)
	if len(s.tokens)%markTokens == 0 {
		s.marks = append(s.marks, s.last)
	}
}

// at returns the history of the first length tokens.
func (s *sequence) at(length int) (h history) {
	marks := length / markTokens
	if marks > 0 {
		h = s.marks[marks-1]
	}
	for _, token := range s.tokens[marks*markTokens : length] {
		h = h.then(token)
	}
	return h
}

func (s *sequence) truncate(length int) {
	s.tokens, s.marks, s.last = s.tokens[:length], s.marks[:length/markTokens], s.at(length)
}
