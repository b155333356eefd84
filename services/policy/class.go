package policy

import (
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// Class says how urgent a request is.
type Class string

// The classes.
const (
	Realtime    Class = "realtime"
	Interactive Class = "interactive"
	Batch       Class = "batch"
)

// Classes lists the classes, the most urgent first.
func Classes() []Class { return []Class{Realtime, Interactive, Batch} }

// Proto returns the class's enum value, which is lower for a more urgent class. Any other string gives CLASS_UNSPECIFIED.
func (c Class) Proto() batonv1.Class {
	switch c {
	case Realtime:
		return batonv1.Class_CLASS_REALTIME
	case Interactive:
		return batonv1.Class_CLASS_INTERACTIVE
	case Batch:
		return batonv1.Class_CLASS_BATCH
	default:
		return batonv1.Class_CLASS_UNSPECIFIED
	}
}

// OnMiss says what becomes of a request that is predicted to miss its TTFT objective.
type OnMiss string

// The choices. The empty value means Serve.
const (
	Serve  OnMiss = "serve"
	Refuse OnMiss = "refuse"
	// Fallback sends the request to a fallback, and serves it late only if no fallback answers.
	Fallback OnMiss = "fallback"
)

// Objective is what 95% of a class's requests should meet. An ITL of zero means that the class has no ITL objective.
type Objective struct {
	TTFT, ITL time.Duration
	OnMiss    OnMiss
}

// Objectives are by class. A class that is left out has its default.
type Objectives map[Class]Objective

// Of returns a class's objective.
func (o Objectives) Of(class Class) Objective {
	if objective, ok := o[class]; ok {
		return objective
	}
	switch class {
	case Realtime:
		return Objective{TTFT: 200 * time.Millisecond, ITL: 50 * time.Millisecond}
	case Batch:
		return Objective{TTFT: 10 * time.Minute}
	default:
		return Objective{TTFT: time.Second, ITL: 100 * time.Millisecond}
	}
}
