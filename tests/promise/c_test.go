package promise

import (
	"debug/dwarf"
	"debug/elf"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/testbed"
)

func TestCLibrary(t *testing.T) {
	folder := t.TempDir()
	testbed.Command{Args: []string{tree(t) + "/client/c/build", folder}, Env: []string{"GPU=0"}, Timeout: 10 * time.Minute}.MustRun(t)
	library, err := elf.Open(folder + "/libringd.so.1")
	check(t, err)
	defer func() { _ = library.Close() }()
	soname, err := library.DynString(elf.DT_SONAME)
	check(t, err)
	symbols, err := library.DynamicSymbols()
	check(t, err)
	header, err := os.ReadFile(tree(t) + "/client/c/ringd.h")
	check(t, err)

	// What the header does not declare is for the Python package alone.
	found := facts{"soname": strings.Join(soname, " ")}
	for _, symbol := range symbols {
		if symbol.Section != elf.SHN_UNDEF && strings.Contains(string(header), symbol.Name+"(") {
			found[symbol.Name] = "exported as " + symbol.Version
		}
	}
	found.compare(t, "library.txt", nil)
}

// The compiler reads the header, so its layout, comments and parameter names do not count.
func TestCHeader(t *testing.T) {
	folder, found := t.TempDir(), facts{}
	gcc := func(flags ...string) string {
		return testbed.Command{Args: append([]string{testbed.Tool(t, "gcc"), "-xc", tree(t) + "/client/c/ringd.h"}, flags...)}.MustRun(t).Stdout
	}
	for _, macro := range regexp.MustCompile(`(?m)^#define (RINGD_\w+) ?(.+)`).FindAllStringSubmatch(gcc("-E", "-dM"), -1) {
		found[macro[1]] = strings.TrimSpace(macro[2])
	}
	delete(found, "RINGD_H")

	gcc("-c", "-g", "-fno-eliminate-unused-debug-types", "-o", folder+"/types.o", "-aux-info", folder+"/prototypes")
	prototypes, err := os.ReadFile(folder + "/prototypes")
	check(t, err)
	for _, function := range regexp.MustCompile(`extern (.*\b(ringd_\w+) \(.*);`).FindAllStringSubmatch(string(prototypes), -1) {
		found[function[2]] = function[1]
	}
	addCTypes(t, found, folder+"/types.o")

	found.compare(t, "header.txt", func(name, was, is string) bool {
		if name == "RINGD_API_VERSION" {
			old, _ := strconv.Atoi(was)
			now, _ := strconv.Atoi(is) // 0 if it is no number
			return now > old
		}
		// An initializer grows with its struct.
		return strings.HasSuffix(name, "_INIT") && strings.HasPrefix(is, strings.TrimSuffix(was, "}")+",")
	})
}

func addCTypes(t *testing.T, found facts, path string) {
	object, err := elf.Open(path)
	check(t, err)
	defer func() { _ = object.Close() }()
	data, err := object.DWARF()
	check(t, err)
	for entries := data.Reader(); ; {
		entry, err := entries.Next()
		check(t, err)
		if entry == nil {
			return
		}
		name, _ := entry.Val(dwarf.AttrName).(string)
		if entry.Tag != dwarf.TagTypedef || !strings.HasPrefix(name, "ringd_") {
			continue
		}
		typedef, err := data.Type(entry.Offset)
		check(t, err)
		switch kind := typedef.(*dwarf.TypedefType).Type.(type) {
		case *dwarf.EnumType:
			found[name] = fmt.Sprintf("enum of %d bytes", kind.ByteSize)
			for _, value := range kind.Val {
				found[value.Name] = fmt.Sprintf("%s %d", name, value.Val)
			}
		case *dwarf.StructType:
			// The index shows a field that was put into padding, where it moves no other.
			for i, field := range kind.Field {
				found[name+"."+field.Name] = fmt.Sprintf("field %d at offset %d, %s", i, field.ByteOffset, field.Type)
			}
		default:
			found[name] = kind.String()
		}
	}
}
