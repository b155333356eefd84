package simulate

import "container/heap"

type event struct {
	at float64
	// order keeps events of one moment in the order in which they were planned.
	order int
	do    func()
}

// events is a heap, the earliest first.
type events struct {
	list    []*event
	planned int
}

func (e *events) add(at float64, next *event) {
	e.planned++
	next.at, next.order = at, e.planned
	heap.Push(e, next)
}

func (e *events) Len() int      { return len(e.list) }
func (e *events) Swap(i, j int) { e.list[i], e.list[j] = e.list[j], e.list[i] }
func (e *events) Push(x any)    { e.list = append(e.list, x.(*event)) }

func (e *events) Less(i, j int) bool {
	a, b := e.list[i], e.list[j]
	return a.at < b.at || a.at == b.at && a.order < b.order
}

func (e *events) Pop() any {
	last := e.list[len(e.list)-1]
	e.list = e.list[:len(e.list)-1]
	return last
}
