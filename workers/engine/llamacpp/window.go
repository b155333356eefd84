package llamacpp

// trimWindow drops, in place, the window's cells before a position. llama.cpp saves all that it has
// not yet overwritten, which can be many windows' worth and more than the receiver has room for.
//
// A state in another layout stays as it is: some models state a window and have no cache for it.
func trimWindow(state []byte, first int) []byte {
	_, after, ok := parseCache(state[min(stateHeaderBytes, len(state)):])
	window, rest, hasWindow := parseCache(after)
	if !ok || !hasWindow {
		return state
	}
	var kept []int
	for i := range len(window.cells) / cellBytes {
		if int(le.Uint32(window.cells[i*cellBytes:])) >= first {
			kept = append(kept, i)
		}
	}
	// Writing never overtakes reading.
	out := le.AppendUint32(state[:len(state)-len(after)+4], uint32(len(kept)))
	appendKept := func(rows []byte, size int) {
		for _, i := range kept {
			out = append(out, rows[i*size:][:size]...)
		}
	}
	appendKept(window.cells, cellBytes)
	out = append(out, window.layers...)
	for _, tensor := range window.tensors {
		rowBytes := int(le.Uint64(tensor[4:]))
		out = append(out, tensor[:layerHeaderBytes]...)
		appendKept(tensor[layerHeaderBytes:], rowBytes)
	}
	return append(out, rest...)
}
