package report

import (
	"cmp"
	"fmt"
	"html/template"
	"image/color"
	"maps"
	"slices"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
)

// A chart with no data is empty.

type unit struct {
	name string
	size float64
}

var (
	timeUnits = []unit{{"microseconds", 1e-6}, {"milliseconds", 1e-3}, {"seconds", 1}, {"minutes", 60}, {"hours", 3600}, {"days", 86400}}
	sizeUnits = []unit{{"KiB", 1 << 10}, {"MiB", 1 << 20}, {"GiB", 1 << 30}, {"TiB", 1 << 40}}
)

// fitting is the largest unit of which a value has a few.
func fitting(units []unit, value float64) unit {
	for len(units) > 1 && value >= 3*units[1].size {
		units = units[1:]
	}
	return units[0]
}

// overTime makes a plot of the whole job, and returns its unit.
func overTime(r *Report, up string) (*plot.Plot, unit) {
	across := fitting(timeUnits[2:], r.Seconds)
	p := newPlot(across.name+" since the start", up)
	p.X.Min, p.X.Max, p.Y.Min = 0, max(r.Seconds, 1)/across.size, 0
	return p, across
}

func scaled(points []Point, across, up unit) (line plotter.XYs) {
	for _, point := range points {
		line = append(line, plotter.XY{X: point[0] / across.size, Y: point[1] / up.size})
	}
	return line
}

func highest(points []Point) (most float64) {
	for _, point := range points {
		most = max(most, point[1])
	}
	return most
}

// curve marks a lone point too.
func (c *charts) curve(p *plot.Plot, points plotter.XYs, shade color.Color) *plotter.Line {
	if len(points) == 1 {
		p.Add(&plotter.Scatter{XYs: points, GlyphStyle: draw.GlyphStyle{Color: shade, Radius: 2.5, Shape: draw.CircleGlyph{}}})
	}
	return c.line(p, points, draw.LineStyle{Color: shade, Width: 1.5})
}

func (c *charts) time(r *Report) template.HTML {
	if len(r.Ranks) == 0 {
		return ""
	}
	p := newPlot("rank", "% of its time")
	// Each layer is drawn over the lower part of the one before.
	for i, fill := range []color.Color{amber, green, blue} {
		var places, heights []float64
		for _, rank := range r.Ranks {
			seconds := [...]float64{rank.ComputingSeconds + rank.MovingSeconds + rank.WaitingSeconds, rank.ComputingSeconds + rank.MovingSeconds, rank.ComputingSeconds}
			places, heights = append(places, float64(rank.Rank)), append(heights, 100*rank.share(seconds[i]))
		}
		c.bars(p, fill, places, heights)
	}
	p.Y.Min, p.Y.Max = 0, 100
	return c.render(p, 190, "Where each rank's time went")
}

func (e Event) shade() color.Color {
	switch {
	case e.IsFinding:
		return amber
	case e.Kind == "restart":
		return purple
	}
	return red
}

func (c *charts) pace(r *Report) template.HTML {
	if len(r.StepSeconds) == 0 {
		return ""
	}
	most := cmp.Or(highest(r.StepSeconds), 1)
	up := fitting(timeUnits, most)
	p, across := overTime(r, up.name)
	for _, event := range r.Events {
		c.line(p, scaled([]Point{{event.At, 0}, {event.At, 1.1 * most}}, across, up), draw.LineStyle{Color: event.shade(), Width: 0.8, Dashes: []vg.Length{3, 3}})
	}
	// No line joins the steps of two lives.
	rest := r.StepSeconds
	for _, life := range slices.Backward(r.Lives) {
		if first := slices.IndexFunc(rest, func(point Point) bool { return life.FirstWork != nil && point[0] >= *life.FirstWork }); first > 0 {
			c.curve(p, scaled(rest[first:], across, up), blue)
			rest = rest[:first]
		}
	}
	c.curve(p, scaled(rest, across, up), blue)
	p.Y.Max = 1.1 * most / up.size
	return c.render(p, 180, "The time of a step over the run")
}

