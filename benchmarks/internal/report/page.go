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
	Title string
	// Summary is the answer in a few sentences, with which the page opens.
	Summary  []string
	Sections []Section
	// Setup is the set-up as JSON. Only the HTML page shows it.
	Setup string
}

// Section is one part of a page. Any of its fields may be empty. Only the HTML page shows the figures.
type Section struct {
	Heading string
	Lines   []string
	Table   Table
	Figures []Figure
	// Code is text to be copied, whose lines and indentation are kept.
	Code string
}

// Empty reports whether the section has nothing but a heading.
func (s Section) Empty() bool { return len(s.Lines)+len(s.Table)+len(s.Figures)+len(s.Code) == 0 }

// Table is rows of cells. The first row is its header.
type Table [][]string

// Add appends a row.
func (t *Table) Add(cells ...string) { *t = append(*t, cells) }

// Text formats the page for a terminal.
func (p Page) Text() string {
	var text strings.Builder
	text.WriteString(p.Title + "\n")
	if p.Summary != nil {
		text.WriteString("\n" + strings.Join(p.Summary, "\n") + "\n")
	}
	for _, s := range p.Sections {
		if len(s.Lines)+len(s.Table)+len(s.Code) == 0 {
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
		text.WriteString(s.Code)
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

// Number formats x with three significant digits, or with all its whole digits, and never with an exponent.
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
