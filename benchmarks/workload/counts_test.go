package workload

import "testing"

func TestCountsWithAnExponentAreReadOnlyIfExact(t *testing.T) {
	for text, want := range map[string]int{"3.74E+02": 374, "3,74E+02": 374, "1.024000000000000000e+03": 1024, "7.00E+00": 7, "0.0e0": 0} {
		if got, ok := parseCount(text); !ok || got != want {
			t.Errorf("%s is read as %d, %t", text, got, ok)
		}
	}
	for _, text := range []string{"1.02E+03", "3.745E+02", "3.74E-02", "1.0E+99", "1.024E+00"} {
		if got, ok := parseCount(text); ok {
			t.Errorf("%s is read as %d", text, got)
		}
	}
}