func (c *charts) timeline(r *Report) template.HTML {
	p, across := overTime(r, "")
	p.Y.Tick.Marker = plot.ConstantTicks{{Value: 1, Label: "ranks"}, {Value: 2, Label: "faults"}, {Value: 3, Label: "findings"}}
	for i, life := range r.Lives {
		end := r.Seconds
		if i+1 < len(r.Lives) {
			end = r.Lives[i+1].Began
		}
		c.area(p, faint, box(life.Began/across.size, end/across.size, 0.7, 1.3))
		if life.FirstWork != nil {
			c.area(p, blue, box(*life.FirstWork/across.size, *life.LastWork/across.size, 0.7, 1.3))
		}
	}
	// Of events that would hide each other, the first has the number.
	numbered := map[float64]float64{}
	for i, event := range r.Events {
		at := plotter.XYs{{X: event.At / across.size, Y: map[bool]float64{false: 2, true: 3}[event.IsFinding]}}
		p.Add(&plotter.Scatter{XYs: at, GlyphStyle: draw.GlyphStyle{Color: event.shade(), Radius: 4, Shape: draw.CircleGlyph{}}})
		if last, hasLast := numbered[at[0].Y]; !hasLast || event.At-last > r.Seconds/40 {
			style := p.X.Tick.Label
			style.YAlign, numbered[at[0].Y] = draw.YBottom, event.At
			p.Add(&plotter.Labels{XYs: at, Labels: []string{fmt.Sprint(i + 1)}, TextStyle: []draw.TextStyle{style}, Offset: vg.Point{Y: 4}})
		}
	}
	p.Y.Min, p.Y.Max = 0.4, 3.7
	return c.render(p, 135, "The lives, faults and findings of the job")
}

// memory has a line for each of the ranks that hold most, over a band for all.
func (c *charts) memory(r *Report) template.HTML {
	shades := []color.Color{red, amber, blue, green, purple}
	largest := slices.SortedStableFunc(slices.Values(r.Ranks), func(a, b Rank) int { return cmp.Compare(b.PeakBytes, a.PeakBytes) })
	if len(largest) == 0 || len(largest[0].MemoryBytes) == 0 {
		return ""
	}
	most := float64(largest[0].PeakBytes)
	up := fitting(sizeUnits, most)
	p, across := overTime(r, up.name)
	if len(largest) > len(shades) {
		spans := map[float64][2]float64{}
		for _, rank := range largest[len(shades):] {
			for _, point := range rank.MemoryBytes {
				span := cmp.Or(spans[point[0]], [2]float64{point[1], point[1]})
				spans[point[0]] = [2]float64{min(span[0], point[1]), max(span[1], point[1])}
			}
		}
		var lows, highs []Point
		for _, at := range slices.Sorted(maps.Keys(spans)) {
			lows, highs = append(lows, Point{at, spans[at][0]}), append(highs, Point{at, spans[at][1]})
		}
		slices.Reverse(highs)
		c.area(p, faint, scaled(slices.Concat(lows, highs), across, up))
		p.Legend.Add("the others", c.curve(p, scaled(lows, across, up), faint))
	}
	for i, rank := range largest[:min(len(largest), len(shades))] {
		p.Legend.Add(fmt.Sprint("rank ", rank.Rank), c.curve(p, scaled(rank.MemoryBytes, across, up), shades[i]))
	}
	// The legend gets a margin of its own.
	p.Legend.Padding = 3
	p.Y.Max, p.X.Max = 1.1*most/up.size, 1.14*p.X.Max
	return c.render(p, 180, "The memory of each rank over the run")
}

func (c *charts) links(r *Report) template.HTML {
	if len(r.Links) == 0 {
		return ""
	}
	most := float64(slices.MaxFunc(r.Links, func(a, b Link) int { return cmp.Compare(a.Bytes, b.Bytes) }).Bytes)
	up := fitting(sizeUnits, most)
	var places, heights []float64
	for i, link := range r.Links {
		places, heights = append(places, float64(i+1)), append(heights, float64(link.Bytes)/up.size)
	}
	p := newPlot("link, as numbered in the full list", up.name+" sent")
	c.bars(p, green, places, heights)
	return c.render(p, 150, "The traffic of each link")
}
