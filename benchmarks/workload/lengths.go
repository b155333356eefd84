package workload

import (
	"fmt"
	"math/rand/v2"
	"regexp"
	"strconv"
	"strings"
)

// Lengths is a distribution of token counts: "512", the range "128-2048", or the mix "64*3+1024", in which three requests of four have 64.
type Lengths struct {
	text   string
	shares []share
}

// share is one term of a mix: a range of lengths, with both ends included, and its weight.
type share struct{ least, most, weight int }

// Fixed returns the distribution that has only one length.
func Fixed(tokens int) Lengths { return Lengths{strconv.Itoa(tokens), []share{{tokens, tokens, 1}}} }

var sharePattern = regexp.MustCompile(`^([1-9]\d{0,6})(?:-(\d{1,7}))?(?:\*(\d{1,4}))?$`)

// UnmarshalText implements encoding.TextUnmarshaler.
func (l *Lengths) UnmarshalText(text []byte) error {
	*l = Lengths{}
	for term := range strings.SplitSeq(string(text), "+") {
		s := share{weight: 1}
		if match := sharePattern.FindStringSubmatch(strings.TrimSpace(term)); match != nil {
			s.least, _ = strconv.Atoi(match[1])
			s.most = s.least
			if match[2] != "" {
				s.most, _ = strconv.Atoi(match[2])
			}
			if match[3] != "" {
				s.weight, _ = strconv.Atoi(match[3])
			}
		}
		if s.least < 1 || s.most < s.least || s.most > maxTokens || s.weight < 1 {
			return fmt.Errorf("%q is not a length of 1 to %d such as 512, a range such as 128-2048, or a mix such as 64*3+1024", text, maxTokens)
		}
		l.shares = append(l.shares, s)
	}
	l.text = strings.ReplaceAll(string(text), " ", "")
	return nil
}

// MarshalText implements encoding.TextMarshaler.
func (l Lengths) MarshalText() ([]byte, error) { return []byte(l.text), nil }

func (l Lengths) String() string { return l.text }

// IsZero reports whether no lengths were given.
func (l Lengths) IsZero() bool { return l.text == "" }

func (l Lengths) draw(random *rand.Rand, count int) []int {
	total := 0
	for _, s := range l.shares {
		total += s.weight
	}
	return stratified(random, count, func(quantile float64) int {
		left := quantile * float64(total)
		for _, s := range l.shares {
			if left < float64(s.weight) {
				return s.least + int(left/float64(s.weight)*float64(s.most-s.least+1))
			}
			left -= float64(s.weight)
		}
		return l.shares[len(l.shares)-1].most
	})
}

// stratified returns evenly spaced quantiles in a random order, so that even a short run has the whole distribution.
func stratified(random *rand.Rand, count int, at func(quantile float64) int) []int {
	values := random.Perm(count)
	for i, rank := range values {
		values[i] = at((float64(rank) + 0.5) / float64(count))
	}
	return values
}
