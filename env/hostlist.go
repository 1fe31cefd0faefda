package env

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"unicode"
)

const (
	maxHosts    = 1 << 16
	maxHostName = 255
	// maxBrackets bounds the work for one name, together with maxHosts.
	maxBrackets = 8
)

var errTooManyHosts = fmt.Errorf("more than %d hosts", maxHosts)

// expandHosts expands a Slurm host list such as "alpha,r[0-1]n[01-02,07]", in order.
func expandHosts(list string) ([]string, error) {
	if strings.ContainsFunc(list, func(r rune) bool { return r == ' ' || !unicode.IsPrint(r) }) {
		return nil, errors.New("a space or a control character")
	}
	var hosts []string
	start, inBrackets := 0, false
	for i := 0; i <= len(list); i++ {
		if i < len(list) && (list[i] != ',' || inBrackets) {
			inBrackets = list[i] == '[' || inBrackets && list[i] != ']'
			continue
		}
		names, err := expandPattern(list[start:i], maxHosts-len(hosts))
		if err != nil {
			return nil, err
		}
		hosts, start = append(hosts, names...), i+1
	}
	return hosts, nil
}

// expandPattern expands one name with any brackets in it to at most room hosts.
func expandPattern(pattern string, room int) ([]string, error) {
	if pattern == "" {
		return nil, errors.New("an empty name")
	}
	if strings.Count(pattern, "[") > maxBrackets {
		return nil, fmt.Errorf("more than %d brackets in one name", maxBrackets)
	}
	names := []string{""}
	for pattern != "" {
		literal, rest, opened := strings.Cut(pattern, "[")
		ranges, rest, closed := strings.Cut(rest, "]")
		if opened != closed || strings.Contains(literal, "]") {
			return nil, errors.New("unbalanced brackets")
		}
		numbers := []string{""}
		if opened {
			var err error
			numbers, err = expandRanges(ranges, room)
			if err != nil {
				return nil, err
			}
		}
		if len(numbers) > room/len(names) {
			return nil, errTooManyHosts
		}
		longer := make([]string, 0, len(names)*len(numbers))
		for _, name := range names {
			for _, number := range numbers {
				if len(name)+len(literal)+len(number) > maxHostName {
					return nil, fmt.Errorf("a name of more than %d bytes", maxHostName)
				}
				longer = append(longer, name+literal+number)
			}
		}
		names, pattern = longer, rest
	}
	return names, nil
}

// expandRanges expands "08-10,3". Each number is padded as its range's low bound is.
func expandRanges(ranges string, room int) ([]string, error) {
	var numbers []string
	for span := range strings.SplitSeq(ranges, ",") {
		lowText, highText, isRange := strings.Cut(span, "-")
		if !isRange {
			highText = lowText
		}
		low, lowErr := strconv.ParseUint(lowText, 10, 60)
		high, highErr := strconv.ParseUint(highText, 10, 60)
		if lowErr != nil || highErr != nil || high < low || len(lowText) > maxHostName {
			return nil, fmt.Errorf("%.40q is not a number or a rising range", span)
		}
		if high-low >= uint64(room-len(numbers)) {
			return nil, errTooManyHosts
		}
		for n := low; n <= high; n++ {
			numbers = append(numbers, fmt.Sprintf("%0*d", len(lowText), n))
		}
	}
	return numbers, nil
}
