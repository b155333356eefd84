package report

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"fmt"
	"html/template"
	"image/color"
	"slices"
	"strings"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/plotutil"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
	"gonum.org/v1/plot/vg/vgsvg"

	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/services/term/plaintext"
)

// Figure is a line chart of its Series. If Bars is set, it is a bar chart instead: bar i from the top is called Bars[i],
// and stacks each series' Y[i].
type Figure struct {
	// File, if set, names the figure's own SVG file, without the extension. X and Y label the axes.
	File, Title, X, Y string
	Series            []Series
	Bars              []string
	// Ticks, if set, name the whole numbers of the X axis.
	Ticks []string
	// Level, if set, is drawn as a dashed line across the values. LevelName is its entry in the legend of a line chart.
	Level     float64
	LevelName string
	// Ceiling, if set, is the highest value that there can be. The values' axis ends there.
	Ceiling float64
}

// Series is a line's points, or the lengths of some bars. Below and Above, if set, have each Y's distances to the ends of its interval.
type Series struct {
	Name               string
	X, Y, Below, Above []float64
}

// Add appends a point, with its interval if it has one.
func (s *Series) Add(x float64, y score.Interval) {
	s.X = append(s.X, x)
	s.Y = append(s.Y, y.Value)
	s.Below = append(s.Below, y.Value-*cmp.Or(y.Low, &y.Value))
	s.Above = append(s.Above, *cmp.Or(y.High, &y.Value)-y.Value)
}

func (s Series) hasIntervals() bool {
	return slices.ContainsFunc(slices.Concat(s.Below, s.Above), func(distance float64) bool { return distance > 0 })
}

// Len implements plotter.XYer.
func (s Series) Len() int { return len(s.Y) }

// XY implements plotter.XYer.
func (s Series) XY(i int) (x, y float64) { return s.X[i], s.Y[i] }

// YError implements plotter.YErrorer.
func (s Series) YError(i int) (low, high float64) { return s.Below[i], s.Above[i] }

// barEnds has a point at the end of each of a series' bars, which lie horizontally and begin at the top.
type barEnds struct{ Series }

func (b barEnds) XY(i int) (x, y float64)          { return b.Y[i], float64(b.Len() - 1 - i) }
func (b barEnds) XError(i int) (low, high float64) { return b.Below[i], b.Above[i] }

var (
	skyBlue = color.NRGBA{86, 180, 233, 255}
	dashes  = []vg.Length{4, 3}
)

// colours are Okabe and Ito's palette, whose colours colour-blind readers can tell apart.
var colours = []color.NRGBA{
	{0, 114, 178, 255}, {230, 159, 0, 255}, {0, 158, 115, 255}, {213, 94, 0, 255},
	{204, 121, 167, 255}, skyBlue, {60, 60, 60, 255},
}

const (
	figureWidth, figureHeight = 400, 250
	// A bar chart is as high as its bars need, besides the room for its title and axis.
	barPitch, barChartFrame = 24, 70
	// headroom keeps the highest value off the edge.
	headroom = 1.05
	// widerFont is the room that labels get beyond their measured width, since a browser may set them in a wider font.
	widerFont = 0.2
)

func label(text string) string { return strings.Join(strings.Fields(plaintext.Printable(text)), " ") }

func (f Figure) svg() ([]byte, error) {
	p := plot.New()
	p.Title.Text = label(f.Title)
	p.Title.Padding = 8
	p.X.Label.Text = label(f.X)
	p.Y.Label.Text = label(f.Y)
	// The legend is drawn beside the plot, where it covers no line.
	legend := plot.NewLegend()
	legend.Top = true
	legend.Left = true
	for _, style := range []*draw.TextStyle{
		&p.Title.TextStyle, &p.X.Label.TextStyle, &p.Y.Label.TextStyle, &p.X.Tick.Label, &p.Y.Tick.Label, &legend.TextStyle,
	} {
		style.Font = font.Font{Typeface: "Liberation", Variant: "Sans", Size: 10}
	}
	add := f.addLines
	if f.Bars != nil {
		add = f.addBars
	}
	if err := add(p, &legend); err != nil {
		return nil, fmt.Errorf("draw %q: %w", f.Title, err)
	}
	height := vg.Length(figureHeight)
	if f.Bars != nil {
		height = vg.Length(barChartFrame + barPitch*max(len(f.Bars), len(f.Series)/2))
	}
	canvas := vgsvg.New(figureWidth, height)
	whole := draw.New(canvas)
	var legendWidth vg.Length
	if len(f.Series) > 1 || f.LevelName != "" {
		legendWidth = min(figureWidth/2, (1+widerFont)*legend.Rectangle(whole).Size().X+12)
		legend.Draw(draw.Crop(whole, figureWidth-legendWidth+8, 0, 0, -20))
	}
	p.Draw(draw.Crop(whole, 0, -legendWidth-6, 0, 0))
	var out bytes.Buffer
	_, err := canvas.WriteTo(&out)
	// Few readers have the font that the text was measured in, so Arial, which has the same widths, is named as a fallback.
	const measured, withFallbacks = "font-family:Liberation Sans;", "font-family:Liberation Sans,Arial,sans-serif;"
	return bytes.ReplaceAll(out.Bytes(), []byte(measured), []byte(withFallbacks)), err
}

