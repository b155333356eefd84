package sampling

import (
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/host/cores"
)

// minParallelLogits is the number of logits in a step from which sampling in parallel saves more than waking threads
// costs.
const minParallelLogits = 1 << 19

// Draw is the input and the result of sampling one sequence in one step.
type Draw struct {
	Sampler *Sampler
	// Logits has one row for the sequence's last accepted token, followed by one row for each of Drafts.
	Logits []float32
	Drafts []int32

	// Tokens is the result: the accepted drafts, and then one more token unless the output ended. If Err is set, Tokens has
	// the tokens that were sampled before the error.
	Tokens []*batonv1.Token
	Err    error
}

// DrawAll samples all sequences of a step, on all the cores that the process may use.
func DrawAll(draws []Draw) {
	// A job is one goroutine's work. Choices of one prompt that are under a grammar share its matcher's state, so they form
	// one job. Every other draw is a job of its own.
	var jobs [][]*Draw
	jobOfPrompt := map[*Params]int{}
	logits := 0
	for i := range draws {
		d := &draws[i]
		logits += len(d.Logits)
		if job, shared := jobOfPrompt[d.Sampler.Params]; shared {
			jobs[job] = append(jobs[job], d)
			continue
		}
		if d.Sampler.matcher != nil {
			jobOfPrompt[d.Sampler.Params] = len(jobs)
		}
		jobs = append(jobs, []*Draw{d})
	}
	run := func(job int) {
		for _, d := range jobs[job] {
			d.run()
		}
	}
	if logits >= minParallelLogits {
		cores.Parallel(len(jobs), run)
		return
	}
	for job := range jobs {
		run(job)
	}
}

// run samples one row after another, for as long as the sampled token equals the next draft. Each row is sampled exactly
// as in a step without drafts, so speculative decoding changes no token, whatever the sampling parameters.
func (d *Draw) run() {
	rowLen := len(d.Logits) / (len(d.Drafts) + 1)
	for row := 0; ; row++ {
		token, err := d.Sampler.Next(d.Logits[row*rowLen:][:rowLen])
		if err != nil {
			d.Err = err
			return
		}
		d.Tokens = append(d.Tokens, token)
		finished := token.GetFinishReason() != batonv1.FinishReason_FINISH_REASON_UNSPECIFIED
		if finished || row == len(d.Drafts) || token.GetId() != d.Drafts[row] {
			return
		}
	}
}
