// Package conversion tests Baton's safetensors-to-GGUF conversion: llama.cpp must give the same token ids and
// logits for a converted model as transformers gives for the original.
package conversion
