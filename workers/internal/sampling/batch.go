package sampling

import (
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/host/cores"
)

// parallelLogits is the size of a step from which waking more threads costs less than it saves.
const parallelLogits = 1 << 19

// Draw is one answer's part of a step.
type Draw struct {
	Sampler *Sampler
	// Logits has a row for the step's own token, and one after each draft.
	Logits []float32
	Drafts []int32

	// Tokens and Err are the outcome. Tokens were drawn before any error.
	Tokens []*batonv1.Token
	Err    error
}

// DrawAll samples a step's answers on all the cores that the process may use.
func DrawAll(draws []Draw) {
	// A job is one goroutine's work: one draw, or all that share a grammar.
	var jobs [][]*Draw
	jobOf := map[*Rules]int{}
	logits := 0
	for i := range draws {
		d := &draws[i]
		logits += len(d.Logits)
		if job, shared := jobOf[d.Sampler.Rules]; shared {
			jobs[job] = append(jobs[job], d)
			continue
		}
		if d.Sampler.matcher != nil {
			jobOf[d.Sampler.Rules] = len(jobs)
		}
		jobs = append(jobs, []*Draw{d})
	}
	run := func(job int) {
		for _, d := range jobs[job] {
			d.run()
		}
	}
	if logits >= parallelLogits {
		cores.Parallel(len(jobs), run)
		return
	}
	for job := range jobs {
		run(job)
	}
}

// run samples as a plain step would, and goes on for as long as that gives the drafted token.
// So drafts change no token, whatever the parameters.
func (d *Draw) run() {
	size := len(d.Logits) / (len(d.Drafts) + 1)
	for row := 0; ; row++ {
		token, err := d.Sampler.Next(d.Logits[row*size:][:size])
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
