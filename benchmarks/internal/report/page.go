// Package report shows results: in a terminal, as one self-contained HTML page, and as CSV, SVG and versioned JSON files.
package report

import (
	_ "embed"
	"fmt"
	"html/template"
	"io"
	"math"
	"strconv"
	"strings"
	"text/tabwriter"

	"github.com/baton/baton/services/term/plaintext"
)

// Page is a whole report.
type Page struct {
	Title    string
	Sections []Section
	// Setup is JSON, for the HTML page only.
	Setup string
}

// Section has any of its parts. A terminal gets no figures.
type Section struct {
	Heading string
	Lines   []string
	Table   Table
	Figures []Figure
}

// Table begins with its header.
type Table [][]string

// Add appends a row.
func (t *Table) Add(cells ...string) { *t = append(*t, cells) }

// Text is for a terminal.
func (p Page) Text() string {
	var text strings.Builder
	text.WriteString(p.Title + "\n")
	for _, s := range p.Sections {
		if len(s.Lines)+len(s.Table) == 0 {
			continue
		}
		text.WriteString("\n")
		if s.Heading != "" {
			text.WriteString(s.Heading + "\n")
		}
		table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
		for _, row := range s.Table {
			_, _ = io.WriteString(table, strings.Join(row, "\t")+"\n")
		}
		_ = table.Flush()
		for _, line := range s.Lines {
			text.WriteString(line + "\n")
		}
	}
	return plaintext.Printable(text.String())
}

//go:embed page.html
var pageHTML string

func (p Page) html(out io.Writer) error {
	page, err := template.New("page").Funcs(template.FuncMap{"image": Figure.dataURL}).Parse(pageHTML)
	if err != nil {
		return err
	}
	return page.Execute(out, p)
}

// Number has three significant digits or more, and no exponent.
func Number(x float64) string {
	if x == 0 || math.IsNaN(x) || math.IsInf(x, 0) {
		return strconv.FormatFloat(x, 'f', -1, 64)
	}
	return strconv.FormatFloat(x, 'f', min(4, max(0, 2-int(math.Floor(math.Log10(math.Abs(x)))))), 64)
}

// Percent formats a share of 0 to 1 as a percentage.
func Percent(share float64) string { return fmt.Sprintf("%.1f%%", 100*share) }

// None stands in a table where there is no figure.
const None = "-"

// Optional formats a number that may be absent.
func Optional(x *float64) string {
	if x == nil {
		return None
	}
	return Number(*x)
}