func (f Figure) addLines(p *plot.Plot, legend *plot.Legend) error {
	const maxMarks = 30
	grid := plotter.NewGrid()
	grid.Vertical.Color = color.Gray{Y: 230}
	grid.Horizontal.Color = grid.Vertical.Color
	p.Add(grid)
	for i, s := range f.Series {
		if s.Len() == 0 {
			continue
		}
		line, marks, err := plotter.NewLinePoints(s)
		if err != nil {
			return err
		}
		line.Color = colours[i%len(colours)]
		line.Width = 1.5
		marks.Color = line.Color
		marks.Shape = plotutil.Shape(i)
		p.Add(line)
		if s.Len() <= maxMarks {
			p.Add(marks)
		}
		legend.Add(label(s.Name), line, marks)
		if s.hasIntervals() {
			bars, err := plotter.NewYErrorBars(s)
			if err != nil {
				return err
			}
			bars.Color = line.Color
			p.Add(bars)
		}
	}
	if f.Ticks != nil {
		// Past maxTicks the names would run into each other, so only some are shown.
		const maxTicks = 7
		every := (len(f.Ticks) + maxTicks - 1) / maxTicks
		names := make([]string, len(f.Ticks))
		for i := 0; i < len(names); i += every {
			names[i] = f.Ticks[i]
		}
		p.NominalX(names...)
		p.X.Min, p.X.Max = -0.5, float64(len(f.Ticks))-0.5
	}
	p.Y.Min = 0
	if f.Level > 0 {
		level := plotter.NewFunction(func(float64) float64 { return f.Level })
		level.Dashes = dashes
		p.Y.Max = max(p.Y.Max, f.Level)
		p.Add(level)
		if f.LevelName != "" {
			legend.Add(label(f.LevelName), level)
		}
	}
	p.Y.Max = cmp.Or(f.Ceiling, headroom*p.Y.Max)
	return nil
}

func (f Figure) addBars(p *plot.Plot, legend *plot.Legend) error {
	var below *plotter.BarChart
	for i, s := range f.Series {
		bars, err := plotter.NewBarChart(plotter.Values(reversed(s.Y)), barPitch*2/3)
		if err != nil {
			return err
		}
		bars.Horizontal = true
		bars.Color = colours[i%len(colours)]
		if len(f.Series) == 1 {
			// On this lighter blue, an interval's line can be seen.
			bars.Color = skyBlue
		}
		bars.LineStyle.Width = 0
		if below != nil {
			bars.StackOn(below)
		}
		below = bars
		p.Add(bars)
		legend.Add(label(s.Name), bars)
		if s.hasIntervals() {
			intervals, err := plotter.NewXErrorBars(barEnds{s})
			if err != nil {
				return err
			}
			p.Add(intervals)
		}
	}
	names := make([]string, len(f.Bars))
	for i, name := range f.Bars {
		names[i] = label(name)
	}
	p.NominalY(reversed(names)...)
	for _, name := range names {
		p.Y.Padding = max(p.Y.Padding, widerFont*p.Y.Tick.Label.Width(name))
	}
	p.Y.Min, p.Y.Max = -0.5, float64(len(names))-0.5
	if f.Level > 0 {
		level, err := plotter.NewLine(plotter.XYs{{X: f.Level, Y: p.Y.Min}, {X: f.Level, Y: p.Y.Max}})
		if err != nil {
			return err
		}
		level.Dashes = dashes
		p.Add(level)
	}
	p.X.Min, p.X.Max = 0, cmp.Or(f.Ceiling, headroom*p.X.Max, 1)
	return nil
}

func reversed[T any](list []T) []T {
	list = slices.Clone(list)
	slices.Reverse(list)
	return list
}

// dataURL lets the page embed the figure as an image, in which a browser runs no script.
func (f Figure) dataURL() (template.URL, error) {
	svg, err := f.svg()
	return template.URL("data:image/svg+xml;base64," + base64.StdEncoding.EncodeToString(svg)), err
}
