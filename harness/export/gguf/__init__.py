"""GGUF, for llama.cpp: the merged model, or the base with the adapter in a file of its own."""
