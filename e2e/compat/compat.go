// Package compat holds what each release offered to its users, and lets tests check that this source still offers all of it.
//
// A folder under releases/ is made by record.sh, which builds that release and runs the compatibility tests on it with -record.
// Without -record, the same tests take the same inventories of this source, and fail on every recorded fact that is gone.
// New facts never fail a test. The tests are e2e/compat_*_test.go and cmd/baton/compat_test.go, and .ci/run gives each
// release's proto.json to `buf breaking`.
//
// The files in inputs/ are of the kinds that users write. Every release was recorded while reading them, so they must not change.
package compat

import (
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

var recordInto = flag.String("record", "", "folder to record a release in, in place of checking against the recorded releases")

// Recording reports whether the tests are running on a release, to record it.
func Recording() bool { return *recordInto != "" }

// Release is the folder of one release's record.
type Release string

// Releases lists the records under dir, which is this package's folder. While recording, it lists only the record being made.
func Releases(t testing.TB, dir string) []Release {
	t.Helper()
	if Recording() {
		return []Release{Release(*recordInto)}
	}
	folders, err := filepath.Glob(filepath.Join(dir, "releases", "*"))
	if err != nil || len(folders) == 0 {
		t.Fatalf("no release is recorded in %s", dir)
	}
	var releases []Release
	for _, folder := range folders {
		releases = append(releases, Release(folder))
	}
	return releases
}

// Path returns the path of a file in the record.
func (r Release) Path(name string) string { return filepath.Join(string(r), name) }

// Read returns a recorded inventory. Its file has a line for each subject, on which the facts follow, separated by tabs.
func (r Release) Read(t testing.TB, name string) Inventory {
	t.Helper()
	content, err := os.ReadFile(r.Path(name + ".tsv"))
	if err != nil || len(content) == 0 {
		t.Fatalf("the record of %s is missing or empty: %v", name, err)
	}
	recorded := Inventory{}
	for line := range strings.Lines(string(content)) {
		cells := strings.Split(strings.TrimRight(line, "\r\n"), "\t")
		recorded.Add(cells[0], cells[1:]...)
	}
	return recorded
}

// Write records an inventory.
func (r Release) Write(t testing.TB, name string, inventory Inventory) {
	t.Helper()
	var text strings.Builder
	for _, subject := range inventory.Subjects() {
		fmt.Fprintln(&text, strings.Join(append([]string{subject}, inventory[subject]...), "\t"))
	}
	if err := os.WriteFile(r.Path(name+".tsv"), []byte(text.String()), 0o644); err != nil {
		t.Fatal(err)
	}
}

// Check fails the test for every recorded subject or fact that current lacks. While recording, it records current instead.
func (r Release) Check(t testing.TB, name string, current Inventory) {
	t.Helper()
	if Recording() {
		r.Write(t, name, current)
		return
	}
	recorded := r.Read(t, name)
	release := filepath.Base(string(r))
	for _, subject := range recorded.Subjects() {
		facts, exists := current[subject]
		if !exists {
			t.Errorf("%s: release %s has %q, which is gone", name, release, subject)
			continue
		}
		for _, fact := range recorded[subject] {
			if !slices.Contains(facts, fact) {
				t.Errorf("%s: in release %s, %q has %q; this source has only %q", name, release, subject, fact, facts)
			}
		}
	}
}

// Inventory maps subjects, such as a flag or a metric, to sorted facts about them, such as a flag's variable or a metric's labels.
type Inventory map[string][]string

// Add notes a subject, and any facts about it.
func (v Inventory) Add(subject string, facts ...string) {
	v[subject] = slices.Compact(slices.Sorted(slices.Values(append(v[subject], facts...))))
}

// Subjects returns the subjects in order.
func (v Inventory) Subjects() []string { return slices.Sorted(maps.Keys(v)) }

// AddFields notes the name and type of every field of a JSON document, at any depth, except for the named fields and their content.
func (v Inventory) AddFields(t testing.TB, subject string, document []byte, except ...string) {
	t.Helper()
	v.addFields(subject, decode(t, document), except)
}

func (v Inventory) addFields(path string, value any, except []string) {
	switch value := value.(type) {
	case []any:
		for _, item := range value {
			v.addFields(path+"[]", item, except)
		}
	case map[string]any:
		for name, field := range value {
			if !slices.Contains(except, name) {
				v.Add(path, name+":"+typeOf(field))
				v.addFields(path+"."+name, field, except)
			}
		}
	}
}

// AddValues notes every value of a JSON document, at any depth, except for the named fields and their content.
func (v Inventory) AddValues(t testing.TB, subject string, document []byte, except ...string) {
	t.Helper()
	v.addValues(subject, "", decode(t, document), except)
}

func (v Inventory) addValues(parent, name string, value any, except []string) {
	switch value := value.(type) {
	case []any:
		for i, item := range value {
			v.addValues(parent, fmt.Sprintf("%s[%d]", name, i), item, except)
		}
	case map[string]any:
		path := strings.TrimSuffix(parent+"."+name, ".")
		for fieldName, field := range value {
			if !slices.Contains(except, fieldName) {
				v.addValues(path, fieldName, field, except)
			}
		}
	case float64:
		// The last digits of a computed figure depend on the order of the arithmetic.
		v.Add(parent, fmt.Sprintf("%s=%.9g", name, value))
	default:
		v.Add(parent, fmt.Sprintf("%s=%#v", name, value))
	}
}

func decode(t testing.TB, document []byte) (value any) {
	t.Helper()
	if err := json.Unmarshal(document, &value); err != nil {
		t.Fatalf("%v in %s", err, document)
	}
	return value
}

func typeOf(value any) string {
	switch value.(type) {
	case map[string]any:
		return "object"
	case []any:
		return "array"
	case string:
		return "string"
	case float64:
		return "number"
	case bool:
		return "boolean"
	default:
		return "null"
	}
}
