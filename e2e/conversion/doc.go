// Package conversion tests converted models, run by llama.cpp, against what transformers makes of the originals.
package conversion
