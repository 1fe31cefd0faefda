package env

import (
	"fmt"
	"strconv"
)

// maxRanks bounds every rank and size.
const maxRanks = 1 << 20

type variables func(string) (string, bool)

func (v variables) get(name string) string {
	if name == "" {
		return ""
	}
	text, _ := v(name)
	return text
}

// first returns the first of the variables that is set.
func (v variables) first(names []string) (name, text string) {
	for _, name := range names {
		if text := v.get(name); text != "" {
			return name, text
		}
	}
	return "", ""
}

// show returns NAME=value for those that are set.
func (v variables) show(names ...string) []string {
	var entries []string
	for _, name := range names {
		if text := v.get(name); text != "" {
			entries = append(entries, name+"="+text)
		}
	}
	return entries
}

func (v variables) number(name string, least, unset int) (int, error) {
	text := v.get(name)
	if text == "" {
		return unset, nil
	}
	n, err := strconv.Atoi(text)
	if err != nil || n < least || n > maxRanks {
		return 0, fmt.Errorf("%s=%.40q is not a whole number from %d to %d", name, text, least, maxRanks)
	}
	return n, nil
}

func (v variables) hosts(name string) ([]string, error) {
	text := v.get(name)
	if text == "" {
		return nil, nil
	}
	hosts, err := expandHosts(text)
	if err != nil {
		return nil, fmt.Errorf("%s=%.80q is not a host list: %w", name, text, err)
	}
	return hosts, nil
}
