package workload

import (
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/baton/baton/services/openaiclient"
)

// Request is one prompt, and the length that its answer is to have.
type Request struct {
	// At is when the request arrives in an open loop, counted from the start of the run. For a turn, it is when its conversation starts.
	At            time.Duration
	Input, Output int
	// Parts make up the prompt. Two prompts share a prefix for as long as their parts are equal.
	Parts []Part
	// Messages are the prompt's real text, if the trace has any. Input is then an estimate.
	Messages []openaiclient.Message

	// Conversation is above 0 if the request is a turn. The turns of one conversation, its sub-agents' included, are listed together.
	Conversation int
	// After says which turns must have ended before this one is sent, by how many places before it they are listed.
	// Think is the pause that then follows. A turn that waits for no other is sent when its conversation starts.
	After []int
	Think time.Duration
	// CacheKey is the prompt_cache_key of the agent that sends the turn.
	CacheKey string
}

// continues reports whether r is a turn of the same conversation as the request before it.
func (r Request) continues(before Request) bool {
	return r.Conversation > 0 && r.Conversation == before.Conversation
}

// Part is a run of a prompt's tokens. Its ID seeds the tokens, so of two parts with one ID, the shorter is a prefix of the longer.
type Part struct {
	ID     uint64
	Tokens int
}

// saltTokens is how many of a prompt's first tokens depend on the salt. A prefix cache matches from the first token on,
// so a new salt makes a run miss everything that earlier runs cached, while its own prompts still share their prefixes.
const saltTokens = 8

// words are one token each in common vocabularies.
var words = strings.Fields(`the of and to in is was for on that with as by at from it his an are were which be this has
	also or had first one their its new after who they two her she been other when there all time into more only over most
	may would can some up out year city world state part name home life work day water house light road river stone`)

// Tokens returns the prompt as token ids that stand for plain text in a vocabulary of the given size. A size of 0 means unknown.
func (r Request) Tokens(vocabulary int, salt uint64) []int32 {
	// Ids in this range are ordinary words in real models. A smaller vocabulary has a token for each byte, so it gets printable ASCII.
	first, end := 1000, 10_000
	if vocabulary > 0 && vocabulary < end {
		first = min(' ', vocabulary-1)
		end = min('~'+1, vocabulary)
	}
	tokens := r.draw(end-first, salt)
	for i := range tokens {
		tokens[i] += int32(first)
	}
	return tokens
}

// Chat returns the prompt as messages. Real text is kept, after a few salted words unless the salt is 0.
// A prompt without text gets one made-up word for each token.
func (r Request) Chat(salt uint64) []openaiclient.Message {
	switch {
	case r.Messages == nil:
		return []openaiclient.Message{{Role: "user", Content: joinWords(r.draw(len(words), salt))}}
	case salt == 0:
		return r.Messages
	}
	opening := Request{Input: saltTokens, Parts: []Part{{r.Parts[0].ID, saltTokens}}}
	messages := slices.Clone(r.Messages)
	messages[0].Content = joinWords(opening.draw(len(words), salt)) + "\n" + messages[0].Content
	return messages
}

// draw returns a pseudo-random number below bound for each token of the prompt.
func (r Request) draw(bound int, salt uint64) []int32 {
	fill := func(tokens []int32, random *rand.PCG) {
		for i := range tokens {
			// Multiplying and shifting scales 32 random bits to the bound without a division.
			tokens[i] = int32(random.Uint64() >> 32 * uint64(bound) >> 32)
		}
	}
	tokens := make([]int32, 0, r.Input)
	for _, part := range r.Parts {
		start := len(tokens)
		tokens = tokens[:start+part.Tokens]
		fill(tokens[start:], rand.NewPCG(part.ID, 0))
	}
	fill(tokens[:min(saltTokens, r.Parts[0].Tokens)], rand.NewPCG(r.Parts[0].ID, salt))
	return tokens
}

func joinWords(indexes []int32) string {
	var text strings.Builder
	for _, i := range indexes {
		text.WriteByte(' ')
		text.WriteString(words[i])
	}
	return text.String()[1:]
}

// Rate returns the mean rate at which requests arrive, or 0 if they all arrive at once.
func Rate(requests []Request) float64 {
	if len(requests) == 0 || requests[len(requests)-1].At == 0 {
		return 0
	}
	return float64(lastStart(requests)) / requests[len(requests)-1].At.Seconds()
}

// lastStart returns the index of the last conversation's first turn, or of the last request if that is not a turn.
func lastStart(requests []Request) int {
	i := len(requests) - 1
	for i > 0 && requests[i].continues(requests[i-1]) {
		i--
	}
	return i
}

// SharesPrefixes reports whether any two prompts share a prefix.
func SharesPrefixes(requests []Request) bool {
	seen := map[uint64]bool{}
	for _, r := range requests {
		if seen[r.Parts[0].ID] {
			return true
		}
		seen[r.Parts[0].ID] = true
	}
	return false
}
