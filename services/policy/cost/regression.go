package cost

const terms = 6

type vector [terms]float64

func (v vector) dot(w vector) (sum float64) {
	for i := range v {
		sum += v[i] * w[i]
	}
	return sum
}

// regression predicts a call's time as a weighted sum of its features, by non-negative least squares.
//
// It averages the calls of each rough shape, and fits those averages. A million short calls therefore do not
// outweigh what a few long ones have taught. A change in the machine's speed is applied to all shapes at once.
type regression struct {
	byShape map[shape]*average
	// averages are the values of byShape in a fixed order, so that a fit is repeatable.
	averages []*average
	weights  vector
	// sinceFit counts the calls since the latest fit.
	sinceFit int
}

// shape groups calls of similar size.
type shape [3]int

// average is the mean features and time of one shape's calls.
type average struct {
	features vector
	seconds  float64
	count    int
}

const (
	// A shape's average covers about shapeWindow calls, and the machine's speed about machineWindow.
	shapeWindow   = 100
	machineWindow = 16
	// trustedCalls is how many calls give a shape its full weight in the fit.
	trustedCalls = 8
	// outlierFactor bounds what one call can count for, such as a call during which the process was stopped.
	outlierFactor = 2.5
	// jitter is the seconds that timers and the operating system can add to any call, or take from it.
	jitter = 0.001
	// refitAfter is how many calls of trusted shapes go by between two fits.
	refitAfter = 16
)

func (r *regression) observe(s shape, features vector, seconds float64) {
	if r.byShape == nil {
		r.byShape = map[shape]*average{}
	}
	expected := r.weights.dot(features)
	a := r.byShape[s]
	if a == nil {
		a = new(average)
		r.byShape[s] = a
		r.averages = append(r.averages, a)
	} else {
		seconds = min(seconds, outlierFactor*(max(expected, a.seconds)+jitter))
	}
	if a.count >= trustedCalls {
		// An error on a well-known shape means that the machine's speed has changed.
		relativeError := min(outlierFactor, (seconds-expected)/(expected+jitter))
		r.scale(1 + relativeError/machineWindow)
	}
	a.count = min(a.count+1, shapeWindow)
	for i := range features {
		a.features[i] += (features[i] - a.features[i]) / float64(a.count)
	}
	a.seconds += (seconds - a.seconds) / float64(a.count)
	r.sinceFit++
	if a.count < trustedCalls || r.sinceFit >= refitAfter {
		// A fit weighs each shape by the present prediction, so the second fit refines the first.
		r.fit()
		r.fit()
	}
}

func (r *regression) scale(by float64) {
	for _, a := range r.averages {
		a.seconds *= by
	}
	for i := range r.weights {
		r.weights[i] *= by
	}
}

// fit minimizes each shape's error relative to the larger of its measured and its predicted time, so no shape counts as more
// than 100% off. With so few features it can solve for every subset of them, and keep the best fit without a negative weight.
func (r *regression) fit() {
	var gram [terms]vector
	var moment vector
	for _, a := range r.averages {
		size := max(a.seconds, r.weights.dot(a.features)) + jitter
		weight := float64(min(a.count, trustedCalls)) / (size * size)
		for i := range terms {
			moment[i] += weight * a.features[i] * a.seconds
			for j := range terms {
				gram[i][j] += weight * a.features[i] * a.features[j]
			}
		}
	}
	best := 0.0
	for subset := 1; subset < 1<<terms; subset++ {
		if weights, ok := solve(gram, moment, subset); ok && weights.dot(moment) > best*(1+1e-9) {
			r.weights = weights
			best = weights.dot(moment)
		}
	}
	r.sinceFit = 0
}

// solve solves the normal equations for a subset of the features, by Gauss-Jordan elimination.
// It fails if one of those features depends on the others, or would get a negative weight.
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
