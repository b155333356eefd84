package testkit

import (
	"math/rand/v2"

	"github.com/baton/baton/services/output/grammar"
)

// closers hurry a text to its end.
const closers = `"]}>`

// Scribble writes a random text of a grammar, as the worst of models would. It reports whether
// the text is whole, and panics at a dead end.
func Scribble(g *grammar.Grammar, random *rand.Rand, favourite string, limit int) (text string, whole bool) {
	m := g.Matcher()
	for len(text) < limit && !m.Finished() && (!m.Complete() || random.IntN(8) > 0) {
		wishes := favourite + closers
		candidates := []byte{wishes[random.IntN(len(wishes))]}
		for _, b := range random.Perm(256) {
			candidates = append(candidates, byte(b))
		}
		candidates = candidates[random.IntN(4)/3:]
		for len(candidates) > 0 && !m.Allows(candidates[:1]) {
			candidates = candidates[1:]
		}
		if len(candidates) == 0 && m.Err() == nil {
			panic("a dead end after " + text)
		}
		if m.Err() != nil || m.Accept(candidates[:1]) != nil {
			return text, false
		}
		text += string(candidates[:1])
	}
	return text, m.Complete()
}
