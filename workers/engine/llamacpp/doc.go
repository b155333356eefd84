// Package llamacpp runs GGUF models inside this process with llama.cpp, which it loads at run time without cgo.
//
// llama.cpp aborts the process on many bad arguments, so every argument is checked here first.
//
// The files, in the order in which [Open] uses them:
//
//   - library.go, abi.go, log.go: load the shared library, check its ABI, and capture its log.
//   - config.go, devices.go: the settings, and which GPUs they select.
//   - sizing.go, memory.go: how many layers go on the GPUs, and how large the KV cache is.
//   - open.go, model.go, vocabulary.go: load the weights and the tokenizer, retrying smaller if memory runs out.
//   - kvtype.go: choose between f16 and q8_0 for the KV cache.
//   - engine.go, abort.go, buffers.go: the [Engine], which runs batches and exports and imports KV.
//   - convert.go, layout.go, encoding.go, rotation.go: convert exported KV between f16 and q8_0.
//
// Three of llama.cpp's terms are used throughout. A context is a KV cache and compute buffers for a loaded model. A cell is
// one token's place in the KV cache; the cache is unified, so all sequences draw on one pool of cells. A state is a
// sequence's KV in serialized form.
package llamacpp
