package workload

import (
	"regexp"
	"strconv"
	"strings"
)

var (
	// dropDigitSpacers removes the characters that only ever group digits, whatever the locale.
	dropDigitSpacers = strings.NewReplacer(" ", "", "\u00a0", "", "\u202f", "", "'", "", "’", "")
	// A count is a whole number, so three digits after a point or a comma are a group of thousands, and not decimals.
	groupedCount = regexp.MustCompile(`^[1-9]\d{0,2}([.,]\d{3})+$`)
	zeroDecimals = regexp.MustCompile(`[.,](0{1,2}|0{4,})$`)
	scientific   = regexp.MustCompile(`^(\d)[.,](\d+)[eE]\+?0*(\d)$`)
)

// parseCount reads a number of tokens as a spreadsheet of any locale writes it.
func parseCount(text string) (int, bool) {
	count, err := strconv.Atoi(text)
	if err != nil {
		text = dropDigitSpacers.Replace(strings.TrimSpace(text))
		text = zeroDecimals.ReplaceAllString(expandExponent(text), "")
		if groupedCount.MatchString(text) {
			text = strings.NewReplacer(".", "", ",", "").Replace(text)
		}
		count, err = strconv.Atoi(text)
	}
	return count, err == nil && count >= 0 && count <= maxTokens
}

// expandExponent turns 3.74E+02 into 374. It leaves a number alone that has a fraction, or that has lost digits, as 1,024 has in 1.02E+03.
func expandExponent(text string) string {
	match := scientific.FindStringSubmatch(text)
	if match == nil {
		return text
	}
	digits := match[1] + match[2]
	wholeDigits := 1 + int(match[3][0]-'0')
	if wholeDigits > len(digits) || strings.Trim(digits[wholeDigits:], "0") != "" {
		return text
	}
	return digits[:wholeDigits]
}
