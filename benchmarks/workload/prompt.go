package workload

import (
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/baton/baton/services/openaiclient"
)

// saltTokens is how many of a prompt's first tokens depend on the salt. No cache helps a prompt that begins anew.
const saltTokens = 8

// words are one token each in common vocabularies.
var words = strings.Fields(`the of and to in is was for on that with as by at from it his an are were which be this has
	also or had first one their its new after who they two her she been other when there all time into more only over most
	may would can some up out year city world state part name home life work day water house light road river stone`)

// draw makes up the prompt from the numbers below a bound.
func (r Request) draw(bound int, salt uint64) []int32 {
	tokens := make([]int32, 0, r.Input)
	fill := func(tokens []int32, random *rand.PCG) {
		for i := range tokens {
			tokens[i] = int32(random.Uint64() >> 32 * uint64(bound) >> 32)
		}
	}
	for _, part := range r.Parts {
		start := len(tokens)
		tokens = tokens[:start+part.Tokens]
		fill(tokens[start:], rand.NewPCG(part.ID, 0))
	}
	fill(tokens[:min(saltTokens, r.Parts[0].Tokens)], rand.NewPCG(r.Parts[0].ID, salt))
	return tokens
}

// Tokens returns ids that are plain text in a vocabulary of that size, or of the usual size for 0.
func (r Request) Tokens(vocabulary int, salt uint64) []int32 {
	first, end := 1000, 10_000
	if vocabulary > 0 && vocabulary < end {
		first, end = min(' ', vocabulary-1), min('~'+1, vocabulary)
	}
	tokens := r.draw(end-first, salt)
	for i := range tokens {
		tokens[i] += int32(first)
	}
	return tokens
}

func spell(numbers []int32) string {
	var text strings.Builder
	for _, n := range numbers {
		text.WriteByte(' ')
		text.WriteString(words[n])
	}
	return text.String()[1:]
}

// Chat returns the real text, behind a few words if there is a salt, or else a made-up word for each token.
func (r Request) Chat(salt uint64) []openaiclient.Message {
	switch {
	case r.Messages == nil:
		return []openaiclient.Message{{Role: "user", Content: spell(r.draw(len(words), salt))}}
	case salt == 0:
		return r.Messages
	}
	opening, messages := Request{Input: saltTokens, Parts: []Part{{r.Parts[0].ID, saltTokens}}}, slices.Clone(r.Messages)
	messages[0].Content = spell(opening.draw(len(words), salt)) + "\n" + messages[0].Content
	return messages
}
