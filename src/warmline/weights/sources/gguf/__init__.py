"""GGUF, llama.cpp's model file, presented in transformers' terms."""
