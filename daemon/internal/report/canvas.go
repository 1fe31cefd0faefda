package report

import (
	"errors"
	"fmt"
	"html/template"
	"image/color"
	"math"
	"regexp"
	"strconv"
	"strings"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
	"gonum.org/v1/plot/vg/vgsvg"
)

// These are also in the page's style sheet.
var (
	blue   = color.NRGBA{0x3B, 0x7D, 0xD8, 0xFF}
	amber  = color.NRGBA{0xF0, 0xA2, 0x2E, 0xFF}
	green  = color.NRGBA{0x2F, 0xA8, 0x84, 0xFF}
	red    = color.NRGBA{0xD1, 0x3F, 0x3F, 0xFF}
	purple = color.NRGBA{0x8A, 0x5C, 0xC7, 0xFF}
	ink    = color.NRGBA{0x4A, 0x55, 0x63, 0xFF}
	faint  = color.NRGBA{0xD9, 0xDE, 0xE5, 0xFF}

	sans = font.Font{Typeface: "Liberation", Variant: "Sans", Size: 10}
)

// charts draws some, and keeps their errors.
type charts struct{ err error }

func newPlot(across, up string) *plot.Plot {
	p := plot.New()
	p.X.Label.Text, p.Y.Label.Text, p.Legend.TextStyle.Font, p.Legend.Top = across, up, sans, true
	for _, axis := range []*plot.Axis{&p.X, &p.Y} {
		axis.Label.TextStyle.Font, axis.Tick.Label.Font, axis.Label.TextStyle.Color, axis.Tick.Label.Color = sans, sans, ink, ink
		axis.Color, axis.Tick.Color, axis.Padding, axis.Label.Padding, axis.Tick.Marker = faint, faint, 0, 4, roundTicks{}
	}
	p.Add(&plotter.Grid{Horizontal: draw.LineStyle{Color: faint, Width: 0.5}})
	return p
}

// roundTicks stand at multiples of 1, 2 or 5, at least some way apart.
type roundTicks struct{ least float64 }

func (r roundTicks) Ticks(low, high float64) (ticks []plot.Tick) {
	step := math.Pow(10, math.Floor(math.Log10((high-low)/8)))
	for _, factor := range []float64{2, 2.5, 2} {
		if (high-low)/step > 8 {
			step *= factor
		}
	}
	step = max(step, r.least)
	for i := math.Ceil(low / step); i*step <= high; i++ {
		ticks = append(ticks, plot.Tick{Value: i * step, Label: strconv.FormatFloat(i*step+0, 'g', 6, 64)})
	}
	return ticks
}

func (c *charts) line(p *plot.Plot, points plotter.XYs, style draw.LineStyle) *plotter.Line {
	line, err := plotter.NewLine(points)
	if err != nil {
		c.err = errors.Join(c.err, err)
		return new(plotter.Line)
	}
	line.LineStyle = style
	p.Add(line)
	return line
}

func (c *charts) area(p *plot.Plot, fill color.Color, outlines ...plotter.XYer) {
	polygon, err := plotter.NewPolygon(outlines...)
	c.err = errors.Join(c.err, err)
	if err == nil {
		polygon.Color, polygon.LineStyle = fill, draw.LineStyle{}
		p.Add(polygon)
	}
}

func box(left, right, bottom, top float64) plotter.XYer {
	return plotter.XYs{{X: left, Y: bottom}, {X: right, Y: bottom}, {X: right, Y: top}, {X: left, Y: top}}
}

// bars stand at some places. Many have no gaps, which would be finer than the screen.
func (c *charts) bars(p *plot.Plot, fill color.Color, places, heights []float64) {
	var outlines []plotter.XYer
	half := 0.5
	if len(places) <= 64 {
		half = 0.42
	}
	for i, place := range places {
		outlines = append(outlines, box(place-half, place+half, 0, heights[i]))
	}
	c.area(p, fill, outlines...)
	p.X.Tick.Marker, p.X.Min, p.X.Max = roundTicks{least: 1}, places[0]-0.5, places[len(places)-1]+0.5
}

var svgStart = regexp.MustCompile(`(?s)^.*?<svg[^>]*>`)

// render gives an element that takes the width of the page.
func (c *charts) render(p *plot.Plot, height vg.Length, description string) template.HTML {
	const width, margin = 690, 8
	canvas := vgsvg.New(width, height)
	p.Draw(draw.Crop(draw.New(canvas), 0, -2*margin, 0, -margin))
	var text strings.Builder
	_, err := canvas.WriteTo(&text)
	c.err = errors.Join(c.err, err)
	start := fmt.Sprintf(`<svg viewBox="0 0 %d %v" role="img" aria-label="%s">`, width, float64(height), description)
	return template.HTML(svgStart.ReplaceAllLiteralString(text.String(), start)) //nolint:gosec // it holds only numbers and this package's words
}
