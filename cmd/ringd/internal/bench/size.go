package bench

import (
	"fmt"
	"strconv"
	"strings"
)

// ParseSize reads a number of bytes. K, M and G are powers of 1024, and may be followed by B or iB.
func ParseSize(text string) (int, error) {
	digits := strings.TrimRight(text, "KMGBkmgbi")
	shift, known := map[string]int{"": 0, "B": 0, "K": 10, "M": 20, "G": 30, "KB": 10, "MB": 20, "GB": 30,
		"KIB": 10, "MIB": 20, "GIB": 30}[strings.ToUpper(text[len(digits):])]
	number, err := strconv.ParseUint(digits, 10, 64)
	if err != nil || !known || number > MaxBytes>>shift {
		return 0, fmt.Errorf("bad size %.40q; write bytes such as 8, 4K or 25M, up to %dG", text, MaxBytes>>30)
	}
	return int(number << shift), nil
}
