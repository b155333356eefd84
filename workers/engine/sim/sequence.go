package sim

// prefixHash is a rolling hash of a sequence's tokens. The next token's logits depend on nothing else.
type prefixHash uint64

// extend returns the hash of the prefix with one more token.
func (h prefixHash) extend(token int32) prefixHash {
	h = (h + prefixHash(token) + 1) * 0x9e3779b97f4a7c15
	return h ^ h>>29
}

// hashInterval is the number of tokens between saved hashes. Saving one for every token would triple a sequence's memory.
const hashInterval = 64

// sequence is what a slot holds in place of KV.
type sequence struct {
	tokens []int32
	// savedHashes[i] is the hash of the first (i+1)*hashInterval tokens.
	savedHashes []prefixHash
	// hash is the hash of all tokens.
	hash prefixHash
}

func (s *sequence) add(token int32) {
	s.tokens = append(s.tokens, token)
	s.hash = s.hash.extend(token)
	if len(s.tokens)%hashInterval == 0 {
		s.savedHashes = append(s.savedHashes, s.hash)
	}
}

// hashAt returns the hash of the first length tokens.
func (s *sequence) hashAt(length int) (h prefixHash) {
	intervals := length / hashInterval
	if intervals > 0 {
		h = s.savedHashes[intervals-1]
	}
	for _, token := range s.tokens[intervals*hashInterval : length] {
		h = h.extend(token)
	}
	return h
}

func (s *sequence) truncate(length int) {
	s.hash = s.hashAt(length)
	s.tokens = s.tokens[:length]
	s.savedHashes = s.savedHashes[:length/hashInterval]
}
