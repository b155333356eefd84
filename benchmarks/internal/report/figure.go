package report

import (
	"bytes"
	"encoding/base64"
	"fmt"
	"html/template"
	"image/color"
	"strings"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/plotutil"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
	"gonum.org/v1/plot/vg/vgsvg"

	"github.com/baton/baton/services/term/plaintext"
)

// Figure is lines, or with Bars a stacked bar for each of those, made of each series' Y.
type Figure struct {
	// File is its name in a folder, without the ending.
	File, Title, X, Y string
	Series            []Series
	Bars              []string
	// Ticks, if set, name the whole numbers of the X axis.
	Ticks []string
	// Level, if set, is drawn as a dashed line.
	Level float64
}

// Series is points. Margin, if set, is each one's distance to the ends of its confidence interval.
type Series struct {
	Name         string
	X, Y, Margin []float64
}

// Add appends a point with its margin.
func (s *Series) Add(x, y, margin float64) {
	s.X, s.Y, s.Margin = append(s.X, x), append(s.Y, y), append(s.Margin, margin)
}

// Len implements plotter.XYer.
func (s Series) Len() int { return len(s.Y) }

// XY implements plotter.XYer.
func (s Series) XY(i int) (x, y float64) { return s.X[i], s.Y[i] }

// YError implements plotter.YErrorer.
func (s Series) YError(i int) (low, high float64) { return s.Margin[i], s.Margin[i] }

// colours are Okabe and Ito's, which stay apart for the colour-blind.
var colours = []color.NRGBA{
	{0, 114, 178, 255}, {230, 159, 0, 255}, {0, 158, 115, 255}, {213, 94, 0, 255}, {204, 121, 167, 255}, {86, 180, 233, 255}, {60, 60, 60, 255},
}

const figureWidth, figureHeight = 480, 280

func label(text string) string { return strings.Join(strings.Fields(plaintext.Printable(text)), " ") }

func (f Figure) svg() ([]byte, error) {
	p, legend := plot.New(), plot.NewLegend()
	p.Title.Text, p.X.Label.Text, p.Y.Label.Text = label(f.Title), label(f.X), label(f.Y)
	for _, style := range []*draw.TextStyle{&p.Title.TextStyle, &p.X.Label.TextStyle, &p.Y.Label.TextStyle, &p.X.Tick.Label, &p.Y.Tick.Label, &legend.TextStyle} {
		style.Font = font.Font{Typeface: "Liberation", Variant: "Sans", Size: 10}
	}
	legend.Top, legend.Left, p.Title.Padding = true, true, 8
	add := f.addLines
	if f.Bars != nil {
		add = f.addBars
	}
	if err := add(p, &legend); err != nil {
		return nil, fmt.Errorf("draw %q: %w", f.Title, err)
	}
	canvas := vgsvg.New(figureWidth, figureHeight)
	whole, aside := draw.New(canvas), vg.Length(0)
	if len(f.Series) > 1 {
		aside = min(figureWidth/2, legend.Rectangle(whole).Size().X+12)
		legend.Draw(draw.Crop(whole, figureWidth-aside+8, 0, 0, -20))
	}
	p.Draw(draw.Crop(whole, 0, -aside-6, 0, 0))
	var out bytes.Buffer
	_, err := canvas.WriteTo(&out)
	// Few readers have the font that the text was measured in. Arial has the same widths.
	return bytes.ReplaceAll(out.Bytes(), []byte("font-family:Liberation Sans;"), []byte("font-family:Liberation Sans,Arial,sans-serif;")), err
}

func (f Figure) addLines(p *plot.Plot, legend *plot.Legend) error {
	const mostMarks = 30
	grid := plotter.NewGrid()
	grid.Vertical.Color, grid.Horizontal.Color = color.Gray{Y: 230}, color.Gray{Y: 230}
	p.Add(grid)
	for i, s := range f.Series {
		if s.Len() == 0 {
			continue
		}
		line, marks, err := plotter.NewLinePoints(s)
		if err != nil {
			return err
		}
		line.Color, line.Width, marks.Color, marks.Shape = colours[i%len(colours)], 1.5, colours[i%len(colours)], plotutil.Shape(i)
		p.Add(line)
		if s.Len() <= mostMarks {
			p.Add(marks)
		}
		legend.Add(label(s.Name), line, marks)
		if s.Margin != nil {
			bars, err := plotter.NewYErrorBars(s)
			if err != nil {
				return err
			}
			bars.Color = line.Color
			p.Add(bars)
		}
	}
	if f.Ticks != nil {
		p.NominalX(f.Ticks...)
		p.X.Min, p.X.Max = -0.5, float64(len(f.Ticks))-0.5
	}
	p.Y.Min = 0
	if f.Level > 0 {
		level := plotter.NewFunction(func(float64) float64 { return f.Level })
		level.Dashes, p.Y.Max = []vg.Length{4, 3}, max(p.Y.Max, f.Level)
		p.Add(level)
	}
	return nil
}

func (f Figure) addBars(p *plot.Plot, legend *plot.Legend) error {
	var below *plotter.BarChart
	for i, s := range f.Series {
		bars, err := plotter.NewBarChart(plotter.Values(s.Y), vg.Length(min(36, 150/len(f.Bars)+1)))
		if err != nil {
			return err
		}
		bars.Horizontal, bars.Color, bars.LineStyle.Width = true, colours[i%len(colours)], 0
		if below != nil {
			bars.StackOn(below)
		}
		below = bars
		p.Add(bars)
		legend.Add(label(s.Name), bars)
	}
	names := make([]string, len(f.Bars))
	for i, name := range f.Bars {
		names[i] = label(name)
	}
	p.NominalY(names...)
	p.Y.Min, p.Y.Max = -0.5, float64(len(names))-0.5
	return nil
}

// dataURL makes it an image, in which a browser runs nothing.
func (f Figure) dataURL() (template.URL, error) {
	svg, err := f.svg()
	return template.URL("data:image/svg+xml;base64," + base64.StdEncoding.EncodeToString(svg)), err
}
