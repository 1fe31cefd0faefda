package top

import (
	"strings"
	"unicode/utf8"

	"github.com/ringd/ringd/internal/wire"
)

// style is the parameter of a terminal's "select graphic rendition" sequence.
type style string

const (
	plain    style = ""
	bold     style = "1"
	alarming style = "1;31"
	inverse  style = "7"
)

type row struct {
	text  string
	style style
}

// line is rows side by side.
type line []row

func (l line) render(styled bool) string {
	var text strings.Builder
	for _, r := range l {
		if styled && r.style != plain {
			text.WriteString("\x1b[" + string(r.style) + "m" + r.text + "\x1b[m")
		} else {
			text.WriteString(r.text)
		}
	}
	return strings.TrimRight(text.String(), " ")
}

func length(text string) int { return utf8.RuneCountInString(text) }

// fit makes text printable, and pads or cuts it to a width. All text passes through here.
func fit(text string, width int) string {
	runes := []rune(wire.Printable(text))
	if len(runes) > width {
		return string(runes[:max(width-1, 0)]) + strings.Repeat("~", min(max(width, 0), 1))
	}
	return string(runes) + strings.Repeat(" ", width-len(runes))
}

// wrap breaks a sentence between words.
func (r row) wrap(width int) (lines []line) {
	current := ""
	for word := range strings.FieldsSeq(r.text) {
		switch {
		case current == "":
			current = word
		case length(current)+1+length(word) <= width:
			current += " " + word
		default:
			lines, current = append(lines, line{{fit(current, width), r.style}}), "  "+word
		}
	}
	return append(lines, line{{fit(current, width), r.style}})
}

type table struct {
	heading string
	rows    []row
}

// lines puts a table that is taller than height into as many columns as the width allows.
func (t table) lines(width, height int) []line {
	if len(t.rows) == 0 {
		return nil
	}
	const gap = 3
	cellWidth := length(t.heading)
	for _, r := range t.rows {
		cellWidth = max(cellWidth, length(r.text))
	}
	cellWidth, height = min(cellWidth, width), max(height-1, 1)
	columns := min((width+gap)/(cellWidth+gap), (len(t.rows)+height-1)/height)
	perColumn := (len(t.rows) + columns - 1) / columns
	lines := make([]line, 1+perColumn)
	add := func(at int, r row) {
		if len(lines[at]) > 0 {
			lines[at] = append(lines[at], row{text: fit("", gap)})
		}
		lines[at] = append(lines[at], row{fit(r.text, cellWidth), r.style})
	}
	for i, r := range t.rows {
		if i%perColumn == 0 {
			add(0, row{t.heading, bold})
		}
		add(1+i%perColumn, r)
	}
	return lines
}
