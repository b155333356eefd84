package testkit

import (
	"math/rand/v2"

	"github.com/baton/baton/services/output/grammar"
)

// closers are bytes that bring a text nearer to its end.
const closers = `"]}>`

// RandomText generates a random text that a grammar allows, as the worst possible model would. It prefers the bytes
// in favoured, and stops at limit bytes. It reports whether the text is complete, and panics if the grammar has a dead end.
func RandomText(g *grammar.Grammar, random *rand.Rand, favoured string, limit int) (text string, complete bool) {
	m := g.Matcher()
	preferred := favoured + closers
	for len(text) < limit && !m.Finished() && (!m.Complete() || random.IntN(8) > 0) {
		candidates := []byte{preferred[random.IntN(len(preferred))]}
		for _, b := range random.Perm(256) {
			candidates = append(candidates, byte(b))
		}
		// One time in four, the preferred byte is skipped.
		candidates = candidates[random.IntN(4)/3:]
		for len(candidates) > 0 && !m.Allows(candidates[:1]) {
			candidates = candidates[1:]
		}
		if m.Err() != nil {
			return text, false
		}
		if len(candidates) == 0 {
			panic("a dead end after " + text)
		}
		if err := m.Accept(candidates[:1]); err != nil {
			return text, false
		}
		text += string(candidates[:1])
	}
	return text, m.Complete()
}
