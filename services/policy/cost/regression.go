package cost

const terms = 6

type vector [terms]float64

func (v vector) dot(w vector) (sum float64) {
	for i := range v {
		sum += v[i] * w[i]
	}
	return sum
}

// regression learns times as a sum of terms with weights of zero or more.
//
// It averages the calls of each rough shape, and fits those averages. So a million short calls do not
// drown what a few long ones taught. A change of the machine's speed is applied to all shapes at once.
type regression struct {
	shapes  map[shape]*average
	order   []*average
	weights vector
	unfit   int
}

type shape [3]int

type average struct {
	x       vector
	seconds float64
	count   int
}

const (
	// A shape's average is over about so many calls, and the machine's speed over fewer.
	shapeMemory = 100
	speedMemory = 16
	// trusted is how many calls give a shape its full weight in the fit.
	trusted = 8
	// outlier bounds what one call counts for, such as one during which the process was stopped.
	outlier = 2.5
	// jitter is what timers and the scheduler add to or take from any call.
	jitter     = 0.001
	refitAfter = 16
)

func (r *regression) observe(s shape, x vector, seconds float64) {
	if r.shapes == nil {
		r.shapes = map[shape]*average{}
	}
	a, expected := r.shapes[s], r.weights.dot(x)
	if a == nil {
		a = new(average)
		r.shapes[s], r.order = a, append(r.order, a)
	} else {
		seconds = min(seconds, outlier*(max(expected, a.seconds)+jitter))
	}
	if a.count >= trusted {
		r.scale(1 + min(outlier, (seconds-expected)/(expected+jitter))/speedMemory)
	}
	a.count = min(a.count+1, shapeMemory)
	for i := range x {
		a.x[i] += (x[i] - a.x[i]) / float64(a.count)
	}
	a.seconds += (seconds - a.seconds) / float64(a.count)
	r.unfit++
	if a.count < trusted || r.unfit >= refitAfter {
		// The second fit weighs by the first.
		r.fit()
		r.fit()
	}
}

func (r *regression) scale(by float64) {
	for _, a := range r.order {
		a.seconds *= by
	}
	for i := range r.weights {
		r.weights[i] *= by
	}
}

// fit minimizes the error relative to the larger of the two times, so that no shape can be off by more than all of it.
// With so few terms it can try each subset, and keep the best that has no negative weight.
func (r *regression) fit() {
	var gram [terms]vector
	var moment vector
	for _, a := range r.order {
		size := max(a.seconds, r.weights.dot(a.x)) + jitter
		weight := float64(min(a.count, trusted)) / (size * size)
		for i := range terms {
			moment[i] += weight * a.x[i] * a.seconds
			for j := range terms {
				gram[i][j] += weight * a.x[i] * a.x[j]
			}
		}
	}
	best := 0.0
	for subset := 1; subset < 1<<terms; subset++ {
		if weights, ok := solve(gram, moment, subset); ok && weights.dot(moment) > best*(1+1e-9) {
			r.weights, best = weights, weights.dot(moment)
		}
	}
	r.unfit = 0
}

// solve fails if a term of the subset depends on the others, or would be negative.
func solve(gram [terms]vector, moment vector, subset int) (weights vector, ok bool) {
	original := gram
	for pivot := range terms {
		if subset&(1<<pivot) == 0 {
			continue
		}
		if !(gram[pivot][pivot] > 1e-9*original[pivot][pivot]) {
			return weights, false
		}
		for row := range terms {
			if factor := gram[row][pivot] / gram[pivot][pivot]; row != pivot {
				moment[row] -= factor * moment[pivot]
				for column := range terms {
					gram[row][column] -= factor * gram[pivot][column]
				}
			}
		}
	}
	for i := range terms {
		if subset&(1<<i) != 0 {
			weights[i] = moment[i] / gram[i][i]
			if weights[i] < 0 {
				return weights, false
			}
		}
	}
	return weights, true
}
