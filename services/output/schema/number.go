package schema

import (
	"fmt"
	"math/big"
	"strings"

	g "github.com/baton/baton/services/output/grammar"
	"github.com/baton/baton/services/output/jsontree"
)

// Generated numbers are plain decimals without an exponent, and their whole part fits in an int64.
const wholeDigits, fractionDigits = 18, 12

var digit = g.Bytes('0', '9')

// rational parses a number exactly. It refuses a very long number or a huge exponent, which would take long to compute.
func rational(value *node) (*big.Rat, bool) {
	const longest, longestExponent = 400, len("-308")
	_, exponent, _ := strings.Cut(strings.ToLower(value.Text), "e")
	if len(value.Text) > longest || len(strings.TrimLeft(exponent, "+-")) >= longestExponent {
		return nil, false
	}
	return new(big.Rat).SetString(value.Text)
}

func powerOfTen(digits int) *big.Int {
	return new(big.Int).Exp(big.NewInt(10), big.NewInt(int64(digits)), nil)
}

func plus(n *big.Int, more int64) *big.Int { return new(big.Int).Add(n, big.NewInt(more)) }

// numberRule matches the numbers within the schemas' bounds that have up to fraction digits after the point.
// It works with integers, scaled by 10^fraction.
func numberRule(c *compilation, all conjunction, fraction int) *g.Rule {
	high := upperBound(c, all, "maximum", "exclusiveMaximum", powerOfTen(fraction), fraction)
	// The lower bound is found as the upper bound of the negated number.
	negatedLow := upperBound(c, all, "minimum", "exclusiveMinimum", new(big.Int).Neg(powerOfTen(fraction)), fraction)
	low := new(big.Int).Neg(negatedLow)
	// The number of rules grows with the significant digits of the bounds.
	work := 100 + 40*(len(strings.TrimRight(high.String(), "09"))+len(strings.TrimRight(low.String(), "09")))
	c.charge(8)
	return c.cachedRule(fmt.Sprint("number ", low, high, fraction), work, func() *g.Rule {
		negative := magnitudes(larger(big.NewInt(1), new(big.Int).Neg(high)), negatedLow, fraction)
		return g.Alt(magnitudes(low, high, fraction), g.Seq(g.Text("-"), negative))
	})
}

func larger(a, b *big.Int) *big.Int {
	if a.Cmp(b) > 0 {
		return a
	}
	return b
}

func smaller(a, b *big.Int) *big.Int {
	if a.Cmp(b) < 0 {
		return a
	}
	return b
}

// upperBound multiplies the bounds under two keywords by scale, and returns the largest integer that satisfies them all.
func upperBound(c *compilation, all conjunction, inclusive, exclusive string, scale *big.Int, fraction int) *big.Int {
	result := plus(powerOfTen(wholeDigits+fraction), -1)
	for _, keyword := range []string{inclusive, exclusive} {
		for _, value := range c.find(all, keyword, jsontree.Number) {
			bound, ok := rational(value)
			if !ok {
				c.malformed(keyword, "a number of ordinary size")
				continue
			}
			bound.Mul(bound, new(big.Rat).SetInt(scale))
			floor := new(big.Int).Div(bound.Num(), bound.Denom())
			if keyword == exclusive && bound.IsInt() {
				floor = plus(floor, -1)
			}
			result = smaller(result, floor)
		}
	}
	return result
}

// magnitudes matches the unsigned numbers from low to high, which are scaled by 10^fraction.
func magnitudes(low, high *big.Int, fraction int) *g.Rule {
	var options []*g.Rule
	least := new(big.Int)
	for whole := 1; whole <= wholeDigits; whole++ {
		limit := powerOfTen(whole + fraction)
		from := larger(low, least)
		to := smaller(high, plus(limit, -1))
		if from.Cmp(to) <= 0 {
			width := whole + fraction
			options = append(options, digitsBetween(fmt.Sprintf("%0*d", width, from), fmt.Sprintf("%0*d", width, to), whole))
		}
		least = limit
	}
	return g.Alt(options...)
}

// digitsBetween matches the digit strings from low to high, which have the same length, with a decimal point after
// the first whole digits. Trailing zeros of the fraction may be left out.
func digitsBetween(low, high string, whole int) *g.Rule {
	zeros, nines := strings.Repeat("0", len(low)), strings.Repeat("9", len(low))
	var rule *g.Rule
	switch {
	case low == "":
		return g.Seq()
	case low == zeros && high == nines && whole > 0:
		return g.Seq(g.Repeat(digit, whole, whole), digitsBetween(low[whole:], high[whole:], 0))
	case low == zeros && high == nines:
		rule = g.Repeat(digit, 1, len(low))
	case low[0] == high[0]:
		rule = g.Seq(g.Text(low[:1]), digitsBetween(low[1:], high[1:], whole-1))
	default:
		rule = g.Alt(
			g.Seq(g.Text(low[:1]), digitsBetween(low[1:], nines[1:], whole-1)),
			g.Seq(g.Text(high[:1]), digitsBetween(zeros[1:], high[1:], whole-1)),
			g.Seq(g.Runes(rune(low[0])+1, rune(high[0])-1), digitsBetween(zeros[1:], nines[1:], whole-1)))
	}
	if whole == 0 {
		rule = g.Seq(g.Text("."), rule)
	}
	if whole <= 0 && low == zeros {
		rule = g.Optional(rule)
	}
	return rule
}
