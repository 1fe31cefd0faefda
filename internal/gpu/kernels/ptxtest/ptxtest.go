// Package ptxtest interprets the part of PTX that ringd's kernels use, so that tests can run them without a GPU.
// Anything else is an error, and so is an access that is misaligned or out of bounds.
package ptxtest

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

// Module holds kernels by name.
type Module map[string]*kernel

type kernel struct {
	code   []instruction
	labels map[string]int
}

type instruction struct {
	text string
	// guard is a predicate, which must not be set if negated.
	guard   string
	negated bool
	// parts is the opcode with its modifiers, of which the last is the type. An operand has several entries if it is a
	// vector, or the terms of an address.
	parts    []string
	operands [][]string
	reached  bool
}

var (
	entry     = regexp.MustCompile(`(?s)\.entry (\w+)\(.*?\)[^{]*\{(.*?)\n\}`)
	statement = regexp.MustCompile(`^(?:@(!?)(%\w+)\s+)?([\w.]+)\s*(.*);$`)
	operand   = regexp.MustCompile(`\{[^}]*\}|\[[^]]*\]|[^,\s]+`)
	term      = regexp.MustCompile(`[^{}\[\]+,\s]+`)
)

// Parse reads what nvcc has written.
func Parse(source string) (Module, error) {
	module := Module{}
	for _, found := range entry.FindAllStringSubmatch(source, -1) {
		k := &kernel{labels: map[string]int{}}
		module[found[1]] = k
		for line := range strings.Lines(found[2]) {
			line, _, _ = strings.Cut(line, "//")
			line = strings.TrimSpace(line)
			switch fields := statement.FindStringSubmatch(line); {
			case line == "" || line[0] == '.':
			case strings.HasSuffix(line, ":"):
				k.labels[strings.TrimSuffix(line, ":")] = len(k.code)
			case fields == nil:
				return nil, fmt.Errorf("%s: cannot read %q", found[1], line)
			default:
				in := instruction{text: line, negated: fields[1] != "", guard: fields[2], parts: strings.Split(fields[3], ".")}
				for _, text := range operand.FindAllString(fields[4], -1) {
					in.operands = append(in.operands, term.FindAllString(text, -1))
				}
				k.code = append(k.code, in)
			}
		}
	}
	return module, nil
}

// Coverage counts the instructions that have run, and all.
func (m Module) Coverage() (reached, all int) {
	for _, k := range m {
		for _, in := range k.code {
			all++
			if in.reached {
				reached++
			}
		}
	}
	return reached, all
}

// Memory holds buffers by their address.
type Memory map[uint64][]byte

func (m Memory) at(address uint64, bytes int) ([]byte, error) {
	for start, buffer := range m {
		if offset := address - start; address%uint64(bytes) == 0 && offset < uint64(len(buffer)) && int(offset)+bytes <= len(buffer) {
			return buffer[offset:][:bytes], nil
		}
	}
	return nil, fmt.Errorf("%d bytes at %#x are misaligned or out of bounds", bytes, address)
}

// Launch runs a grid's threads one after the other.
func (m Module) Launch(name string, blocks, threads int, memory Memory, arguments []uint64) error {
	k := m[name]
	if k == nil {
		return fmt.Errorf("there is no kernel %s", name)
	}
	for id := range blocks * threads {
		t := thread{memory: memory, registers: map[string]uint64{"%ctaid.x": uint64(id / threads), "%nctaid.x": uint64(blocks),
			"%tid.x": uint64(id % threads), "%ntid.x": uint64(threads)}}
		for i, argument := range arguments {
			t.registers[fmt.Sprint(name, "_param_", i)] = argument
		}
		for next := 0; next < len(k.code); {
			in := &k.code[next]
			next, in.reached = next+1, true
			switch {
			case in.guard != "" && (t.read(in.guard) != 0) == in.negated:
			case in.parts[0] == "ret":
				next = len(k.code)
			case in.parts[0] == "bra":
				next = k.labels[in.operands[0][0]]
			default:
				t.execute(in)
			}
			if t.err != nil {
				return fmt.Errorf("%s: %s: %w", name, in.text, t.err)
			}
		}
	}
	return nil
}

type thread struct {
	memory    Memory
	registers map[string]uint64
	err       error
}

// read returns the bits of a register or a constant.
func (t *thread) read(text string) uint64 {
	if bits, known := t.registers[text]; known {
		return bits
	}
	if strings.HasPrefix(text, "0f") || strings.HasPrefix(text, "0d") {
		text = "0x" + text[2:]
	}
	magnitude, negative := strings.CutPrefix(strings.TrimSuffix(text, "U"), "-")
	bits, err := strconv.ParseUint(magnitude, 0, 64)
	if err != nil {
		t.err = fmt.Errorf("%s has no value", text)
	}
	if negative {
		return -bits
	}
	return bits
}
